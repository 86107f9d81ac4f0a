//! Imports and downloads whose clients stand still.

use cairn_shared::Failure;
use cairn_tests::hostile::stalled_import;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Rig, WAIT_TIMEOUT};
use futures::future::{join_all, select_all};
use tokio::time::timeout;
use tonic::transport::Channel;

#[tokio::test]
async fn imports_that_send_nothing_hold_no_thread_and_stop_nothing() {
    let rig = Rig::start().await;
    rig.shell("s", "echo one > file").await;
    let _silent: Vec<_> = (0..520).map(|_| stalled_import(&rig, b"")).collect();
    let stalled: Vec<_> = (0..9).map(|_| stalled_import(&rig, b"the start of a header")).collect();

    rig.shell("s", "echo two >> file").await;
    assert_eq!(rig.read("s", "file").await.unwrap(), b"one\ntwo\n");
    assert!(rig.status("Threads") < 64, "{} threads", rig.status("Threads"));

    // One more than there are slots, so one of those that stand still has to give way.
    let (refusal, _, _stalled) = timeout(WAIT_TIMEOUT, select_all(stalled)).await.expect("none gives way");
    assert_eq!(Failure::from_status(&refusal.unwrap()).unwrap().reason.name(), "server_busy");
    let folder = tempfile::tempdir().unwrap();
    rig.cli_ok(&["import", "--agent", "shell", "real", folder.path().to_str().unwrap()]).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_download_that_stands_still_gives_way_only_when_another_waits() {
    // Several times what the server queues for a client whose flow-control window is full.
    const SIZE: usize = 6 << 20;
    let rig = Rig::start().await;
    rig.shell("s", &format!("truncate -s {SIZE} large; echo text > small")).await;
    let stall = async || {
        let request = ReadFileRequest { checkpoint: "s".into(), path: "large".into(), ..Default::default() };
        let mut client = Client::clone(&rig);
        client.channel = Channel::from_shared(rig.url()).unwrap().initial_stream_window_size(256 << 10).connect_lazy();
        let mut pieces = client.checkpoints().read_file(request).await.unwrap().into_inner();
        (pieces.message().await.unwrap().unwrap().data.len(), pieces)
    };
    let stalled = join_all((0..64).map(|_| stall())).await;
    assert_eq!(timeout(WAIT_TIMEOUT, rig.read("s", "small")).await.expect("it never gets a slot").unwrap(), b"text\n");

    let (mut whole, mut refused) = (0, 0);
    for (mut length, mut pieces) in stalled {
        loop {
            match pieces.message().await {
                Ok(Some(piece)) => length += piece.data.len(),
                Ok(None) => {
                    assert_eq!(length, SIZE);
                    break whole += 1;
                }
                Err(status) => {
                    assert_eq!(Failure::from_status(&status).unwrap().reason.name(), "server_busy");
                    break refused += 1;
                }
            }
        }
    }
    assert!(refused >= 1 && whole >= 1, "{refused} were refused, and {whole} were whole");
    rig.finish().await;
}
