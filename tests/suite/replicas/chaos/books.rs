//! After the faults, the records must agree with what happened: the usage, the webhooks, the schedule and the audit log.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use cairn_tests::model::{INPUT_TOKENS, OUTPUT_TOKENS, ScriptedModel};
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, eventually, until};
use cairn_tests::web::{WebServer, reply};
use serde_json::Value;

pub const CONFIG: &str = "webhooks = { allow_private_hosts = ['127.0.0.1'], retry_delays = ['1s', '1s', '1s', '1s', '1s', '1s', '1s', '1s'] }";

/// A receiver of everybody's events, which refuses every seventh post.
pub async fn listen(admin: &Client) -> WebServer {
    let posts = AtomicUsize::new(0);
    let receiver = WebServer::start(move |_| {
        reply(if posts.fetch_add(1, Ordering::SeqCst) % 7 == 6 { 503 } else { 200 }, &[], "")
    })
    .await;
    admin.add_webhook("all", &receiver.url(), true).await.unwrap();
    receiver
}

pub async fn check_webhooks(admin: &Client, receiver: &WebServer) {
    let runs = admin.search(RunFilter { all_owners: true, ..RunFilter::default() }, 1000).await.unwrap();
    let ended: Vec<_> = runs.iter().filter(|run| run.end_time.is_some()).collect();
    assert!(!ended.is_empty());
    let heard = eventually("every ended run's event", async || {
        let mut heard = HashMap::new();
        for (_, visit) in receiver.visits().iter().enumerate().filter(|(index, _)| index % 7 != 6) {
            let (event, id) =
                (serde_json::from_slice::<Value>(&visit.body).unwrap(), visit.header("webhook-id").unwrap());
            if let (true, Some(run)) = (event["type"] == "run.ended", event["data"]["run"].as_str()) {
                let told = (id.to_owned(), event["data"]["state"].as_str().unwrap().to_uppercase());
                assert!(
                    heard.insert(run.to_owned(), told.clone()).is_none_or(|earlier| earlier == told),
                    "{run} ended twice"
                );
            }
        }
        ended.iter().all(|run| heard.contains_key(&run.name)).then_some(heard)
    })
    .await;
    assert!(ended.iter().all(|run| run.state().as_str_name().ends_with(&heard[&run.name].1)));
}

/// Only a request that was in flight during a fault may be an estimate, and it may then not have reached the model.
pub async fn check_usage(admin: &Client, model: &ScriptedModel) -> Usage {
    until("the charges of dead replicas", async || admin.total_usage().await.requests >= model.served()).await;
    let usage = admin.total_usage().await;
    let exact = usage.requests - usage.estimated_requests;
    assert!(exact > 0 && exact <= model.served(), "{usage:?} for {} served", model.served());
    assert!(usage.output_tokens >= exact * OUTPUT_TOKENS && usage.input_tokens >= exact * INPUT_TOKENS);
    for session in admin.usage_by(UsageGrouping::Session).await.groups.iter().filter_map(|group| group.usage) {
        let expected = (session.requests * INPUT_TOKENS, session.requests * OUTPUT_TOKENS);
        assert!(
            session.estimated_requests > 0 || (session.input_tokens, session.output_tokens) == expected,
            "{session:?}"
        );
    }
    usage
}

/// Removes the schedule and its session. Returns how many of its runs completed.
pub async fn check_schedule(admin: &Client) -> usize {
    let firings = admin.firings("clock").await;
    let times: HashSet<_> = firings.iter().map(|firing| firing.due_time.unwrap()).collect();
    assert!(!firings.is_empty() && times.len() == firings.len(), "it fired twice for one time");
    admin.schedules().delete_schedule(DeleteScheduleRequest { name: "clock".into() }).await.unwrap();
    let fired = admin.shell("clock", "touch log; cat log").await.lines().count();
    assert_eq!(admin.session("clock").await.head, format!("sessions/clock/checkpoints/{}", fired + 1));
    admin.remove("clock").await;
    fired
}

pub async fn check_audit(admin: &Client, recoveries: usize) {
    let records =
        admin.audit_records(ListAuditRecordsRequest { action: "run.recover".into(), ..Default::default() }).await;
    assert_eq!(records.len(), recoveries);
}
