//! `ls`, `cat` and `diff`.

use cairn_tests::rig::v1::{ListFilesRequest, ReadFileRequest};
use cairn_tests::rig::{Rig, Setup, reason};

use super::{MENAGERIE, bash, refused};

#[tokio::test]
async fn any_turn_can_be_listed_and_read_with_no_sandbox() {
    let rig = Setup::postgres().start().await;
    bash(
        &rig,
        &format!("mkdir in; cd in; {MENAGERIE} mkdir many; touch many/{{0001..1500}}; cairn import --agent shell s ."),
    )
    .await;

    let names = "back\\\\slash a\\xfe a\\xff new\\nline";
    let listed = bash(&rig, "cairn ls s 'two words'").await;
    assert!(names.split(' ').all(|name| listed.lines().any(|line| line == name)), "{listed}");
    assert_eq!(bash(&rig, "cairn ls s@0 /workspace/src/").await, "empty/\nmain.c");
    assert_eq!(
        bash(&rig, "TZ=UTC cairn ls -l s dangling | tr -s ' '").await,
        "lrwxrwxrwx 7 B 2001-02-03 04:05:06 dangling -> nowhere"
    );
    bash(&rig, "cmp <(cairn ls s many) <(ls in/many); cairn ls --json s ./hard | grep -q '\"size_bytes\":6'").await;
    let request = ListFilesRequest { checkpoint: "s".into(), path: b"many".into(), page_size: 2, ..Default::default() };
    let page = rig.checkpoints().list_files(request.clone()).await.unwrap().into_inner();
    let next = ListFilesRequest { checkpoint: page.checkpoint, page_token: page.next_page_token, ..request };
    let files = rig.checkpoints().list_files(next).await.unwrap().into_inner().files;
    assert_eq!(files.iter().map(|file| &file.path[..]).collect::<Vec<_>>(), [b"many/0003", b"many/0004"]);

    let reads = r#"
        for file in numbers holes void blank $'two words/a\xff'; do cairn cat s "$file" | cmp - "in/$file"; done
        for file in numbers holes; do
            cairn cat s $file --offset 65000 --length 700000 | cmp - <(tail -c +65001 in/$file | head -c 700000)
        done
        cairn cat s numbers | head -1
    "#;
    assert_eq!(bash(&rig, reads).await, "1");
    let past_the_end = ReadFileRequest { checkpoint: "s".into(), path: b"hard".into(), offset: 99, length: None };
    let only =
        rig.checkpoints().read_file(past_the_end.clone()).await.unwrap().into_inner().message().await.unwrap().unwrap();
    assert_eq!((only.data.len(), only.size_bytes), (0, 6));
    assert_eq!(
        reason(rig.checkpoints().read_file(ReadFileRequest { offset: -1, ..past_the_end }).await),
        "invalid_argument"
    );

    for (path, expected) in [
        ("absent", "path_not_found"),
        ("up/etc/passwd", "path_not_found"),
        ("../x", "invalid_argument"),
        ("/etc/passwd", "invalid_argument"),
        ("src", "not_a_file"),
        ("loop", "not_a_file"),
        ("pipe", "not_a_file"),
    ] {
        refused(&rig, &format!("cairn cat s {path}"), &[expected]).await;
    }
    refused(&rig, "cairn ls s@1", &["checkpoint_not_found"]).await;
    assert_eq!(rig.containers().await, [""; 0]);
    rig.finish().await;
}

const BEFORE: &str = r#"
    seq 40 > lines; printf 'no end' > unended; printf 'a\r\nb\rc\r\n' > dos; printf 'caf\xe9\n' > latin
    echo x | tee gone tool private touched emptied becomes-link becomes-folder > /dev/null
    mkdir becomes-file .git; echo x > becomes-file/inside; ln -s old link; ln -s x becomes-text; echo 1 > .git/HEAD
    { head -c 300 /dev/urandom; printf '\0'; } | tee binary > gone-binary
    head -c 12000000 /dev/urandom > huge
"#;

