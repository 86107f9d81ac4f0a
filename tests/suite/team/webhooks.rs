//! Webhooks, checked with the Standard Webhooks project's own library.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, eventually, reason, submission, tool, until};
use cairn_tests::web::{Visit, WebServer, reply};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{ASKS, second_replica};
use crate::harnesses::assert_has;

const CONFIG: &str = "agents.shell.ask_hosts = true\nwebhooks = { allow_private_hosts = ['127.0.0.1'], retry_delays = ['10ms', '10ms'] }";
const VERIFY: &str = "import json, sys, standardwebhooks
print(json.dumps(standardwebhooks.Webhook(sys.argv[1]).verify(sys.argv[2], json.loads(sys.argv[3]))))";

/// The event, if the library accepts its signature.
async fn verified(secret: &str, visit: &Visit) -> Option<Value> {
    let headers: serde_json::Map<_, _> =
        visit.headers.iter().map(|(name, it)| (name.to_string(), it.to_str().unwrap().into())).collect();
    let arguments = ["-c", VERIFY, secret, str::from_utf8(&visit.body).unwrap(), &Value::from(headers).to_string()];
    let output = Command::new(tool("cairn-python")).args(arguments).output().await.unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || complaint.contains("WebhookVerificationError"), "{complaint}");
    serde_json::from_slice(&output.stdout).ok()
}

async fn newest_becomes(client: &Client, state: DeliveryState) -> Delivery {
    eventually("the delivery", async || {
        client.deliveries("w").await.into_iter().next().filter(|it| it.state() == state)
    })
    .await
}

