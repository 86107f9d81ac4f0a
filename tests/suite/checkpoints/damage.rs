//! A store that has lost or changed bytes, and one that is not this database's.

use std::fs;
use std::path::Path;

use cairn_tests::rig::{Client, Rig, Setup, reason};

use super::rewind;

async fn damaged(client: &Client, read_data: bool) -> Vec<String> {
    client
        .check(read_data)
        .await
        .0
        .into_iter()
        .map(|it| format!("{} {}", it.checkpoint.replace("/checkpoints/", "@"), it.reason))
        .collect()
}

fn flip_middle_byte(pack: &Path) {
    let mut bytes = fs::read(pack).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(pack, bytes).unwrap();
}

#[tokio::test]
async fn a_truncated_pack_is_named_before_any_model_call() {
    let rig = Rig::start().await;
    rig.turn("claude", "s", "RUN: echo 1 > one\nSAY: alpha").await.completed();
    rig.turn("claude", "s", "RUN: echo 2 > two\nSAY: beta").await.completed();
    rig.stop("s").await;
    let newest = rig.packs().pop().unwrap();
    fs::File::options().write(true).open(&newest).unwrap().set_len(100).unwrap();

    let requests = rig.model.requests().len();
    let turn = rig.turn("claude", "s", "RECALL").await;
    assert!(turn.failed("object_damaged").contains(newest.file_name().unwrap().to_str().unwrap()));
    assert_eq!(rig.model.requests().len(), requests);
    let check = rig.cli(&["check"]).await;
    assert_eq!(check.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&check.stdout).contains("s@2"));
    assert_eq!(rig.collect(false).await.damaged_lineages, 1);

    rewind(&rig, "s@1").await.unwrap();
    let recalled = rig.turn("claude", "s", "RECALL").await.completed().text();
    assert!(recalled.contains("alpha") && !recalled.contains("beta"));
    assert_eq!(damaged(&rig, true).await, ["sessions/s@2 object_damaged"]);
    rig.finish_unchecked();
}

#[tokio::test]
async fn damage_is_found_and_mended_from_a_warm_sandbox_or_a_backup() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        let sum = rig.shell("s", "mkdir deep; head -c 1M /dev/urandom > deep/data; sha256sum deep/data").await;
        let pack = rig.packs().pop().unwrap();
        rig.fork("s", "copy").await.unwrap();
        flip_middle_byte(&pack);
        assert_eq!(damaged(&rig, false).await, [""; 0], "only reading the data can show this");
        rig.turn("shell", "copy", "true").await.failed("object_damaged");
        assert_eq!(reason(rig.read("s", "deep/data").await), "object_damaged");
        assert_eq!(damaged(&rig, true).await, ["sessions/copy@0 object_damaged", "sessions/s@1 object_damaged"]);

        // The turn changes nothing, and yet must not build on the damaged chunk.
        rig.shell("s", "true").await;
        assert_eq!(damaged(&rig, true).await, [""; 0]);
        assert_eq!(rig.shell("copy", "sha256sum deep/data").await, sum);

        rig.stop("s").await;
        let backup = rig.folder().join("backup");
        fs::rename(&pack, &backup).unwrap();
        rig.turn("shell", "s", "true").await.failed("object_missing");
        assert_eq!(damaged(&rig, false).await.len(), 4);
        fs::rename(&backup, &pack).unwrap();
        assert_eq!(rig.shell("s", "sha256sum deep/data").await, sum);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_transcript_must_continue_its_parents() {
    let rig = Rig::start().await;
    rig.shell("s", "echo first").await;
    let rewrite = "f=$(echo /state/shell/transcripts/*); printf X | dd of=$f bs=1 seek=20 conv=notrunc";
    rig.turn("shell", "s", rewrite).await.failed("transcript_rewritten");
    assert_eq!(rig.turn("shell", "s", "true").await.checkpoint().turn, 2);
    rig.finish().await;
}

#[tokio::test]
async fn a_replica_refuses_a_store_that_is_not_its_databases() {
    let rig = Setup::postgres().start().await;
    let elsewhere = rig.setup.clone().config(&format!("store.url = '{}'", rig.folder().join("elsewhere").display()));
    let refusal = rig.try_replica(&elsewhere).await.err().unwrap();
    assert!(refusal.contains("store_mismatch") && refusal.contains("a different store"), "{refusal}");

    let stranger = Rig::start().await;
    let theirs = rig.setup.clone().config(&format!("store.url = '{}'", stranger.folder().join("store").display()));
    let refusal = rig.try_replica(&theirs).await.err().unwrap();
    assert!(refusal.contains("store_mismatch") && refusal.contains("a different database"), "{refusal}");
    stranger.finish().await;
    rig.finish().await;
}

#[tokio::test]
async fn a_turn_does_not_commit_over_damage_that_was_found_while_it_ran() {
    let rig = Setup::default().config("agents.shell.warm = '0s'").start().await;
    let sum = rig.shell("s", "mkdir deep; head -c 1M /dev/urandom > deep/data; sha256sum deep/data").await;
    let pack = rig.packs().pop().unwrap();
    rig.arm("before_commit", "hold");
    let watch = rig.begin("shell", "s", "true").await;
    rig.reached("before_commit").await;
    flip_middle_byte(&pack);
    assert_eq!(damaged(&rig, true).await, ["sessions/s@1 object_damaged"]);
    rig.release("before_commit");
    watch.end().await.completed();
    assert_eq!(rig.shell("s", "sha256sum deep/data").await, sum);
    rig.finish().await;
}
