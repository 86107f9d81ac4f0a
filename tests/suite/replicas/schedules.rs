//! Schedules. Daylight saving is tested beside the timetable itself.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, eventually, reason, until};
use futures::future::join_all;
use prost_types::FieldMask;
use tonic::Status;

const EVERY_SECOND: &str = "* * * * * *";

fn schedule(name: &str, session: &str, cron: &str, prompt: &str) -> Schedule {
    let [name, session, cron, prompt, agent] = [name, session, cron, prompt, "shell"].map(str::to_owned);
    Schedule { name, session, cron, prompt, agent, ..Schedule::default() }
}

async fn create(client: &Client, schedule: Schedule) -> Result<Schedule, Status> {
    Ok(client
        .schedules()
        .create_schedule(CreateScheduleRequest { schedule: Some(schedule) })
        .await?
        .into_inner()
        .schedule
        .unwrap())
}

async fn update(client: &Client, field: &str, schedule: Schedule) -> Result<Schedule, Status> {
    let request =
        UpdateScheduleRequest { schedule: Some(schedule), update_mask: Some(FieldMask { paths: vec![field.into()] }) };
    Ok(client.schedules().update_schedule(request).await?.into_inner().schedule.unwrap())
}

async fn trigger(client: &Client, name: &str) -> Firing {
    client
        .schedules()
        .trigger_schedule(TriggerScheduleRequest { name: name.into() })
        .await
        .unwrap()
        .into_inner()
        .firing
        .unwrap()
}

/// Oldest first.
async fn firings(client: &Client, name: &str) -> Vec<Firing> {
    let request = ListFiringsRequest { parent: name.into(), page_size: 1000, ..Default::default() };
    client.schedules().list_firings(request).await.unwrap().into_inner().firings.into_iter().rev().collect()
}

fn due(firing: &Firing) -> i64 {
    firing.due_time.unwrap().seconds
}

#[tokio::test]
async fn an_occurrence_fires_once_on_three_replicas() {
    let rig = Setup::postgres().start().await;
    let _others = [rig.add_replica().await, rig.add_replica().await];
    let tick = schedule("tick", "s", EVERY_SECOND, "echo x >> log");
    create(&rig, tick.clone()).await.unwrap();
    until("three runs", async || {
        firings(&rig, "tick").await.iter().filter(|it| it.run_state() == RunState::Completed).count() >= 3
    })
    .await;
    assert_eq!(update(&rig, "disabled", Schedule { disabled: true, ..tick }).await.unwrap().next_times, []);

    let fired = firings(&rig, "tick").await;
    assert!(fired.is_sorted_by(|a, b| due(a) < due(b)), "{fired:?}");
    assert_eq!(rig.shell("s", "wc -l < log").await, fired.iter().filter(|it| !it.run.is_empty()).count().to_string());

    create(&rig, schedule("slow", "", "", "sleep 600")).await.unwrap();
    let triggered = join_all((0..24).map(|_| trigger(&rig, "slow"))).await;
    assert_eq!(triggered.iter().filter(|firing| firing.skipped.is_none()).count(), 1);
    rig.finish().await;
}

#[tokio::test]
async fn downtime_is_caught_up_once_and_overlaps_are_skipped() {
    let mut rig = Setup::default().start().await;
    create(&rig, schedule("tick", "", EVERY_SECOND, "sleep 600")).await.unwrap();
    let fired = eventually("a skip", async || Some(firings(&rig, "tick").await).filter(|all| all.len() >= 2)).await;
    assert_eq!(
        (fired[1].run.as_str(), fired[1].skipped.as_ref().unwrap().reason.as_str()),
        ("", "previous_run_unfinished")
    );

    rig.kill().await;
    let now = || jiff::Timestamp::now().as_second();
    let (stopped, restarted) = (now(), now() + 4);
    until("some occurrences to be missed", async || now() >= restarted).await;
    rig.restart().await;
    until("it to go on", async || firings(&rig, "tick").await.iter().any(|firing| due(firing) > restarted)).await;
    let missed =
        firings(&rig, "tick").await.into_iter().filter(|firing| (stopped + 1..=restarted).contains(&due(firing)));
    assert!(missed.count() <= 1);
    rig.finish().await;
}

#[tokio::test]
async fn without_an_expression_it_runs_only_on_demand() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        for (name, cron) in [("empty", ""), ("blank", " \t ")] {
            let created = create(&rig, schedule(name, "", cron, "echo hi")).await.unwrap();
            assert_eq!((created.disabled, created.next_times), (false, Vec::new()));
        }
        let yearly = Schedule { time_zone: "Asia/Tokyo".into(), ..schedule("yearly", "s", "0 9 1 1 *", "true") };
        let next = create(&rig, yearly.clone()).await.unwrap().next_times;
        assert!(next.len() == 5 && next.iter().all(|time| time.to_string().ends_with("-01-01T00:00:00Z")), "{next:?}");
        assert_eq!(reason(create(&rig, yearly.clone()).await), "schedule_exists");
        for (field, bad, expected) in [
            ("cron", Schedule { cron: "every day".into(), ..yearly.clone() }, "schedule_invalid"),
            ("time_zone", Schedule { time_zone: "Tokyo".into(), ..yearly.clone() }, "schedule_invalid"),
            ("agent", Schedule { agent: "nobody".into(), ..yearly.clone() }, "agent_not_found"),
            ("prompt", Schedule { prompt: String::new(), ..yearly.clone() }, "prompt_empty"),
        ] {
            assert_eq!(reason(update(&rig, field, bad.clone()).await), expected);
            assert_eq!(reason(create(&rig, Schedule { name: "bad".into(), ..bad }).await), expected);
        }

        update(&rig, "cron", Schedule { cron: EVERY_SECOND.into(), ..yearly.clone() }).await.unwrap();
        until("a firing", async || !firings(&rig, "yearly").await.is_empty()).await;
        let cleared = update(&rig, "cron", Schedule { cron: String::new(), ..yearly }).await.unwrap();
        assert_eq!((cleared.next_times, cleared.time_zone.as_str()), (Vec::new(), "Asia/Tokyo"));
        let fired = firings(&rig, "yearly").await.len();
        create(&rig, schedule("clock", "s", EVERY_SECOND, "true")).await.unwrap();
        until("time to pass", async || firings(&rig, "clock").await.len() >= 2).await;
        assert_eq!((firings(&rig, "yearly").await.len(), firings(&rig, "blank").await.len()), (fired, 0));

        let mut sessions = Vec::new();
        for _ in 0..2 {
            let run = Run { name: trigger(&rig, "empty").await.run, ..Run::default() };
            sessions.push(rig.watch(&run).await.end().await.completed().run.session);
        }
        assert_ne!(sessions[0], sessions[1]);

        rig.schedules().delete_schedule(DeleteScheduleRequest { name: "clock".into() }).await.unwrap();
        let listed =
            rig.schedules().list_schedules(ListSchedulesRequest::default()).await.unwrap().into_inner().schedules;
        assert_eq!(listed.iter().map(|it| &it.name[10..]).collect::<Vec<_>>(), ["blank", "empty", "yearly"]);
        rig.finish().await;
    }
}