#[tokio::test]
async fn events_arrive_signed_at_those_who_may_hear_of_them() {
    for setup in Setup::each_database() {
        let rig = setup.config(CONFIG).start().await;
        let (_other, receiver) = (second_replica(&rig).await, WebServer::start(|_| reply(204, &[], "")).await);
        let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
        let secret = ann.add_webhook("w", &format!("{}/ann?key=1", receiver.url()), false).await.unwrap();
        let bobs = bob.add_webhook("w", &format!("{}/bob", receiver.url()), false).await.unwrap();
        assert_eq!(reason(bob.add_webhook("all", &receiver.url(), true).await), "permission_denied");
        assert_eq!(reason(bob.add_webhook("w", &receiver.url(), false).await), "webhook_exists");
        rig.cli_ok(&[
            "webhook",
            "add",
            "w",
            &format!("{}/all", receiver.url()),
            "--all-owners",
            "--event",
            "run.ended",
        ])
        .await;

        let metadata = [("ticket".to_owned(), "\"é\"\n".to_owned())].into();
        let run = ann
            .submit(Submission { metadata, ..submission("shell", "s", &format!("{ASKS} # private")) })
            .await
            .unwrap();
        let mut watch = ann.watch(&run).await;
        let request = watch.until_request().await;
        ann.answer(&request, Decision::Deny, "").await.unwrap();
        watch.end().await.completed();
        ann.turn("shell", "s", "echo private; false").await.failed("script_failed");
        ann.cancel(&ann.submit(submission("shell", "s", "sleep 600")).await.unwrap()).await;
        ann.submit(submission("shell", "s", "sleep 600")).await.unwrap();
        ann.remove("s").await;

        until("the events", async || receiver.visits().len() == 9).await;
        let mut events = Vec::new();
        for visit in receiver.visits().iter().filter(|visit| visit.target != "/all") {
            assert!(visit.target == "/ann?key=1" && !String::from_utf8_lossy(&visit.body).contains("private"));
            events.push(verified(&secret, visit).await.unwrap());
        }
        assert_eq!(verified(&bobs, &receiver.visits()[0]).await, None);
        events.sort_by_key(|event| event["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
        let states: Vec<_> = events.iter().map(|event| event["data"]["state"].as_str().unwrap_or("")).collect();
        assert_eq!(states, ["", "completed", "failed", "cancelled", "cancelled"]);
        assert_eq!(
            [&events[0]["type"], &events[0]["data"]["request"], &events[0]["data"]["kind"]],
            ["request.opened", &request.name, "host"]
        );
        let ended = &events[1]["data"];
        assert_eq!([&ended["run"], &ended["owner"], &ended["metadata"]["ticket"]], [&*run.name, "ann", "\"é\"\n"]);
        assert_eq!(events[2]["data"]["error"], json!({ "reason": "script_failed" }));
        // An administrator's own user token must not show everybody's events.
        let lesser = rig.as_user("admin").await;
        assert_eq!(
            reason(
                lesser
                    .webhooks()
                    .list_deliveries(ListDeliveriesRequest { parent: "w".into(), ..Default::default() })
                    .await
            ),
            "webhook_not_found"
        );
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_delivery_is_retried_given_up_and_sent_again_under_one_id() {
    for setup in Setup::each_database() {
        let rig = setup.config(CONFIG).start().await;
        let (status, elsewhere) = (Arc::new(AtomicU16::new(307)), WebServer::start(|_| reply(200, &[], "")).await);
        let (answer, location) = (status.clone(), elsewhere.url());
        let receiver =
            WebServer::start(move |_| reply(answer.load(Ordering::SeqCst), &[("location", &location)], "")).await;
        rig.add_webhook("w", &receiver.url(), false).await.unwrap();
        rig.shell("s", "true").await;
        let failed = newest_becomes(&rig, DeliveryState::Failed).await;
        assert_eq!((failed.attempts, &*failed.outcome, elsewhere.visits().len()), (3, "answered 307", 0));

        status.store(410, Ordering::SeqCst);
        rig.cli_ok(&["webhook", "resend", &failed.name]).await;
        assert_eq!(newest_becomes(&rig, DeliveryState::Failed).await.attempts, 1);
        assert_has(&rig.cli_ok(&["webhook", "list"]).await, "disabled");
        rig.shell("s", "true").await;
        status.store(200, Ordering::SeqCst);
        rig.cli_ok(&["webhook", "resend", &failed.name]).await;
        assert_eq!(newest_becomes(&rig, DeliveryState::Delivered).await.name, failed.name);
        assert_has(&rig.cli_ok(&["webhook", "deliveries"]).await, "answered 200");
        let ids: Vec<_> = receiver
            .visits()
            .iter()
            .map(|visit| format!("deliveries/{}", visit.header("webhook-id").unwrap()))
            .collect();
        assert_eq!(ids, vec![failed.name; 5]);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_silent_receiver_delays_nothing_and_a_crash_loses_no_event() {
    let mut rig = Setup::postgres().config(CONFIG).config("webhooks.retry_delays = ['1h']").start().await;
    let silent = WebServer::start_with(None, |_| std::future::pending()).await;
    let quick = WebServer::start(|_| reply(200, &[], "")).await;
    rig.add_webhook("w", &silent.url(), false).await.unwrap();
    rig.add_webhook("quick", &quick.url(), false).await.unwrap();
    rig.begin("shell", "s", "sleep 600").await;
    for _ in 0..40 {
        rig.cancel(&rig.submit(submission("shell", "s", "true")).await.unwrap()).await;
    }
    until("the quick receiver's events", async || quick.visits().len() == 40).await;
    assert!(silent.visits().len() < 40, "it was sent all at once, or the other had to wait for it");

    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    rig.webhooks().delete_webhook(DeleteWebhookRequest { name: "w".into() }).await.unwrap();
    rig.arm("after_commit", "crash");
    rig.submit(submission("shell", "last", "true")).await.unwrap();
    rig.exited().await;
    let stored: i64 = sqlx::query_scalar("SELECT COUNT(*) FROM deliveries WHERE body LIKE '%sessions/last%'")
        .fetch_one(&mut database)
        .await
        .unwrap();
    assert_eq!(stored, 1);
    rig.restart().await;
    until("the last event", async || {
        quick.visits().iter().any(|it| String::from_utf8_lossy(&it.body).contains("sessions/last"))
    })
    .await;
    rig.finish().await;
}

#[tokio::test]
async fn a_private_address_is_refused_unless_it_is_listed_when_the_event_is_sent() {
    let rig = Setup::default().config(CONFIG).start().await;
    let receiver = WebServer::start(|_| reply(200, &[], "")).await;
    let port = receiver.address.port();
    for (url, advice) in [
        (format!("http://127.0.0.2:{port}"), "allow_private_hosts = "),
        (format!("http://localhost:{port}"), "is at a private address"),
        (format!("http://[::ffff:127.0.0.1]:{port}"), "is at a private address"),
        (format!("http://user:secret@127.0.0.1:{port}"), "no user or password"),
        ("file:///etc/hostname".to_owned(), "http:// or https://"),
    ] {
        assert_has(rig.add_webhook("w", &url, false).await.unwrap_err().message(), advice);
    }
    rig.add_webhook("w", &receiver.url(), false).await.unwrap();
    rig.rewrite_config(&rig.setup.clone().config("webhooks.allow_private_hosts = []"));
    rig.reload().await.unwrap();
    rig.shell("s", "true").await;
    assert_has(&newest_becomes(&rig, DeliveryState::Failed).await.outcome, "is at a private address");
    assert!(receiver.visits().is_empty());
    rig.finish().await;
}
