//! Whole turns, through what only AgentCore does to a sandbox.

use std::time::{Duration, Instant};

use anyhow::Result;
use cairn_shared::agentcore::{decode, encode};
use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use cairn_tests::agentcore::{Call, Emulator, Ending, Event, Fault};
use cairn_tests::rig::{self, Rig, Setup, eventually};

pub async fn start(setup: Setup) -> Result<(Emulator, Rig)> {
    let emulator = Emulator::start(rig::image().await).await?;
    let rig = emulator.host(setup).start().await;
    Ok((emulator, rig))
}

fn count(events: &[Event], wanted: &Event) -> usize {
    events.iter().filter(|event| *event == wanted).count()
}

fn cuts(emulator: &Emulator) -> usize {
    count(&emulator.events(), &Event::TunnelCut)
}

fn boots(events: &[Event]) -> Vec<String> {
    events.iter().filter_map(|event| if let Event::Booted(id) = event { Some(id.clone()) } else { None }).collect()
}

fn has_no_tunnel(events: &[Event]) -> bool {
    count(events, &Event::TunnelOpened) == count(events, &Event::TunnelClosed) + count(events, &Event::TunnelCut)
}

pub async fn finish(emulator: Emulator, rig: Rig) -> Result<()> {
    rig.finish().await;
    emulator.assert_no_violation();
    Ok(())
}

#[tokio::test]
async fn a_turn_outlasts_faults_in_every_call_and_a_refusal_names_its_remedy() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    emulator.inject(Call::Invoke, Fault::Status(403));
    assert!(rig.turn("shell", "s", "true").await.failed("provider_refused").contains("IAM policy"));

    emulator.set_limits(|limits| limits.boot_delay = Duration::from_secs(1));
    for call in [Call::Invoke, Call::Connect] {
        for fault in [Fault::Status(429), Fault::Status(409), Fault::LoseReply, Fault::Status(424), Fault::Status(500)]
        {
            emulator.inject(call, fault);
        }
    }
    let turn = rig.turn("shell", "s", "echo ran >> log; cat log; cat /proc/1/comm").await.completed();
    assert_eq!((turn.text().as_str(), turn.run.attempts), ("ran\ndocker-init\n", 1));

    // More failures than one call to `destroy` puts up with.
    (0..4).for_each(|_| emulator.inject(Call::Stop, Fault::Status(500)));
    rig.stop("s").await;
    let [session] = &boots(&emulator.events())[..] else { panic!("{:?}", emulator.events()) };
    emulator.wait_until(|events| events.contains(&Event::Ended(session.clone(), Ending::Stopped))).await?;
    finish(emulator, rig).await
}

#[tokio::test]
async fn a_turn_a_capture_and_a_restore_survive_cut_tunnels() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    rig.shell("s", "true").await;

    emulator.set_limits(|limits| limits.tunnel_lifetime = Duration::from_millis(700));
    let counted = rig.shell("s", "for n in $(seq 60); do echo $n; sleep 0.05; done").await;
    assert_eq!(counted, (1..=60).map(|n| n.to_string()).collect::<Vec<_>>().join("\n"));
    assert!(cuts(&emulator) > 0);

    emulator.set_limits(|limits| (limits.tunnel_lifetime, limits.tunnel_bytes) = (Duration::MAX, 5_000_000));
    let before = cuts(&emulator);
    let digest = rig.shell("s", "head -c 11000000 /dev/urandom > data; sha256sum data").await;
    assert!(cuts(&emulator) >= before + 2);

    rig.stop("s").await;
    let before = cuts(&emulator);
    let cold = rig.turn("shell", "s", "sha256sum data").await.completed();
    assert_eq!((cold.text().trim(), cold.run.generation, cold.run.attempts), (digest.as_str(), 2, 1));
    assert!(cuts(&emulator) >= before + 2);
    finish(emulator, rig).await
}

#[tokio::test]
async fn both_clis_survive_a_cut_in_the_middle_of_a_model_response() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    for agent in ["claude", "codex"] {
        let watch = rig.begin(agent, agent, &format!("HOLD: {agent}\nSAY: all of the answer")).await;
        rig.model.held(agent).await;
        let before = cuts(&emulator);
        emulator.cut_tunnels();
        emulator.wait_until(|events| count(events, &Event::TunnelCut) > before).await?;
        rig.model.release(agent);
        assert_eq!(watch.end().await.completed().text(), "all of the answer", "{agent}");
    }
    finish(emulator, rig).await
}

#[tokio::test]
async fn a_microvm_lives_while_busy_is_reaped_when_idle_and_its_replacement_is_not_used() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    // Shorter than the five seconds between the coordinator's calls, so that only `/ping` can keep it alive.
    let mut watch = rig.begin("shell", "s", "echo kept > file; echo begun; sleep 9").await;
    watch.until_text("begun").await;
    emulator.set_limits(|limits| limits.idle = Duration::from_secs(3));
    watch.end().await.completed();

    let first = boots(&emulator.events()).remove(0);
    emulator.wait_until(|events| events.contains(&Event::Ended(first.clone(), Ending::Idle))).await?;
    emulator.set_limits(|limits| limits.idle = Duration::MAX);
    let turn = rig.turn("shell", "s", "cat file").await.completed();
    assert_eq!((turn.text().as_str(), turn.run.generation, turn.run.warm), ("kept\n", 2, false));

    emulator.wait_until(|events| events.contains(&Event::Ended(first.clone(), Ending::Stopped))).await?;
    let booted = boots(&emulator.events());
    assert_eq!(booted.iter().map(|session| *session == first).collect::<Vec<_>>(), [true, true, false]);
    finish(emulator, rig).await
}

