//! On Postgres, the release goes on serving under load while today's replica migrates, joins, and is left alone.

use std::cell::{Cell, RefCell};

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, eventually, reason, submission, until};
use futures::future::join_all;

use super::{released, upgraded};

const SESSIONS: usize = 6;

struct Load {
    replicas: RefCell<Vec<Client>>,
    turns: Cell<usize>,
    is_over: Cell<bool>,
}

impl Load {
    async fn await_turns(&self, count: usize) {
        let wanted = self.turns.get() + count;
        until("more turns", async || self.turns.get() >= wanted).await;
    }

    /// Only the loss of a connection is tried again. Any other error fails the test.
    async fn call<T>(&self, call: impl AsyncFn(Client) -> Result<T, tonic::Status>) -> T {
        eventually("a replica to answer", async || {
            let replicas = self.replicas.borrow().clone();
            let status = match call(replicas[rand::random_range(0..replicas.len())].clone()).await {
                Ok(reply) => return Some(reply),
                Err(status) => status,
            };
            let reason = cairn_shared::Failure::from_status(&status).map(|failure| failure.reason.name());
            assert!(matches!(reason, None | Some("server_unreachable")), "{status}");
            None
        })
        .await
    }

    /// Returns what the session's `log` must hold.
    async fn converse(&self, session: &str) -> String {
        let mut log = String::new();
        while !self.is_over.get() {
            let run_id = format!("{session}-{}", log.lines().count());
            // Content that comes back after it has expired makes commits and collectors of both releases meet.
            let noise = format!("seq {} 40000 > noise", log.lines().count() % 4);
            let script = format!("echo {run_id} >> log; {noise}; sleep 0.1");
            let request = Submission { run_id: run_id.clone(), ..submission("shell", session, &script) };
            let ended = async || {
                Some(self.call(async |client| client.submit(request.clone()).await).await)
                    .filter(|run| run.end_time.is_some())
            };
            let run = eventually("the turn to end", ended).await;
            assert_eq!(run.state(), RunState::Completed, "{:?}", run.error);
            log += &format!("{run_id}\n");
            assert_eq!(self.call(async |client| client.read(session, "log").await).await, log.as_bytes());
            self.call(async |client| client.sessions().list_sessions(ListSessionsRequest::default()).await).await;
            self.turns.set(self.turns.get() + 1);
        }
        log
    }
}

#[tokio::test]
async fn no_turn_fails_while_a_new_replica_migrates_joins_and_takes_over() {
    let config = "lease = '5s'\ngc_delay = '0s'\ngc_interval = '1s'\nworkers = 4\nagents.shell.keep_checkpoints = 2";
    let mut rig = released(Setup::postgres().config(config)).await.start().await;
    let token = rig.token_for("team").await;
    let team = rig.with_token(&token);
    team.shell("origin", "true").await;
    let sessions: Vec<_> = (0..SESSIONS).map(|number| format!("s{number}")).collect();
    for session in &sessions {
        team.fork("origin", session).await.unwrap();
    }
    team.add_schedule("often", "* * * * * *", "true").await.unwrap();
    let load = Load { replicas: RefCell::new(vec![team]), turns: Cell::new(0), is_over: Cell::new(false) };

    let upgrade = async {
        load.await_turns(40).await;
        let new = rig.try_replica(&upgraded(rig.setup.clone())).await.unwrap();
        load.replicas.borrow_mut().push(new.with_token(&token));
        let completed_by_the_release = rig.log().matches(r#""message":"completed""#).count();
        load.await_turns(100).await;
        assert!(rig.log().matches(r#""message":"completed""#).count() > completed_by_the_release + 10);
        assert!(new.log().matches(r#""message":"completed""#).count() > 10);
        assert_eq!(reason(new.add_schedule("new", "0/15 0 1 1 *", "true").await), "upgrade_unfinished");

        rig.terminate().await;
        load.replicas.borrow_mut().remove(0);
        load.await_turns(30).await;
        new.add_schedule("new", "0/15 0 1 1 *", "true").await.unwrap();
        load.is_over.set(true);
        new
    };
    let (new, logs) = tokio::join!(upgrade, join_all(sessions.iter().map(|session| load.converse(session))));

    let team = new.with_token(&token);
    for (session, log) in sessions.iter().zip(logs) {
        team.stop(session).await;
        assert_eq!(team.shell(session, "cat log").await, log.trim());
    }
    assert!(team.firings("often").await.iter().all(|firing| firing.run_state() != RunState::Failed));
    assert_eq!(new.check(true).await.0, []);
    rig.finish_unchecked();
}
