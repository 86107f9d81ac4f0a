//! Import and export.

use std::io::Cursor;

use cairn_cli::unpack;
use cairn_shared::Reason;
use cairn_tests::files::{Description, assert_same, describe};
use cairn_tests::rig::v1::import_session_request::Part;
use cairn_tests::rig::v1::{ImportHeader, ImportSessionRequest};
use cairn_tests::rig::{Rig, Setup, reason};
use rand::prelude::*;
use tar::EntryType;

use super::{MENAGERIE, bash, refused};

fn without_times(description: Description) -> Description {
    let strip = |line: &str| line.split(", ").filter(|part| !part.starts_with("time ")).collect::<Vec<_>>().join(", ");
    description.into_iter().map(|(path, line)| (path, strip(&line))).collect()
}

#[tokio::test]
async fn archives_keep_all_that_a_checkpoint_keeps_whoever_writes_or_reads_them() {
    let rig = Setup::postgres().start().await;
    let script = r#"
        cairn import --agent shell folder in
        cairn export folder ours
        mkdir by-tar; cairn export folder - | tar -xpC by-tar 2>/dev/null
        cairn export folder - | python3 -W ignore -c 'import sys, tarfile
archive = tarfile.open(fileobj=sys.stdin.buffer, mode="r|")
archive.extraction_filter = lambda member, path: member
archive.extractall("by-python")'
        through() { cairn import --agent shell $1 -; cairn export $1 $1; }
        for version in 0.0 0.1 1.0; do tar -cC in --format=pax --sparse-version=$version --sparse . | through pax-$version; done
        tar -cC in --format=gnu --sparse . | through gnu
        python3 -c 'import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive: archive.add("in", ".")' | through python
        du -k {ours,by-tar,pax-*,gnu}/holes | cut -f1 | sort -n | tail -1
    "#;
    let most_kib: u32 = bash(&rig, &format!("mkdir in; (cd in; {MENAGERIE}); {script}")).await.parse().unwrap();
    assert!(most_kib < 512, "holes were filled");
    let found = |folder: &str| describe(&rig.folder().join(folder)).unwrap();
    let original = found("in");
    for exact in ["ours", "by-tar", "pax-0.0", "pax-0.1", "pax-1.0"] {
        assert_same(&found(exact), &original, exact);
    }
    // These keep whole seconds, or a float.
    for rounded in ["gnu", "python", "by-python"] {
        assert_same(&without_times(found(rounded)), &without_times(original.clone()), rounded);
    }

    // A sandbox gets the same, and finds nothing changed.
    let turn = rig.turn("shell", "folder", "cat hard; stat -c %h hard").await.completed();
    assert_eq!((turn.text().as_str(), turn.checkpoint().changed_files), ("hello\n2\n", 0));
    bash(&rig, "cairn export folder@1 after-turn").await;
    assert_same(&found("after-turn"), &original, "after a turn");

    let deep = r#"
        mkdir deep; (cd deep; python3 -c 'import os
for _ in range(1500): os.mkdir("deeper"); os.chdir("deeper")
open("bottom", "w").write("at the bottom")')
        ulimit -n 256; cairn import --agent shell deep deep; cairn export deep deep-again
        find deep-again -name bottom -execdir cat {} +; rm -rf deep deep-again
    "#;
    assert_eq!(bash(&rig, deep).await, "at the bottom");
    assert_eq!(bash(&rig, "cairn run --agent shell --from in/src 'cat main.c'").await, "hello");
    rig.finish().await;
}

#[tokio::test]
async fn an_export_replaces_nothing_and_an_import_that_cannot_work_leaves_nothing() {
    let agents = "agents.small = { harness = 'shell', workspace_size = '1MiB', exclude = ['*.tmp'] }\nlimits.checkpoint_entries = 400";
    let rig = Setup::default().config(agents).start().await;
    let script = r#"
        mkdir -p in/{src,target,docs/target} elsewhere; cd in; echo code > src/a; touch target/x docs/target/y z.tmp z.o
        cp src/a program; chmod 4755 program; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'; cd ..
        cairn import --agent small s in --exclude /target --exclude '*.o' 2>&1 | grep -c 'skipped socket'
        tar -cC in . 2>/dev/null | cairn import --agent small piped - --exclude /target --exclude '*.o'
        cairn diff s piped; cairn export s - | tar -t | xargs
        cairn export s out; stat -c %a out/program
        mkdir mine; echo own > mine/own; cairn export s mine --path src/a; cat mine/own mine/src/a
    "#;
    assert_eq!(bash(&rig, script).await, "1\n./ docs/ docs/target/ docs/target/y program src/ src/a\n755\nown\ncode");
    refused(&rig, "cairn export s mine", &["not empty"]).await;
    refused(&rig, "echo edited > mine/src/a; cairn export s mine --path src", &["in the way"]).await;
    refused(&rig, "mkdir trap; ln -s ../elsewhere trap/src; cairn export s trap --path src/a", &["in the way"]).await;
    refused(&rig, "cairn export s never --path absent", &["path_not_found"]).await;
    refused(&rig, "cairn export s never --with-conversation", &["no conversation"]).await;
    assert_eq!(bash(&rig, "cat mine/src/a; ls elsewhere; [ ! -e never ]").await, "edited");

    let import = "cairn import --agent small new";
    for (script, expected) in [
        (
            format!("mkdir big; head -c 30M /dev/urandom > big/file; {import} big"),
            &["workspace_full", "workspace_size"][..],
        ),
        // Each takes a page of tmpfs.
        (format!("mkdir tiny; for name in {{1..300}}; do echo > tiny/$name; done; {import} tiny"), &["workspace_size"]),
        (format!("mkdir many; touch many/{{1..401}}; {import} many"), &["limits.checkpoint_entries"]),
        (format!("tar -czC in src > packed; head -c -4 packed | {import} -"), &["archive_invalid", "ends too early"]),
        (format!("python3 -m zipfile -c in.zip in/src; {import} in.zip"), &["archive_invalid", "a zip archive"]),
        (format!("tar -cC in src > whole; head -c 1536 whole | {import} -"), &["ends too early"]),
        (format!("cat whole whole | {import} -"), &["just one archive"]),
        (format!("{import} in/program"), &["archive_invalid", "not a whole tar archive"]),
        (format!("{import} absent"), &["absent", "file_error"]),
        (format!("{import} in --exclude '['"), &["pattern"]),
        ("cairn import --agent small s in".to_owned(), &["session_exists"]),
        ("cairn import --agent nobody new in".to_owned(), &["agent_not_found"]),
    ] {
        refused(&rig, &script, expected).await;
    }
    for members in escapes(rig.folder().to_str().unwrap()) {
        assert_eq!(reason(import_bytes(&rig, "new", archive(&members)).await), "archive_invalid", "{members:?}");
    }
    refused(&rig, "cairn ls new", &["session_not_found"]).await;

    // Whatever is done to an archive, it is imported whole or refused.
    bash(&rig, "truncate -s 1M in/holes; echo x >> in/holes; tar -cC in --format=pax --sparse holes src > sample")
        .await;
    let (sample, mut random) = (std::fs::read(rig.folder().join("sample")).unwrap(), StdRng::seed_from_u64(1));
    let written: Vec<_> = (0..sample.len()).filter(|at| sample[*at] != 0).collect();
    let mut imported = 0;
    for attempt in 0..150 {
        let mut damaged = sample.clone();
        damaged[*written.choose(&mut random).unwrap()] = *b"0199-./\n =\xff".choose(&mut random).unwrap();
        match import_bytes(&rig, &format!("damaged-{attempt}"), damaged).await {
            Ok(()) => imported += 1,
            refusal => assert_eq!(reason(refusal), "archive_invalid"),
        }
    }
    assert!((1..150).contains(&imported), "{imported}");
    rig.finish().await;
}

#[test]
fn no_archive_is_unpacked_outside_its_target() {
    let folder = tempfile::tempdir().unwrap();
    let outside = folder.path().join("outside");
    std::fs::create_dir(&outside).unwrap();
    std::fs::write(outside.join("victim"), "untouched").unwrap();
    let before = describe(&outside).unwrap();
    let replacing = vec![
        (EntryType::Symlink, "link".into(), "../outside/victim".into()),
        (EntryType::Regular, "link".into(), String::new()),
    ];
    for (number, members) in escapes(outside.to_str().unwrap()).into_iter().chain([replacing]).enumerate() {
        let failure = unpack(Cursor::new(archive(&members)), &folder.path().join(number.to_string())).unwrap_err();
        assert!(matches!(failure.reason, Reason::ArchiveInvalid | Reason::FileError), "{failure}");
        assert_same(&describe(&outside).unwrap(), &before, &format!("{members:?}"));
    }
}

/// A type, a name and a link's text.
type Member = (EntryType, String, String);

/// Archives that aim at `victim` in the folder `outside`.
fn escapes(outside: &str) -> Vec<Vec<Member>> {
    let member = |kind, name: &str, target: &str| (kind, name.to_owned(), target.to_owned());
    let (file, door) = (|name| member(EntryType::Regular, name, ""), member(EntryType::Symlink, "door", outside));
    let victim = format!("{outside}/victim");
    vec![
        vec![file("../outside/new")],
        vec![file("a/../../outside/new")],
        vec![file(&victim)],
        vec![door.clone(), file("door/new")],
        vec![door.clone(), member(EntryType::Directory, "door", "")],
        vec![member(EntryType::Link, "alias", &victim)],
        vec![member(EntryType::Link, "alias", "../outside/victim")],
        vec![door, member(EntryType::Link, "alias", "door/victim")],
        vec![member(EntryType::Symlink, ".", outside), file("new")],
    ]
}

fn archive(members: &[Member]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, name, target) in members {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(0);
        header.set_mode(0o777);
        header.set_cksum();
        bytes.extend(header.as_bytes());
    }
    [bytes, vec![0; 1024]].concat()
}

async fn import_bytes(rig: &Rig, session: &str, archive: Vec<u8>) -> Result<(), tonic::Status> {
    let header = ImportHeader { session: session.into(), agent: "shell".into(), ..Default::default() };
    let parts = [Part::Header(header), Part::Data(archive)].map(|part| ImportSessionRequest { part: Some(part) });
    rig.sessions().import_session(tokio_stream::iter(parts)).await.map(drop)
}
