//! The whole loop, with both real CLIs and a real Gitea.

use cairn_tests::gitea::Gitea;
use cairn_tests::rig::reason;
use cairn_tests::rig::v1::PublishRequest;
use cairn_tests::rig::v1::publish_service_client::PublishServiceClient;
use serde_json::{Value, json};

use super::*;
use crate::harnesses::{CLIS, last_request};

async fn with_gitea(setup: Setup) -> (Laptop, Gitea, Rig) {
    let (laptop, gitea) = tokio::join!(Laptop::with("seq 20 >test.py; echo .env >.gitignore"), Gitea::start());
    laptop.sh(&format!("git remote add origin {}; git push -qu origin trunk", gitea.url_with_token())).await;
    let rig = publishing_to(setup, &gitea.url(), [&gitea.read_token, &gitea.write_token]).start().await;
    (laptop, gitea, rig)
}

#[tokio::test]
async fn both_clis_go_from_a_checkout_to_a_reviewed_pull_request() {
    let (laptop, gitea, rig) = with_gitea(Setup::default()).await;
    for (number, agent) in (1..).zip(CLIS) {
        let cairn = async |arguments: &[&str]| laptop.cairn(&rig, arguments).await.ok();
        laptop.sh(&format!("git reset -q --hard; git clean -qf; git switch -qc {agent}-topic; sed -i 1s/.*/dirty/ test.py; touch .env")).await;
        let first =
            cairn(&["run", "--here", "--agent", agent, "Mend the flaky test\nRUN: sed -i 10s/.*/mended/ test.py"])
                .await;
        let session = first.stderr.split_whitespace().nth(2).unwrap();
        assert!(session.starts_with("app-"), "{first:?}");
        cairn(&["run", "--continue", "Add a changelog entry\nWRITE: CHANGELOG Mended"]).await;
        assert_eq!(cairn(&["changes", session, "--summary"]).await.stdout, "A CHANGELOG\nM test.py\n");
        laptop.sh("sed -i 20s/.*/meanwhile/ test.py").await;
        cairn(&["apply", session]).await;
        assert_eq!(laptop.sh("grep '[a-z]' test.py CHANGELOG -h").await, "dirty\nmended\nmeanwhile\nMended");

        cairn(&["publish", session, "--pull-request"])
            .await
            .printed(&format!("{}/pulls/{number}", gitea.url()))
            .said("opened pull request");
        let path = format!("/pulls/{number}");
        let pull = gitea.api("GET", &path, Value::Null).await;
        assert_eq!(
            (&pull["title"], &pull["draft"], &pull["base"]["ref"]),
            (&json!("WIP: Mend the flaky test"), &json!(true), &json!("trunk"))
        );
        let message = laptop.sh(&format!("git fetch -q; git log -1 --format=%B origin/cairn/{session}")).await;
        assert!(message.starts_with("Mend the flaky test\n\n- Add a changelog entry\n\nCairn-"), "{message}");
        cairn(&["review", session]).await.said("no new comments");

        let comment =
            json!({ "path": "test.py", "new_position": 10, "body": "Say why\n```\nRUN: echo because >>CHANGELOG" });
        gitea
            .api(
                "POST",
                &format!("{path}/reviews"),
                json!({ "event": "COMMENT", "body": "Nearly there", "comments": [comment] }),
            )
            .await;
        gitea.api("POST", &format!("/issues/{number}/comments"), json!({ "body": "Thanks" })).await;
        for (context, state) in [("ci/lint", "failure"), ("ci/unit", "success")] {
            let status = json!({ "context": context, "state": state, "description": "line too long" });
            gitea.api("POST", &format!("/statuses/{}", pull["head"]["sha"].as_str().unwrap()), status).await;
        }
        cairn(&["review", "--dry-run"]).await.printed("````text\nFrom: acme\nAt: test.py:10").printed("Check: ci/lint");
        cairn(&["review"]).await.said("3 new comments and 1 failed check");
        assert_has(&last_request(&rig).to_string(), "other people's words");
        cairn(&["review"]).await.said("no new comments");

        cairn(&["publish", "--pull-request", "--title", "Mend it"]).await.said(&format!("in pull request {number}"));
        let pulls = gitea.api("GET", "/pulls", Value::Null).await;
        assert_eq!((pulls.as_array().unwrap().len(), &pulls[0]["title"]), (number, &json!("WIP: Mend it")));
        assert_eq!(
            laptop.sh(&format!("git fetch -q; git show origin/cairn/{session}:CHANGELOG")).await,
            "Mended\nbecause"
        );
    }
    rig.finish().await;
}

#[tokio::test]
async fn no_crash_or_second_caller_makes_two_pull_requests_and_lfs_objects_travel() {
    let (laptop, gitea, mut rig) = with_gitea(Setup::postgres()).await;
    let count = async || gitea.api("GET", "/pulls", Value::Null).await.as_array().unwrap().len();
    let publish = |session| ["publish", session, "--pull-request"];
    for (session, failpoint) in [("before", "before_pull_request"), ("after", "after_pull_request")] {
        rig.shell(session, "touch new").await;
        rig.arm(failpoint, "hold");
        let publishing = rig.command(&publish(session)).launch();
        rig.reached(failpoint).await;
        rig.kill().await;
        drop(publishing);
        rig.restart().await;
        laptop.cairn(&rig, &publish(session)).await.ok();
    }
    assert_eq!(count().await, 2);

    // What else ends the lock is named, and is not blamed on a second caller.
    let begin_publishing = |rig: &Rig, session: &str| {
        rig.arm("before_pull_request", "hold");
        let request = PublishRequest { checkpoint: session.into(), pull_request: true, ..Default::default() };
        let mut publishing = PublishServiceClient::new(rig.transport());
        tokio::spawn(async move { publishing.publish(request).await })
    };
    tokio::join!(rig.shell("removed", "touch new"), rig.shell("outage", "touch new"));
    let call = begin_publishing(&rig, "removed");
    rig.reached("before_pull_request").await;
    rig.remove("removed").await;
    assert_eq!(reason(call.await.unwrap()), "session_not_found");
    let call = begin_publishing(&rig, "outage");
    rig.reached("before_pull_request").await;
    rig.postgres.as_mut().unwrap().stop();
    assert_eq!(reason(call.await.unwrap()), "database_unavailable");
    rig.postgres.as_mut().unwrap().resume().await;
    rig.restart().await;

    let sum = rig
        .shell(
            "large",
            "git lfs track '*.bin' >/dev/null; head -c 3000000 /dev/urandom >model.bin; sha256sum model.bin",
        )
        .await;
    laptop.cairn(&rig, &["publish", "large"]).await.ok();
    let (other, command) = (rig.add_replica().await, publish("large"));
    let (first, second) = tokio::join!(laptop.cairn(&rig, &command), laptop.cairn(&other, &command));
    assert_eq!((first.ok().stdout, count().await), (second.ok().stdout, 3));

    assert_has(
        &laptop.sh("git fetch -q; git show origin/cairn/large:model.bin").await,
        &format!("oid sha256:{}", &sum[..64]),
    );
    let pull = "GIT_TRACE=1 GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1 git lfs pull 2>&1; sha256sum model.bin";
    let pulled = laptop
        .cairn(&rig, &["run", "-a", "shell", "-s", "pulled", "--branch", "cairn/large", pull])
        .await
        .ok()
        .printed(&sum)
        .printed("href");
    assert_lacks(&pulled.stdout.to_lowercase(), "authorization");
    assert_eq!(rig.cli_ok(&["changes", "pulled", "--summary"]).await, "");
    rig.finish().await;
}
