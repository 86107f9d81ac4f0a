//! What a release stored opens, whole, in every later one.

use std::path::Path;

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Rig, reason};

/// The secret of a token in the fixture's database, which protects nothing else.
const ANNS_TOKEN: &str = include_str!("../../fixtures/v1/token");

#[tokio::test]
async fn version_1_opens_and_goes_on() {
    let mut rig = Rig::start().await;
    rig.kill().await;
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1");
    let copy = format!("cd '{}' && rm -r data store && cp -r '{}'/* .", rig.folder().display(), fixture.display());
    assert!(tokio::process::Command::new("sh").args(["-c", &copy]).status().await.unwrap().success());
    rig.restart().await;
    rig.deployment = rig.logged("deployment").unwrap();

    let (damage, summary) = rig.check(true).await;
    assert_eq!((damage, summary.checkpoints), (Vec::new(), 4));
    let ann = rig.with_token(ANNS_TOKEN.trim());
    assert_eq!(reason(ann.read("main@1", "text").await), "checkpoint_expired");
    assert_eq!(ann.read("main@2", "text").await.unwrap(), b"one\ntwo\n");
    assert_eq!(ann.read("main", b"odd\xff").await.unwrap(), b"bytes\n");
    assert_eq!(ann.read("imported", "hello").await.unwrap(), b"imported\n");
    assert_eq!(
        ann.watch(&Run { name: "third".into(), ..Run::default() }).await.end().await.completed().text(),
        "three\n"
    );
    ann.watch(&Run { name: "failed".into(), ..Run::default() }).await.end().await.failed("script_failed");
    let schedule =
        ann.schedules().get_schedule(GetScheduleRequest { name: "yearly".into() }).await.unwrap().into_inner();
    assert_eq!(schedule.schedule.unwrap().time_zone, "Europe/Paris");

    let look = "cat text ~/note; stat -c '%n %F %a %h' text twin pipe empty; readlink link; stat -c %.9Y dated; \
                stat -c '%s %b' sparse; ls many | wc -l; seq 100000 | cmp - long";
    let common = "home\ntext regular file 640 2\ntwin regular file 640 2\npipe fifo 644 1\nempty directory 755 2\n\
                  ../..\n1000000000.123456789\n1073741824 0\n400";
    assert_eq!(ann.shell("main", look).await, format!("one\ntwo\nthree\n{common}"));
    assert_eq!(ann.shell("fork", look).await, format!("one\ntwo\n{common}"));
    rig.finish().await;
}
