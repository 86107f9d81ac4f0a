//! What commits or imports also restores, in a sandbox of the same size.

use cairn_tests::rig::v1::{ForkSessionRequest, RunState};
use cairn_tests::rig::{Rig, Setup};

/// Adds to a session until a turn is refused, and then restores all that was committed. Returns how many turns were.
async fn fill(rig: &Rig, session: &str, script: &str) -> usize {
    let script = format!(
        "mkdir -p all; cd all; turn=$(cat ../turns 2>/dev/null || echo 0); {script}; echo $((turn + 1)) > ../turns"
    );
    let count = "cat turns; find all | wc -l";
    for committed in 0..100 {
        let turn = rig.turn("shell", session, &format!("({script}); {count}")).await;
        if turn.run.state() != RunState::Completed {
            assert!(turn.failed("out_of_memory").contains("`memory`"));
            let restored = rig.turn("shell", session, &format!("mkdir scan; {count}")).await.completed();
            assert!(
                !restored.run.warm && restored.text().starts_with(&format!("{committed}\n")),
                "{}",
                restored.text()
            );
            return committed;
        }
    }
    panic!("{session} never filled up");
}

#[tokio::test]
async fn many_files_commit_only_while_they_can_be_restored() {
    let mut rig = Setup::default().config("agents.shell.memory = '256MiB'").start().await;
    assert!(fill(&rig, "files", "seq -f $turn-%g 15000 | xargs touch").await >= 8);

    // A fork can go to an agent with less memory, and then the cause is named.
    let tiny = "agents.tiny = { harness = 'shell', memory = '64MiB' }";
    rig.restart_with(|setup| setup.config(tiny)).await;
    let request = ForkSessionRequest {
        checkpoint: "files".into(),
        session: "fork".into(),
        agent: "tiny".into(),
        ..Default::default()
    };
    rig.sessions().fork_session(request).await.unwrap();
    assert!(rig.turn("tiny", "fork", "true").await.failed("out_of_memory").contains("`memory`"));
    rig.finish().await;
}

#[tokio::test]
async fn so_do_other_shapes_of_workspace() {
    let rig = Setup::default().config("agents.shell.memory = '96MiB'").start().await;
    let python = |each: &str| format!("python3 -c \"import os\nfor n in range(1500): name = f'$turn-{{n}}'; {each}\"");
    for (session, script) in [
        ("data", "head -c 8M /dev/urandom > $turn".to_owned()),
        ("small", python("open(name, 'w').write(name)")),
        ("folders", python("os.makedirs(name + '/a/b')")),
        ("long-names", python("[open(name + it * 240, 'w') for it in 'ab']")),
        ("symlinks", python("os.symlink(name + 'x' * 1500, name)")),
        ("hard-links", python("open(name, 'w'); [os.link(name, name + it) for it in 'abc']")),
    ] {
        assert!(fill(&rig, session, &script).await >= 3, "{session}");
        rig.stop(session).await;
    }
    rig.finish().await;
}

#[tokio::test]
async fn an_import_that_could_not_be_restored_is_refused() {
    let rig = Setup::default().config("agents.shell.memory = '64MiB'").start().await;
    let path = rig.folder().join("many.tar");
    let mut archive = tar::Builder::new(std::fs::File::create(&path).unwrap());
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    header.set_mode(0o644);
    for number in 0..60_000 {
        archive.append_data(&mut header, number.to_string(), &b""[..]).unwrap();
    }
    archive.finish().unwrap();
    let mut import = rig.command(&["import", "--agent", "shell", "s", "-"]);
    let refusal =
        String::from_utf8(import.stdin(std::fs::File::open(path).unwrap()).output().await.unwrap().stderr).unwrap();
    assert!(refusal.contains("workspace_full") && refusal.contains("`memory`"), "{refusal}");
    rig.finish().await;
}

#[tokio::test]
async fn a_file_counts_once_however_many_names_it_has() {
    let mut rig =
        Setup::default().config("limits.checkpoint_size = '100MiB'\nagents.shell.memory = '128MiB'").start().await;
    rig.shell("s", "head -c 10M /dev/urandom > 0; for name in {1..11}; do ln 0 $name; done").await;
    rig.stop("s").await;
    assert_eq!(rig.shell("s", "stat -c %h 11").await, "12");

    // Copies are stored once too, but each takes its own room when it is restored.
    rig.restart_with(|setup| setup.config("agents.shell.memory = '1GiB'")).await;
    rig.turn("shell", "s", "for name in {1..11}; do cp 0 copy-$name; done").await.failed("checkpoint_too_large");
    rig.finish().await;
}
