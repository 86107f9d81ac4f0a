//! Shares, tokens that end, and agents that are kept for some owners.

use std::time::{Duration, SystemTime};

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, GATE, Setup, Visit, Watch, reason, submission, visit_of};
use tonic::Status;

use super::{ASKS, second_replica, token};
use crate::harnesses::assert_has;

async fn sessions(client: &Client, include_shared: bool) -> Vec<String> {
    let (mut found, mut request) =
        (Vec::new(), ListSessionsRequest { include_shared, page_size: 1, ..Default::default() });
    loop {
        let page = client.sessions().list_sessions(request.clone()).await.unwrap().into_inner();
        found.extend(page.sessions.iter().map(|it| format!("{}/{}", it.owner, &it.name["sessions/".len()..])));
        if page.next_page_token.is_empty() {
            return found;
        }
        request.page_token = page.next_page_token;
    }
}

/// A watch of `run` and a visit to `s`, both open.
async fn open_both(client: &Client, run: &Run) -> (Watch, Visit) {
    let mut visit = client.visit(visit_of("s", "echo in; sleep 600")).await.unwrap();
    visit.until_output("in").await;
    (client.watch(run).await, visit)
}

async fn end_of_watch(mut watch: Watch) -> Result<(), Status> {
    while watch.stream.message().await?.is_some() {}
    Ok(())
}

#[tokio::test]
async fn a_guest_works_in_a_session_under_their_own_name() {
    for setup in Setup::each_database() {
        let rig = setup.config("agents.shell.ask_hosts = true").start().await;
        let other = second_replica(&rig).await;
        let (ann, bob) = (rig.as_user("ann").await, other.as_ref().unwrap_or(&rig).as_user("bob").await);
        ann.shell("s", "echo ann > file").await;
        ann.share("s", "bob", true).await;
        assert_eq!((sessions(&bob, true).await, sessions(&bob, false).await), (vec!["ann/s".to_owned()], vec![]));
        assert!(bob.session("s").await.shared_with_caller && !ann.session("s").await.shared_with_caller);

        let mut turn = bob.naming("ann").begin("shell", "s", &format!("{ASKS}; echo bob >> file")).await;
        let request = turn.until_request().await;
        let shared = ListRequestsRequest { include_shared: true, ..Default::default() };
        assert_eq!(bob.requests().list_requests(shared).await.unwrap().into_inner().requests.len(), 1);
        assert_eq!(bob.open_requests().await, []);
        assert_eq!(bob.answer(&request, Decision::Deny, "").await.unwrap().resolution.unwrap().author, "bob");
        assert_eq!(ann.run(&turn.end().await.completed().run).await.author, "bob");
        assert_eq!(ann.read("s", "file").await.unwrap(), b"ann\nbob\n");
        let fork = bob.fork("s", "f").await.unwrap();
        assert_eq!((&*fork.owner, fork.shared_with_caller, fork.read_only), ("ann", true, false));

        // A share never captures a prompt that was meant for a session of one's own, and one's own name comes first.
        bob.shell("s", "test ! -e file && echo own > file").await;
        assert_eq!(bob.read("s", "file").await.unwrap(), b"own\n");
        assert_eq!(bob.naming("ann").read("s", "file").await.unwrap(), b"ann\nbob\n");
        assert_eq!(sessions(&bob, true).await, ["ann/f", "bob/s", "ann/s"]);
        assert_eq!(reason(bob.naming("ann").submit(submission("shell", "new", "true")).await), "session_not_found");
        assert_eq!(reason(bob.naming("ann").submit(submission("shell", "", "true")).await), "permission_denied");

        assert_has(
            &String::from_utf8_lossy(&rig.cli(&["share", "s", "--owner", "ann", "--with", "cy"]).await.stderr),
            "no owner named cy",
        );
        let cy = rig.as_user("cy").await;
        bob.share("s", "cy", false).await;
        ann.share("s", "cy", false).await;
        assert_has(cy.read("s", "file").await.unwrap_err().message(), "say which owner's");
        bob.unshare("f", "bob").await.unwrap();
        assert_eq!(reason(ann.unshare("f", "bob").await), "share_not_found");
        // A new session of the same name is not shared.
        ann.remove("s").await;
        ann.shell("s", "true").await;
        assert_eq!(sessions(&bob, true).await, ["bob/s"]);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_guests_forks_follow_the_share_that_they_came_from() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
        ann.shell("s", "touch file").await;
        ann.share("s", "bob", true).await;
        for (source, fork) in [("s", "f"), ("f", "g"), ("s", "given")] {
            bob.fork(source, fork).await.unwrap();
        }
        ann.share("given", "bob", true).await;
        ann.share("s", "bob", false).await;
        assert!(bob.session("g").await.read_only && !bob.session("given").await.read_only);
        ann.unshare("s", "bob").await.unwrap();
        assert_eq!(sessions(&bob, true).await, ["ann/given"]);
        rig.finish().await;
    }
}

