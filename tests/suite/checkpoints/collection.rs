//! The collector against commits, forks, readers, other collectors and crashes.

use std::cell::Cell;

use cairn_tests::rig::v1::{CollectGarbageRequest, ExportCheckpointRequest, ReadFileRequest};
use cairn_tests::rig::{Client, Rig, Setup, TOKEN, setting, submission, until};
use futures::future::join_all;
use prost::Message;

use super::store_bytes;

const EAGER: &str = "gc_delay = '0s'\nagents.shell.keep_checkpoints = 1";

/// Leaves `/tmp/data`, whose chunks are held but belong to no kept checkpoint. Returns its checksum.
async fn make_garbage(rig: &Rig) -> String {
    let sum = rig.shell("s", "head -c 1M /dev/urandom | tee data > /tmp/data; sha256sum data").await;
    rig.shell("s", "rm data").await;
    sum
}

async fn assert_restores(rig: &Rig, session: &str, sum: &str) {
    rig.stop(session).await;
    assert_eq!(rig.shell(session, "sha256sum data").await, sum);
}

#[tokio::test]
async fn a_commit_that_revives_garbage_is_safe_in_every_order() {
    for setup in Setup::each_database() {
        let rig = setup.config(EAGER).start().await;

        // The commit comes between the marking and the sweep.
        let sum = make_garbage(&rig).await;
        rig.arm("before_sweep", "hold");
        let commit = async {
            rig.reached("before_sweep").await;
            assert!(rig.turn("shell", "s", "cp /tmp/data .").await.checkpoint().stored_bytes < 1 << 14);
            assert_eq!(rig.collect(false).await.busy_lineages, 1, "a second collector got in");
            rig.release("before_sweep");
        };
        tokio::join!(rig.collect(false), commit);
        assert_restores(&rig, "s", &sum).await;

        // The whole collection comes between the verifying and the commit.
        let sum = make_garbage(&rig).await;
        rig.arm("before_commit", "hold");
        let watch = rig.begin("shell", "s", "cp /tmp/data .").await;
        rig.reached("before_commit").await;
        assert!(rig.collect(false).await.deleted_bytes > 1 << 20);
        rig.release("before_commit");
        assert!(watch.end().await.completed().checkpoint().stored_bytes > 1 << 20, "it was not captured again");
        assert_restores(&rig, "s", &sum).await;

        // The collection comes first, after the sandbox has once seen the chunks held.
        let sum = make_garbage(&rig).await;
        assert!(rig.collect(false).await.deleted_bytes > 1 << 20);
        assert!(rig.turn("shell", "s", "cp /tmp/data .").await.checkpoint().stored_bytes > 1 << 20);
        assert_restores(&rig, "s", &sum).await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_fork_and_a_reader_keep_what_they_began_with() {
    let rig = Setup::postgres().config(EAGER).start().await;
    let sum = rig.shell("s", "head -c 24M /dev/urandom > data; sha256sum data").await;
    rig.arm("before_fork", "hold");
    let remove_source = async {
        rig.reached("before_fork").await;
        rig.remove("s").await;
        assert_eq!(rig.collect(false).await.busy_lineages, 1);
        rig.release("before_fork");
    };
    tokio::join!(rig.fork("s", "copy"), remove_source).0.unwrap();
    rig.collect(false).await;
    assert_restores(&rig, "copy", &sum).await;

    let request = ReadFileRequest { checkpoint: "copy".into(), path: "data".into(), ..Default::default() };
    let mut pieces = Client::new(rig.address, TOKEN).checkpoints().read_file(request).await.unwrap().into_inner();
    let mut length = pieces.message().await.unwrap().unwrap().data.len();
    rig.remove("copy").await;
    assert_eq!(rig.collect(false).await.busy_lineages, 1);
    while let Some(piece) = pieces.message().await.unwrap() {
        length += piece.data.len();
    }
    assert_eq!(length, 24 << 20);
    until("the data to go", async || rig.collect(false).await.busy_lineages == 0 && rig.packs().is_empty()).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_capture_whose_pin_lapsed_is_repeated() {
    let rig = Setup::postgres().config(EAGER).start().await;
    rig.arm("before_commit", "hold");
    let watch = rig.begin("shell", "s", "head -c 1M /dev/urandom > data; sha256sum data").await;
    rig.reached("before_commit").await;
    // What a collector does when this replica's heartbeat is late.
    sqlx::query("DELETE FROM pins").execute(&mut rig.postgres.as_ref().unwrap().connect().await).await.unwrap();
    rig.collect(false).await;
    assert_eq!(rig.packs().len(), 0);
    rig.release("before_commit");
    assert_restores(&rig, "s", watch.end().await.completed().text().trim()).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_collector_can_crash_at_every_step() {
    let mut rig = Setup::default().config(EAGER).start().await;
    let sum = rig.shell("s", "head -c 100K /dev/urandom > data; sha256sum data").await;
    for step in ["before_sweep", "after_sweep", "after_put_pack", "before_replace_packs", "after_delete_pack"] {
        rig.shell("s", &format!("head -c 1M /dev/urandom > waste; echo {step} > {step}")).await;
        rig.shell("s", "rm waste").await;
        rig.arm(step, "crash");
        assert!(rig.store().collect_garbage(CollectGarbageRequest::default()).await.is_err(), "{step}");
        rig.restart().await;
        assert_eq!(rig.check(true).await.0, [], "{step}");
    }
    let [orphan, foreign] = [&"0".repeat(64), "notes.txt"].map(|name| rig.folder().join("store/packs").join(name));
    std::fs::write(&orphan, "a pack with no row").unwrap();
    std::fs::write(&foreign, "not ours").unwrap();
    rig.collect(false).await;
    assert!(!orphan.exists() && foreign.exists());
    assert!(store_bytes(&rig) < 200 << 10);
    assert_restores(&rig, "s", &sum).await;
    rig.finish().await;
}

/// `make test-long` takes 1,000 turns.
#[tokio::test]
async fn many_turns_leave_few_packs_and_little_waste() {
    let turns = setting("CAIRN_TEST_TURNS", 100);
    let kept = turns / 10;
    let rig = Setup::default()
        .config("gc_delay = '0s'\ngc_interval = '1s'")
        .config(&format!("limits.queued_per_session = {turns}\nagents.shell.keep_checkpoints = {kept}"))
        .start()
        .await;
    // Every turn's pack has a file that stays, so only repacking can reduce the number of packs.
    let script = "n=$(ls | wc -l); head -c 2000 /dev/urandom | tee scratch | base64 > file-$n";
    let mut runs = Vec::new();
    for _ in 0..turns {
        runs.push(rig.submit(submission("shell", "s", script)).await.unwrap());
    }
    // In steps, because each wait has a time limit.
    for run in runs.iter().step_by(50) {
        rig.watch(run).await.end().await.completed();
    }
    assert_eq!(rig.watch(runs.last().unwrap()).await.end().await.checkpoint().turn, turns);
    assert!(rig.log().contains("collected garbage"), "a busy session starved the collector");
    until("a last collection", async || rig.collect(false).await.busy_lineages == 0).await;
    let (_, live) = rig.check(true).await;
    assert!(live.checkpoints == kept && live.packs < 20, "{live:?}");
    assert!(store_bytes(&rig) < 2 * live.live_bytes.unsigned_abs(), "{} for {live:?}", store_bytes(&rig));
    rig.stop("s").await;
    assert_eq!(rig.shell("s", "ls file-* | wc -l").await, turns.to_string());
    rig.finish().await;
}

#[tokio::test]
async fn a_session_removed_during_a_collection_is_collected_by_the_next() {
    let rig = Setup::default().config(EAGER).start().await;
    rig.shell("s", "echo data > file").await;
    rig.arm("before_sweep", "hold");
    let remove_meanwhile = async {
        rig.reached("before_sweep").await;
        rig.remove("s").await;
        rig.release("before_sweep");
    };
    tokio::join!(rig.collect(false), remove_meanwhile);
    rig.collect(false).await;
    assert_eq!(rig.packs().len(), 0);
    rig.finish().await;
}

#[tokio::test]
async fn a_repack_that_fails_holds_up_no_deletion() {
    let rig = Setup::default().config(EAGER).start().await;
    rig.shell("s", "head -c 1M /dev/urandom > waste; echo kept > kept").await;
    rig.shell("s", "rm waste").await;
    rig.shell("removed", "head -c 4M /dev/urandom > data").await;
    rig.remove("removed").await;
    rig.arm("before_put_pack", "error");
    assert!(rig.store().collect_garbage(CollectGarbageRequest::default()).await.is_err());
    assert!(store_bytes(&rig) < 2 << 20);
    rig.finish().await;
}

#[tokio::test]
async fn busy_forks_and_a_stalled_export_leave_the_store_within_twice_its_live_data() {
    let config = "gc_delay = '0s'\ngc_interval = '1s'\nagents.shell.keep_checkpoints = 2";
    let rig = Setup::postgres().config(config).start().await;
    rig.shell("s", "head -c 32M /dev/urandom > data").await;
    let request = ExportCheckpointRequest { checkpoint: "s".into(), ..Default::default() };
    let mut export =
        Client::new(rig.address, TOKEN).checkpoints().export_checkpoint(request).await.unwrap().into_inner();
    export.message().await.unwrap();
    for script in ["rm data", "true"] {
        rig.shell("s", script).await;
    }

    let (turns, is_over) = (Cell::new(0), Cell::new(false));
    let write = async |number: usize| {
        let (session, mut sum) = (format!("fork-{number}"), String::new());
        rig.fork("s", &session).await.unwrap();
        while !is_over.get() {
            sum = rig.shell(&session, "head -c 1M /dev/urandom > data; sha256sum data").await;
            turns.set(turns.get() + 1);
        }
        (session, sum)
    };
    let watch = async {
        let live = (32 + 14 * 2) << 20;
        until("three times the live data to be written", async || turns.get() >= 148).await;
        until("the store to shrink while they write", async || store_bytes(&rig) < 2 * live).await;
        is_over.set(true);
    };
    let (forks, ()) = tokio::join!(join_all((0..14).map(write)), watch);

    let mut length = 0;
    while let Some(message) = export.message().await.unwrap() {
        length += message.encoded_len();
    }
    assert!(length > 32 << 20);
    assert_restores(&rig, &forks[0].0, &forks[0].1).await;
    rig.finish().await;
}