const AFTER: &str = r#"
    sed -i '1i first' lines; sed -i -e '/^7$/d' -e 's/^14$/-- a/' -e 's/^30$/thirty/' lines; echo last >> lines
    printf ' still' >> unended; printf 'd\r\n' >> dos; printf '\xff\n' >> latin
    rm -r gone gone-binary becomes-* blank; : > emptied; : > new-empty; chmod +x tool; chmod 600 private; touch touched
    ln -s y becomes-link; mkdir becomes-folder; echo y | tee becomes-folder/inside becomes-file > becomes-text
    ln -sfn new link; echo 2 > .git/HEAD; printf '\0\1' >> binary; printf '\0' > new-binary
    for file in two\ words/*; do echo more >> "$file"; done; chmod +x two\ words/é*; echo new > 'two words/and more'
    { head -c 6000000 huge; printf x; tail -c +6000001 huge; } > moved; mv moved huge
    echo data | dd of=holes bs=65536 seek=40 conv=notrunc status=none
"#;

#[tokio::test]
async fn a_diff_is_a_patch_that_git_applies() {
    let rig = Rig::start().await;
    rig.shell("s", &format!("{MENAGERIE}{BEFORE} chmod 755 locked; rm pipe")).await;
    let changed = rig.turn("shell", "s", AFTER).await.completed().checkpoint().changed_files;
    rig.stop("s").await;

    let round_trips = r#"
        describe() { (cd $1; find . -name .git -prune -o ! -type d -printf '%p %y %l' \( -perm -100 -printf ' runs' -o -true \) -printf '\n' | sort); }
        same() { diff -r --no-dereference -x .git $1 $2; diff <(describe $1) <(describe $2); }
        cairn export s@1 one; cairn export s@2 two; rm -r {one,two}/.git; cp -a one work
        cairn diff s > forward; (cd work; git apply --whitespace=nowarn ../forward); same work two
        cairn diff s@2 s@1 | (cd work; git apply --whitespace=nowarn); same work one
        mkdir fresh; cairn diff s@1 | (cd fresh; git apply --whitespace=nowarn); mkdir fresh/src/empty; same fresh one
        wc -c < forward
    "#;
    let patch_bytes: u32 = bash(&rig, round_trips).await.parse().unwrap();
    assert!(patch_bytes < 1_000_000, "one byte in a large file made a patch of {patch_bytes}");

    let like_git = "cairn diff s --path lines | tail -n +5 | cmp - <(git diff --no-index one/lines two/lines | tail -n +5 | sed 's/ @@ .*/ @@/')";
    bash(&rig, like_git).await;
    let summary = bash(&rig, "cairn diff s --summary").await;
    assert_eq!(summary.lines().count(), usize::try_from(changed).unwrap(), "{summary}");
    for line in ["A becomes-file", "D becomes-file/inside", "M becomes-link", "M private", "M two words/new\\nline"] {
        assert!(summary.lines().any(|found| found == line), "{summary}");
    }
    assert!(!summary.contains("touched") && !summary.contains(".git"), "{summary}");
    assert!(bash(&rig, "cairn diff s --summary --include-git").await.contains("M .git/HEAD"));
    assert_eq!(bash(&rig, "cairn fork s@1 other >&2; cairn diff other; cairn diff s@2 s").await, "");
    assert_eq!(bash(&rig, "cairn diff other s --summary").await, summary);
    refused(&rig, "cairn diff s --path absent", &["path_not_found"]).await;

    let on_terminal = |command: &str| {
        format!(r#"TERM=xterm python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' {command} < /dev/null"#)
    };
    let shown = bash(&rig, &on_terminal("cairn diff s")).await;
    assert!(
        shown.contains("\x1b[32m+thirty") && shown.contains("\x1b[31m-30\x1b") && !shown.contains("literal"),
        "{shown:.3000}"
    );
    for (command, label) in
        [("cairn export s three", "exporting"), ("cairn import --agent shell again two", "importing")]
    {
        assert!(bash(&rig, &on_terminal(command)).await.contains(label), "{command} showed no bar");
    }
    rig.finish().await;
}