#[tokio::test]
async fn no_turn_starts_near_the_end_of_a_microvms_life_and_one_that_meets_it_publishes_nothing() -> Result<()> {
    // A turn needs 75 of these 78 seconds.
    let (emulator, rig) = start(Setup::default().every_agent("timeout = '60s'\nruntime_lifetime = '78s'")).await?;
    let began = Instant::now();
    rig.shell("s", "echo kept > file").await;
    let moved = eventually("a second generation", async || {
        Some(rig.turn("shell", "s", "cat file; sleep 0.3").await.completed()).filter(|turn| turn.run.generation > 1)
    })
    .await;
    assert_eq!(moved.text(), "kept\n");
    assert!(began.elapsed() > Duration::from_secs(3));
    let first = boots(&emulator.events()).remove(0);
    emulator.wait_until(|events| events.contains(&Event::Ended(first.clone(), Ending::Stopped))).await?;

    // The runtime's real lifetime is shorter than the agent's settings say.
    let mut watch = rig.begin("shell", "s", "echo lost > file; echo begun; sleep 50").await;
    watch.until_text("begun").await;
    emulator.set_limits(|limits| limits.lifetime = Duration::ZERO);
    emulator.wait_until(has_no_tunnel).await?;
    emulator.set_limits(|limits| limits.lifetime = Duration::MAX);
    watch.end().await.failed("sandbox_lost");
    assert_eq!(rig.shell("s", "cat file").await, "kept");
    finish(emulator, rig).await
}

#[tokio::test]
async fn a_spare_waits_with_no_tunnel_and_one_that_was_reaped_is_passed_over() -> Result<()> {
    let (emulator, rig) = start(Setup::default().config("agents.shell.spare = 3")).await?;
    // Spares are made one by one, so two are ready by now. No other will boot.
    emulator.wait_until(|events| boots(events).len() == 3).await?;
    emulator.set_limits(|limits| limits.boot_delay = Duration::from_secs(3600));
    assert_eq!(count(&emulator.events(), &Event::TunnelOpened), 0);
    assert_eq!(rig.shell("first", "echo ran").await, "ran");

    emulator.reap().await;
    emulator.set_limits(|limits| limits.boot_delay = Duration::ZERO);
    let turn = rig.turn("shell", "second", "true").await.completed();
    assert_eq!(turn.run.generation, 2, "the first was the spare");
    finish(emulator, rig).await
}

#[tokio::test]
async fn a_session_moves_between_providers_with_its_files_and_conversation() -> Result<()> {
    let emulator = Emulator::start(rig::image().await).await?;
    let mut rig = Rig::start().await;
    rig.turn("claude", "s", "The codeword is walnut.\nRUN: echo docker >> trail").await.completed();

    let host = format!("unix://{}", rig::docker::socket());
    rig.restart_with(|setup| emulator.host(setup).config(&format!("docker.host = '{host}'"))).await;
    assert_eq!(rig.turn("claude", "s", "RUN: echo agentcore >> trail").await.completed().run.generation, 2);
    rig::until("the container to go", async || rig.containers().await.is_empty()).await;

    rig.restart_with(|setup| setup.every_agent("provider = 'docker'")).await;
    let back = rig.turn("claude", "s", "RECALL").await.completed();
    assert!(back.text().contains("walnut") && back.text().contains("agentcore"), "{}", back.text());
    assert_eq!(rig.read("s", "trail").await.unwrap(), b"docker\nagentcore\n");
    let [session] = &boots(&emulator.events())[..] else { panic!("{:?}", emulator.events()) };
    emulator.wait_until(|events| events.contains(&Event::Ended(session.clone(), Ending::Stopped))).await?;
    finish(emulator, rig).await
}

#[tokio::test]
async fn the_agent_gains_nothing_from_the_port_and_cannot_hold_it() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    let post = |body: &str| {
        let head = format!("POST /invocations HTTP/1.0\\r\\nContent-Length: {}", body.len());
        format!("exec 3<>/dev/tcp/127.0.0.1/8080; printf '{head}\\r\\n\\r\\n{body}' >&3; tail -n 1 <&3")
    };
    let claim = Claim {
        version: 1,
        nonce: b"mine".to_vec(),
        client_certificate: Identity::generate()?.certificate,
        idle_seconds: 1,
    };
    for (body, refusal) in [(String::from_utf8(encode(&claim))?, "already claimed"), ("{}".to_owned(), "only claims")] {
        let reply: ClaimReply = decode(rig.shell("s", &post(&body)).await.as_bytes()).expect("a reply");
        assert!(reply.server_certificate.is_empty() && reply.refusal.contains(refusal), "{reply:?}");
    }

    // Half of them say nothing, and half get as far as a WebSocket.
    let hold = r"trap '' PIPE
        for n in $(seq 600); do
            exec {fd}<>/dev/tcp/127.0.0.1/8080
            ((n % 2)) || printf 'GET /ws HTTP/1.1\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n\r\n' >&$fd
        done 2>/dev/null
        sleep 1000 >/dev/null 2>&1 &
        held() { grep -Ec '^ *[0-9]+: 0100007F:1F90 [0-9A-F:]+ 01 ' /proc/net/tcp; }
        for _ in $(seq 200); do (($(held) <= 128)) && echo bounded && break; sleep 0.05; done";
    assert_eq!(rig.shell("s", hold).await, "bounded");
    assert_eq!(cuts(&emulator), 0);

    emulator.wait_until(has_no_tunnel).await?;
    let next = rig.turn("shell", "s", "true").await.completed();
    assert!(next.run.warm && next.run.left_processes == ["sleep 1000"], "{:?}", next.run);
    finish(emulator, rig).await
}
