//! Files that come with a prompt.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cairn_tests::rig::v1::{Attachment, Submission};
use cairn_tests::rig::{Rig, reason, submission};

use super::{CLIS, assert_has, last_request};

/// One pixel in each format.
const IMAGES: [(&str, &str); 4] = [
    ("image/png", "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="),
    ("image/gif", "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"),
    ("image/webp", "UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA=="),
    (
        "image/jpeg",
        "/9j/2wBDAAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQH/wAALCAABAAEBAREA\
         /8QAFAABAAAAAAAAAAAAAAAAAAAAAP/EABQQAQAAAAAAAAAAAAAAAAAAAAD/2gAIAQEAAD8AP//Z",
    ),
];

fn attach(run: &str, submission: Submission, files: &[(&str, &[u8])]) -> Submission {
    let attachment =
        |(name, content): &(&str, &[u8])| Attachment { filename: (*name).into(), content: content.to_vec() };
    Submission { run_id: run.to_owned(), attachments: files.iter().map(attachment).collect(), ..submission }
}

#[tokio::test]
async fn attachments_are_named_to_the_model_and_images_are_shown() {
    let rig = Rig::start().await;
    let images = IMAGES.map(|(_, data)| BASE64_STANDARD.decode(data).unwrap());
    let mut files: Vec<(&str, &[u8])> = images.iter().map(|image| ("picture.bin", &image[..])).collect();
    files.push(("not an image.png", b"words"));
    for harness in CLIS {
        let answer =
            rig.take(attach(harness, submission(harness, harness, "look"), &files)).await.completed().run.answer;
        for name in ["picture.bin", "picture-4.bin", "not an image.png"] {
            assert_has(&answer, &format!("/workspace/.cairn/attachments/{harness}/{name}"));
        }
        assert_has(&answer, "[images: 4]");
        assert_has(&last_request(&rig).to_string(), IMAGES[0].1);
    }
    rig.finish().await;
}

#[tokio::test]
async fn attachments_are_staged_out_of_gits_sight_and_kept() {
    let rig = Rig::start().await;
    let files: [(&str, &[u8]); 4] = [("a.txt", b"1"), ("a.txt", b"2"), ("résumé 資料.md", b"3"), ("-rf", b"\xff")];
    let look =
        "git init -q; git status --short; cd $CAIRN_ATTACHMENTS; pwd; cat a.txt a-2.txt résumé*; od -An -tx1 ./-rf";
    let turn = rig.take(attach("r1", submission("shell", "s", look), &files)).await.completed();
    assert_eq!(turn.run.answer, "/workspace/.cairn/attachments/r1\n123 ff\n");
    rig.stop("s").await;
    assert_eq!(rig.shell("s", "cat .cairn/attachments/r1/a-2.txt; echo $CAIRN_ATTACHMENTS").await, "2");

    let large = vec![0; 512 * 1024 + 1];
    for (files, refusal) in [
        (vec![("../escape", &b""[..])], "attachment_invalid"),
        (vec![("a\0b", b"")], "attachment_invalid"),
        (vec![("a", &b""[..]); 17], "attachments_too_large"),
        (vec![("a", &large[..])], "attachments_too_large"),
    ] {
        assert_eq!(reason(rig.submit(attach("", submission("shell", "s", "true"), &files)).await), refusal);
    }
    rig.finish().await;
}

#[tokio::test]
async fn staging_follows_no_link_and_overwrites_nothing() {
    let rig = Rig::start().await;
    let take = async |run: &str| {
        let look = "cat $CAIRN_ATTACHMENTS/note; echo ' in' ${CAIRN_ATTACHMENTS##*/} and $(ls -A target)";
        rig.take(attach(run, submission("shell", "s", look), &[("note", b"staged")])).await
    };
    rig.shell("s", "mkdir -p target .cairn/attachments; ln -s ../target/ignore .cairn/.gitignore").await;
    rig.shell("s", "ln -s ../../target .cairn/attachments/r1; chmod 0 .cairn/attachments; chmod 500 .cairn .").await;
    assert_eq!(take("r1").await.completed().run.answer, "staged in r1-2 and\n");

    for (run, obstacle) in [("r2", "ln -s target .cairn"), ("r3", "mkdir .cairn; echo mine > .cairn/attachments")] {
        rig.shell("s", &format!("rm -r .cairn; {obstacle}")).await;
        assert_has(take(run).await.failed("attachment_invalid"), "is not a folder");
    }
    assert_eq!(rig.shell("s", "ls -A target; cat .cairn/attachments").await, "mine");
    rig.finish().await;
}
