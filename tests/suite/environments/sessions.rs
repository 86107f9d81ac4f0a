//! What a session of an environment starts with.

use cairn_tests::git::clean;
use cairn_tests::rig::v1::{Repository, Submission};
use cairn_tests::rig::{Setup, submission};

use super::{APP, builds, prepared};

#[tokio::test]
async fn a_session_is_at_its_own_commit_with_the_bases_files_and_nobody_elses() {
    for setup in Setup::each_database() {
        let (rig, server) = prepared(setup).await;
        let look = "cat readme; echo; git rev-parse HEAD; git branch --show-current; git status --short; cat ~/tool";
        let first = server.git(APP, &["rev-parse", "trunk"]).await;
        assert_eq!(rig.shell("a", look).await, format!("first\n{first}\ntrunk\ntool"));
        let data = rig.shell("a", "sha256sum deps/data; echo mine | tee -a readme deps/data ~/tool > new").await;

        let (tip, side) =
            (server.commit(APP, "trunk", "readme", "second").await, server.commit(APP, "side", "readme", "side").await);
        for (session, branch, commit, expected) in [
            ("b", "", "", format!("second\n{tip}\ntrunk")),
            ("c", "side", "", format!("side\n{side}\nside")),
            ("d", "trunk", &first, format!("first\n{first}\ntrunk")),
        ] {
            let repository = Some(Repository { url: String::new(), branch: branch.into(), commit: commit.into() });
            let script = format!("{look}; sha256sum deps/data");
            let turn = rig.take(Submission { repository, ..submission("shell", session, &script) }).await.completed();
            assert_eq!(turn.text().trim(), format!("{expected}\ntool\n{data}"));
            assert!(expected.contains(&turn.checkpoint().repository.as_ref().unwrap().commit));
            assert_eq!(rig.cli_ok(&["changes", session]).await, "");
        }
        assert_eq!(builds(&rig).await.len(), 1);
        let changes = rig.cli_ok(&["changes", "a", "--summary"]).await;
        assert!(changes.contains("readme") && changes.contains("new") && !changes.contains("deps"), "{changes}");

        // A branch with other set-up files has a build of its own, which the agent's own branch does not get.
        server.commit(APP, "side", "lock", "for the side").await;
        let side = ["run", "--agent", "shell", "--branch", "side", "--quiet", "cat deps/version"];
        assert_eq!(rig.cli_ok(&side).await.trim(), "for the side");
        assert_eq!(rig.shell("e", "sha256sum deps/data").await, data);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_persons_checkout_gets_the_same_dependencies() {
    let ((rig, server), laptop) = (prepared(Setup::default()).await, tempfile::tempdir().unwrap());
    let script = format!("git clone -q {} .; echo uncommitted > readme; echo mine > untracked", server.url(APP));
    assert!(clean("sh", laptop.path()).args(["-ec", &script]).status().await.unwrap().success());
    let here = async |arguments: &[&str]| {
        let output = rig.command(arguments).current_dir(laptop.path()).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let look = "cat readme ~/tool; git status --short; sha256sum deps/data";
    let found =
        here(&["run", "--here", "-a", "shell", "-s", "s", "--quiet", &format!("{look}; echo edit > lock")]).await;
    let data = rig.shell("other", "sha256sum deps/data").await;
    assert_eq!(found.trim(), format!("uncommitted\ntool\n M readme\n?? untracked\n{data}"));
    assert_eq!(builds(&rig).await.len(), 1);

    let log = rig.cli_ok(&["log", "s"]).await;
    assert_eq!(log.lines().skip(1).map(|row| &row[..1]).collect::<String>(), "210", "{log}");

    // Only the agent's work comes back.
    here(&["apply", "s"]).await;
    assert_eq!(std::fs::read(laptop.path().join("lock")).unwrap(), b"edit\n");
    assert!(!laptop.path().join("deps").exists());
    rig.stop("s").await;
    assert_eq!(rig.shell("s", "sha256sum deps/data").await, data);
    rig.finish().await;
}

#[tokio::test]
async fn the_start_script_runs_once_in_each_sandbox() {
    let start = "echo started >> /tmp/log; test ! -e broken || { echo no database >&2; exit 3; }
        python3 -m http.server 8000 --bind 127.0.0.1 &
        timeout 60 sh -c 'until curl -s localhost:8000; do sleep 0.05; done'";
    let settings =
        format!("[agents.shell]\nsetup = \"echo page > index.html\\r\\ntrue\\r\\n\"\nstart = \"\"\"{start}\"\"\"");
    let rig = Setup::default().config(&settings).start().await;
    let look = "cat /tmp/log; curl -s localhost:8000";
    for is_cold in [false, false, true] {
        if is_cold {
            rig.stop("s").await;
        }
        let turn = rig.turn("shell", "s", look).await.completed();
        assert_eq!((&*turn.text(), turn.run.left_processes.len()), ("started\npage\n", 0));
    }
    assert_eq!(rig.exec("s", look).await, "started\npage");

    rig.shell("s", "touch broken").await;
    rig.stop("s").await;
    let mending = rig.turn("shell", "s", "rm broken").await.completed();
    assert!(mending.statuses().iter().any(|it| it.contains("start script") && it.contains("no database")));
    rig.finish().await;
}

/// The harness's own git compares less, to be quick on restored files.
#[tokio::test]
async fn the_agents_git_sees_a_swap_that_keeps_size_and_time() {
    let files = "git init -q; echo a > a; echo b > b; touch -d 2020-01-01 a b; git add a b; git commit -qm Both";
    let rig = Setup::default().start().await;
    for agent in ["claude", "codex"] {
        let turn = rig.turn(agent, agent, &format!("RUN: {files}; mv a b; git status --short")).await.completed();
        assert!(turn.text().contains(" M b"), "{agent}: {}", turn.text());
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_later_commit_can_take_the_place_of_what_the_script_made() {
    let (rig, server) = prepared(Setup::default()).await;
    rig.cli_ok(&["environment", "build", "shell"]).await;
    server.commit(APP, "trunk", "deps", "a tracked file").await;
    assert_eq!(
        rig.shell("s", "git status --short --branch; cat deps").await,
        "## trunk...origin/trunk\na tracked file"
    );
    rig.finish().await;
}

#[tokio::test]
async fn only_what_the_agent_and_the_person_did_is_in_a_sessions_changes() {
    let settings =
        "setup = 'mkdir -p empty \"deps [1]\" src; touch \"deps [1]/a\" src/generated'\nstart = 'echo x >> started'";
    let (rig, laptop) = (Setup::default().every_agent(settings).start().await, tempfile::tempdir().unwrap());
    let sh = async |script| assert!(clean("sh", laptop.path()).args(["-ec", script]).status().await.unwrap().success());
    let here = async |arguments: &[&str]| {
        assert!(rig.command(arguments).current_dir(laptop.path()).output().await.unwrap().status.success())
    };
    sh("git init -q; mkdir src; echo a > src/a; git add .; git commit -qm First").await;
    here(&["run", "--here", "-a", "shell", "-s", "s", "ls deps*/a src/generated; touch src/new empty/new"]).await;
    sh("echo b > src/a").await;
    here(&["send", "s"]).await;
    assert_eq!(rig.read("s", "started").await.unwrap(), b"x\n");
    let changes = rig.cli_ok(&["changes", "s", "--summary"]).await;
    assert!(["src/a", "src/new", "empty/new"].iter().all(|path| changes.contains(path)), "{changes}");
    assert!(!changes.contains("deps") && !changes.contains("generated"), "{changes}");
    rig.finish().await;
}
