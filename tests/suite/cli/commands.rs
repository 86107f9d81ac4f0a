//! The commands for sessions, schedules, tokens and the store, as text and as JSON.

use std::fs;

use cairn_tests::rig::Rig;
use serde_json::json;

use super::{Finished, Launch};

async fn cairn(rig: &Rig, arguments: &[&str]) -> Finished {
    rig.command(arguments).finish().await
}

#[tokio::test]
async fn a_session_is_started_from_a_folder_then_listed_forked_rewound_and_removed() {
    let rig = Rig::start().await;
    let folder = rig.folder().join("project");
    fs::create_dir(&folder).unwrap();
    ["kept", "junk.log"].iter().for_each(|name| fs::write(folder.join(name), "").unwrap());
    let from = ["run", "-a", "shell", "-s", "app", "--from", folder.to_str().unwrap(), "--exclude", "*.log"];
    assert_eq!(cairn(&rig, &[&from[..], &["--id", "one", "ls; touch a"]].concat()).await.ok().stdout, "kept\n");
    assert_eq!(cairn(&rig, &[&from[..], &["--id", "one", "ls; touch a"]].concat()).await.ok().stdout, "kept\n");
    cairn(&rig, &[&from[..], &["true"]].concat()).await.failed("session_exists").said("leave out --from");
    cairn(&rig, &["run", "-s", "app", "--id", "bad", "false"]).await.failed("script_failed");
    cairn(&rig, &["run", "-s", "app", "--id", "two", "touch b c\n# second line"]).await.ok();

    let log = cairn(&rig, &["log", "app"]).await.ok().printed("touch b c # second line");
    assert_eq!(log.row("2")[..6], ["2", "(head)", "two", "completed", "2", "files"]);
    assert_eq!(log.row("-")[..4], ["-", "bad", "failed", "(script_failed)"]);
    assert_eq!(log.row("0")[2], "imported");
    assert_eq!(cairn(&rig, &["log", "app", "-n", "1", "--json"]).await.ok().json()["name"], "runs/two");
    assert_eq!(cairn(&rig, &["show", "two"]).await.ok().row("Checkpoint")[1..5], ["app@2,", "2", "files", "changed,"]);
    cairn(&rig, &["show", "bad"]).await.ok().printed("(script_failed)").printed("continues from turn 1");
    cairn(&rig, &["cancel", "two"]).await.ok().said("had already completed");

    assert_eq!(cairn(&rig, &["sessions"]).await.ok().row("app")[..5], ["app", "shell", "2", "warm", "0"]);
    assert_eq!(cairn(&rig, &["stop", "app", "--json"]).await.ok().json()["sandbox_state"], "SANDBOX_STATE_NONE");
    cairn(&rig, &["fork", "run:one", "copy"]).await.ok();
    cairn(&rig, &["log", "copy"]).await.ok().printed("from app@1");
    let fork = cairn(&rig, &["fork", "app", "other", "--files-only", "--agent", "codex", "--json"]).await.ok().json();
    assert_eq!(fork["agent"], "agents/codex");
    cairn(&rig, &["rewind", "app@1"]).await.ok().said("continues from app@1; `cairn rewind app@2` undoes this");
    assert_eq!(rig.session("app").await.head, "sessions/app/checkpoints/1");
    cairn(&rig, &["rewind", "app@9"]).await.failed("checkpoint_not_found");

    cairn(&rig, &["rm", "app"]).await.exited(2).said("--yes");
    assert_eq!(cairn(&rig, &["sessions", "--json"]).await.ok().json_lines().len(), 3);
    cairn(&rig, &["rm", "app", "--yes"]).await.ok();
    cairn(&rig, &["log", "app"]).await.failed("session_not_found");
    assert_eq!(cairn(&rig, &["agents"]).await.ok().row("codex")[..4], ["codex", "codex", "-", "docker"]);
    rig.finish().await;
}

#[tokio::test]
async fn a_session_stands_for_its_current_run() {
    let rig = Rig::start().await;
    for (id, script) in [("first", "sleep 600"), ("second", "echo done"), ("app", "true")] {
        let session = if id == "app" { "other" } else { "work" };
        cairn(&rig, &["run", "-a", "shell", "-s", session, "--id", id, "--detach", script]).await.ok();
    }
    assert_eq!(cairn(&rig, &["show", "work"]).await.ok().row("Run")[1], "first");
    cairn(&rig, &["cancel", "run:work"]).await.failed("run_not_found");
    cairn(&rig, &["cancel", "work"]).await.ok().said("run first is cancelled");
    assert_eq!(cairn(&rig, &["watch", "work"]).await.ok().stdout, "done\n");
    assert_eq!(cairn(&rig, &["show", "work"]).await.ok().row("Run")[1], "second");

    // A run of that name comes first.
    cairn(&rig, &["run", "-a", "shell", "-s", "app", "true"]).await.ok();
    assert_eq!(cairn(&rig, &["show", "app"]).await.ok().row("Session")[1], "other");
    cairn(&rig, &["watch", "app"]).await.ok();
    rig.finish().await;
}