#[tokio::test]
async fn streams_and_visits_end_with_the_share_or_the_token_that_they_rely_on() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        let other = second_replica(&rig).await;
        let (far, ann) = (other.as_ref().unwrap_or(&rig), rig.as_user("ann").await);
        ann.shell("s", "true").await;
        let owners = ann.begin("shell", "s", GATE).await;

        let bob = far.as_user("bob").await;
        ann.share("s", "bob", true).await;
        let (watch, mut visit) = open_both(&bob, &owners.run).await;
        ann.share("s", "bob", false).await;
        assert_eq!(reason(visit.next().await), "permission_denied");
        ann.unshare("s", "bob").await.unwrap();
        assert_eq!(reason(end_of_watch(watch).await), "permission_denied");

        let made = token(&rig, "ann", Role::User).await;
        let (watch, mut visit) = open_both(&far.with_token(&made.secret), &owners.run).await;
        rig.tokens().revoke_token(RevokeTokenRequest { name: made.token.unwrap().name }).await.unwrap();
        assert_eq!([reason(visit.next().await), reason(end_of_watch(watch).await)], ["unauthenticated"; 2]);

        let expiring = async |time: SystemTime| {
            let token = Some(Token { owner: "ann".into(), expire_time: Some(time.into()), ..Token::default() });
            rig.tokens().create_token(CreateTokenRequest { token }).await
        };
        assert_eq!(reason(expiring(SystemTime::UNIX_EPOCH).await), "invalid_argument");
        let brief =
            far.with_token(&expiring(SystemTime::now() + Duration::from_secs(8)).await.unwrap().into_inner().secret);
        assert_eq!(reason(end_of_watch(brief.watch(&owners.run).await).await), "unauthenticated");
        assert_eq!(reason(brief.read("s", "file").await), "unauthenticated");

        // The visits' sandboxes have gone, and the owner's own stream has not.
        rig.open_gate().await;
        owners.end().await.completed();
        rig.finish().await;
    }
}

#[tokio::test]
async fn an_agent_that_is_kept_for_some_owners_is_reached_by_no_other_way() {
    let rig = Setup::default()
        .config("agents.kept = { harness = 'shell', owners = ['ann'], setup = 'true', ask_hosts = true }")
        .start()
        .await;
    let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
    let names = async |client: &Client| {
        let agents = client.agents().list_agents(ListAgentsRequest::default()).await.unwrap().into_inner().agents;
        agents.iter().any(|agent| agent.name == "agents/kept")
    };
    assert_eq!([names(&ann).await, names(&rig).await, names(&bob).await], [true, true, false]);
    ann.turn("kept", "s", "true").await.completed();
    ann.share("s", "bob", true).await;
    bob.shell("own", "true").await;
    let schedule = Schedule { name: "s".into(), agent: "kept".into(), prompt: "true".into(), ..Schedule::default() };
    let fork = ForkSessionRequest { checkpoint: "own".into(), agent: "kept".into(), ..Default::default() };
    let header = import_session_request::Part::Header(ImportHeader { agent: "kept".into(), ..Default::default() });
    let log = ReadBuildLogRequest { name: "kept".into(), number: 1, follow: false };
    let refusals = [
        reason(bob.submit(submission("kept", "new", "true")).await),
        reason(bob.naming("ann").submit(submission("", "s", "true")).await),
        reason(bob.visit(visit_of("s", "true")).await),
        reason(bob.sessions().fork_session(fork).await),
        reason(bob.sessions().import_session(tokio_stream::once(ImportSessionRequest { part: Some(header) })).await),
        reason(bob.schedules().create_schedule(CreateScheduleRequest { schedule: Some(schedule) }).await),
        reason(
            bob.environments()
                .build_environment(BuildEnvironmentRequest { name: "kept".into(), ..Default::default() })
                .await,
        ),
        reason(bob.environments().read_build_log(log).await),
    ];
    assert_eq!(refusals, ["permission_denied"; 8]);
    assert_eq!(bob.session("s").await.agent, "agents/kept");

    // A later run of another agent does not open the one in progress.
    let mut asking = ann.begin("kept", "s", ASKS).await;
    let request = asking.until_request().await;
    ann.submit(submission("shell", "s", "true")).await.unwrap();
    let refusals = [reason(bob.answer(&request, Decision::Deny, "").await), reason(bob.interrupt(&asking.run).await)];
    assert_eq!(refusals, ["permission_denied"; 2]);
    rig.finish().await;
}