#[tokio::test]
async fn a_schedule_is_added_edited_triggered_and_removed() {
    let rig = Rig::start().await;
    let schedule = async |arguments: &[&str]| cairn(&rig, &[&["schedule"], arguments].concat()).await;
    schedule(&["add", "bad", "--cron", "every day", "true"]).await.failed("schedule_invalid");
    let add =
        ["add", "leap", "-a", "shell", "-s", "app", "--cron", "30 9 29 2 *", "--time-zone", "Asia/Tokyo", "sleep 100"];
    schedule(&add).await.ok().said("-02-29 09:30:00 JST");
    assert_eq!(schedule(&["show", "leap"]).await.ok().stdout.matches("-02-29 09:30:00 JST").count(), 5);
    schedule(&["disable", "leap"]).await.ok();
    schedule(&["list"]).await.ok().printed("30 9 29 2 *  disabled");
    assert_eq!(schedule(&["enable", "leap", "--json"]).await.ok().json()["disabled"], false);

    schedule(&["edit", "leap"]).await.exited(2);
    let edited = schedule(&["edit", "leap", "--cron", "", "--json"]).await.ok().json();
    assert_eq!([&edited["next_times"], &edited["prompt"]], [&json!([]), &json!("sleep 100")]);

    let slow = schedule(&["trigger", "leap"]).await.ok().stdout;
    schedule(&["trigger", "leap"]).await.failed("previous_run_unfinished");
    cairn(&rig, &["cancel", slow.trim()]).await.ok();
    schedule(&["edit", "leap", "echo edited"]).await.ok().said("fires only on");
    let quick = schedule(&["trigger", "leap"]).await.ok().stdout;
    assert_eq!(cairn(&rig, &["watch", quick.trim()]).await.ok().stdout, "edited\n");
    let history = schedule(&["history", "leap"]).await.ok().stdout;
    let outcomes: Vec<_> = history.lines().filter_map(|line| line.split_whitespace().last()).collect();
    assert_eq!(outcomes, ["OUTCOME", "completed", "(previous_run_unfinished)", "cancelled"]);

    schedule(&["rm", "leap"]).await.ok();
    schedule(&["show", "leap"]).await.failed("schedule_not_found");
    rig.finish().await;
}

#[tokio::test]
async fn an_administrator_manages_tokens_and_the_store() {
    let rig = Rig::start().await;
    cairn(&rig, &["token", "create"]).await.exited(2).said("--owner");
    let secret = cairn(&rig, &["token", "create", "--owner", "team", "--description", "for CI"]).await.ok().stdout;
    let as_team = async |arguments: &[&str]| rig.command(arguments).env("CAIRN_TOKEN", &secret).finish().await;
    as_team(&["run", "-a", "shell", "-s", "theirs", "seq 1000 > file"]).await.ok();
    as_team(&["check"]).await.failed("permission_denied");
    assert_eq!(cairn(&rig, &["sessions"]).await.ok().stdout, "");
    cairn(&rig, &["sessions", "--owner", "team"]).await.ok().printed("theirs");

    let listed = cairn(&rig, &["token", "list"]).await.ok().printed("for CI");
    assert!(!listed.stdout.contains(secret.trim()));
    let id = listed.stdout.lines().nth(1).unwrap().split(' ').next().unwrap();
    cairn(&rig, &["token", "revoke", id]).await.ok();
    assert_eq!(cairn(&rig, &["token", "list"]).await.ok().row(id)[1..4], ["team", "user", "revoked"]);
    as_team(&["sessions"]).await.failed("unauthenticated");
    let reader =
        cairn(&rig, &["token", "create", "--owner", "team", "--role", "read-only", "--json"]).await.ok().json();
    assert_eq!(reader["token"]["role"], "ROLE_READ_ONLY");

    cairn(&rig, &["check", "--read-data"]).await.ok().printed("checked 1 checkpoint, 0 damaged");
    rig.packs().iter().for_each(|pack| fs::remove_file(pack).unwrap());
    cairn(&rig, &["check"]).await.exited(1).printed("damaged: theirs@1 of team");
    assert_eq!(cairn(&rig, &["check", "--json"]).await.exited(1).json_lines()[1]["summary"]["damaged_checkpoints"], 1);

    cairn(&rig, &["rm", "theirs", "--yes", "--owner", "team"]).await.ok();
    let planned = cairn(&rig, &["gc", "--dry-run", "--json"]).await.ok().json();
    assert_ne!(planned["dropped_objects"], 0);
    cairn(&rig, &["gc"]).await.ok().printed(&format!("dropped {} objects", planned["dropped_objects"]));
    rig.finish().await;
}
