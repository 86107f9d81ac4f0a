//! `cairn apply` and `cairn send`.

use super::*;

#[tokio::test]
async fn edits_go_both_ways_once_and_beside_each_other() {
    let (laptop, rig) = (Laptop::with("seq 20 >a; seq 30 60 >b; echo c >c; chmod 600 c").await, Rig::start().await);
    laptop.sh("sed -i 1s/.*/dirty/ a").await;
    laptop.start(&rig, "s", "sed -i 10s/.*/agent/ a; echo agent >>b; echo agent >>c; git commit -qam Work").await;
    laptop.sh("sed -i 20s/.*/mine/ a; git mv b renamed").await;
    laptop.cairn(&rig, &["apply"]).await.ok().said("applied s@1 to 3 files");
    assert_eq!(
        laptop.sh("grep '[a-z]' a; tail -n 1 renamed; ls; stat -c %a c").await,
        "dirty\nagent\nmine\nagent\na\nc\nrenamed\n600"
    );
    laptop.cairn(&rig, &["apply"]).await.ok().said("nothing that was not applied before");

    // What the user has undone stays undone.
    laptop.sh("git checkout -q c").await;
    rig.shell("s", "echo new >new; echo /later >.gitignore; echo 1 >later").await;
    assert_eq!(
        laptop.cairn(&rig, &["apply", "--json"]).await.ok().json()["changed"],
        serde_json::json!([".gitignore", "new"])
    );
    rig.shell("s", "rm .gitignore; sed -i 5s/.*/second/ a").await;

    laptop.cairn(&rig, &["send"]).await.ok().said("as s@4");
    laptop.cairn(&rig, &["send"]).await.ok().said("already has all of your edits");
    assert_eq!(
        rig.shell("s", "grep '[a-z]' a; cat c; ls").await,
        "dirty\nsecond\nagent\nmine\nc\na\nc\nlater\nnew\nrenamed"
    );
    // The first leaves out `later`, which the checkout still ignores.
    laptop.cairn(&rig, &["apply"]).await.ok().said("left out what git ignores here: later");
    laptop.cairn(&rig, &["apply", "--all"]).await.ok();
    assert_eq!(laptop.sh(TREE).await, rig.exec("s", TREE).await.trim());

    // Going back in the session takes nothing from the checkout, least of all what it had sent.
    let before = laptop.sh(TREE).await;
    rig.cli_ok(&["rewind", "s@1"]).await;
    rig.shell("s", "touch again").await;
    laptop.cairn(&rig, &["apply"]).await.ok().said("to 1 file: again");
    assert_eq!(laptop.sh(&format!("rm again; {TREE}")).await, before);
    rig.finish().await;
}

#[tokio::test]
async fn a_conflict_is_left_as_git_leaves_one_and_loses_nothing() {
    let (laptop, _server, rig) = connected(Setup::default(), "seq 3 | tee a b >c; echo out >.gitignore").await;
    laptop.start(&rig, "s", "sed -i s/2/agent/ a; rm b; echo fine >>c; echo agent >both; echo file >build").await;
    laptop.sh("sed -i s/2/mine/ a b; echo mine >both; mkdir -p build/out; echo precious >build/out/x").await;
    let before = laptop.sh(TREE).await;
    laptop.cairn(&rig, &["apply"]).await.failed("file_error").said("build/out/x is in the way");
    assert_eq!(laptop.sh(&format!("rm -r build; {TREE}")).await, before);

    laptop.cairn(&rig, &["apply"]).await.failed("merge_conflict").said("conflicts in a, b, both");
    assert_eq!(laptop.sh("git status --short").await, "UU a\nUD b\nAA both\n M c\n?? build");
    assert_eq!(laptop.sh("cat a").await, "1\n<<<<<<< cairn/yours\nmine\n=======\nagent\n>>>>>>> cairn/session\n3");
    laptop.cairn(&rig, &["send"]).await.failed("merge_conflict").said("still has conflicts");

    laptop.sh("git checkout -q --ours a b both; git add a b both; sed -i s/1/yours/ c").await;
    rig.shell("s", "sed -i s/1/theirs/ c").await;
    laptop.cairn(&rig, &["send"]).await.failed("merge_conflict").said("with conflicts there in c");
    assert_has(&rig.shell("s", "cat a c").await, "1\nmine\n3\n<<<<<<< cairn/session\ntheirs\n=======\nyours\n");
    laptop.cairn(&rig, &["apply"]).await.failed("merge_conflict").said("the session still has conflicts in c");
    laptop.cairn(&rig, &["publish"]).await.failed("publish_failed").said("c still has a conflict");

    rig.shell("s", r"echo resolved >c; printf '\0theirs' >image").await;
    laptop.sh(r"printf '\0yours' >image").await;
    laptop.cairn(&rig, &["send"]).await.failed("merge_conflict").said("keeps its own image");
    laptop.sh("rm image; echo '<<<<<<< cairn/yours' >>a").await;
    laptop.cairn(&rig, &["send"]).await.failed("merge_conflict").said("the checkout still has conflicts in a");
    rig.finish().await;
}

#[tokio::test]
async fn a_send_whose_reply_was_lost_is_repeated_and_causes_no_conflict_later() {
    let (laptop, rig) = (Laptop::with("echo start >a").await, Rig::start().await);
    laptop.start(&rig, "s", "touch b").await;
    let send_twice = async |line: &str| {
        laptop.sh(&format!("echo {line} >a; cp .git/cairn.json ../before")).await;
        laptop.cairn(&rig, &["send"]).await.ok().said("sent 1 file");
        // This leaves the checkout as it is when the reply never comes.
        laptop.sh("mv ../before .git/cairn.json").await;
        laptop.cairn(&rig, &["send"]).await.ok().said("already has all of your edits");
    };
    send_twice("first").await;
    send_twice("second").await;
    assert_eq!(rig.shell("s", "cat a; echo agent >a").await, "second");
    laptop.cairn(&rig, &["apply"]).await.ok();
    assert_eq!(laptop.sh("cat a; ls").await, "agent\na\nb");
    rig.finish().await;
}

#[tokio::test]
async fn line_ends_follow_the_checkout() {
    let (laptop, _server, rig) = connected(Setup::default(), r"seq 9 >lf; seq 9 | sed 's/$/\r/' >crlf").await;
    laptop.sh(r"git config core.autocrlf true; rm lf; git checkout -q lf; sed -i s/1/mine/ lf crlf").await;
    laptop.start(&rig, "here", "git status --short; sed -i s/5/here/ lf crlf").await.printed(" M crlf\n M lf");
    rig.shell("cloned", "sed -i s/9/cloned/ lf crlf").await;
    for session in ["cloned", "here"] {
        laptop.cairn(&rig, &["apply", session]).await.ok();
    }
    let expected = "mine\r\n2\r\n3\r\n4\r\nhere\r\n6\r\n7\r\n8\r\ncloned\r\n";
    assert_eq!(["lf", "crlf"].map(|name| fs::read_to_string(laptop.folder.join(name)).unwrap()), [expected; 2]);
    laptop.cairn(&rig, &["send", "here"]).await.ok();
    assert_eq!(
        [rig.read("here", "lf").await.unwrap(), rig.read("here", "crlf").await.unwrap()],
        [expected.as_bytes(); 2]
    );
    rig.finish().await;
}

#[tokio::test]
async fn a_branch_gets_the_work_and_the_files_stay() {
    let (laptop, rig) = (Laptop::with("echo 1 >a").await, Rig::start().await);
    laptop.sh("echo dirty >>a").await;
    laptop.start(&rig, "s", "echo agent >>a").await;
    laptop.cairn(&rig, &["apply", "--branch", "trunk"]).await.failed("git_failed").said("name a new one");
    laptop.cairn(&rig, &["apply", "--branch", "a..b"]).await.exited(2);
    laptop.cairn(&rig, &["apply", "--branch", "work"]).await.ok();
    rig.shell("s", "touch more").await;
    laptop.cairn(&rig, &["apply", "--branch", "work"]).await.ok();
    let subjects = "Add the work of s@2\nAdd the work of s@1\nAdd what was uncommitted when s began\nFirst";
    assert_eq!(laptop.sh("git log --format=%s work").await, subjects);
    assert_eq!(laptop.sh("git show work:a; git status --short; cat a").await, "1\ndirty\nagent\n M a\n1\ndirty");

    laptop.sh("git branch -f work $(git commit-tree -p work -m Mine work^{tree})").await;
    laptop.cairn(&rig, &["apply", "--branch", "work"]).await.failed("git_failed");

    // On that branch, what it has already is not merged a second time.
    laptop.sh("git stash -q; git switch -q work").await;
    rig.shell("s", "sed -i s/agent/again/ a; echo filled >more").await;
    laptop.cairn(&rig, &["apply"]).await.ok().said("to 2 files");
    assert_eq!(laptop.sh("cat a more").await, "1\ndirty\nagain\nfilled");
    rig.finish().await;
}

#[tokio::test]
async fn edits_that_the_agent_threw_away_can_be_had_back() {
    let (laptop, rig) = (Laptop::with("seq 3 | tee a b >c").await, Rig::start().await);
    laptop.sh("echo mine | tee -a a c >notes").await;
    laptop.start(&rig, "s", "git stash -qu; echo agent | tee -a b >>c").await.said("pushes too: a, c, notes");
    let warned = laptop.cairn(&rig, &["apply"]).await.ok().said("undone your own edits to a, notes;").stderr;
    let restore = warned.split('`').nth(1).unwrap().replace("PATH", "a notes");
    assert_eq!(laptop.sh(&format!("{restore}; tail -qn 1 a notes b")).await, "mine\nmine\nagent");
    rig.finish().await;
}

#[tokio::test]
async fn only_the_users_own_edits_are_sent_and_only_from_the_right_place() {
    let mut laptop = Laptop::with("mkdir build; seq 3 | tee a hidden >build/script").await;
    let rig = Setup::default().every_agent("exclude = ['/build']").start().await;
    laptop.sh("git switch -qc topic; git update-index --skip-worktree hidden; git config core.fileMode false").await;
    laptop.start(&rig, "s", "echo agent | tee -a hidden >tool; chmod +x tool").await.said("excludes: build");
    laptop.cairn(&rig, &["apply"]).await.ok();
    laptop.sh("echo mine | tee -a a >>build/script; git add -A; git commit -qm Both").await;
    laptop.cairn(&rig, &["send"]).await.ok().said("sent 1 file as s@2: a").said("excludes: build/script");
    assert_eq!(rig.shell("s", "test -x tool && tail -n 1 hidden").await, "agent");

    laptop.sh("git switch -q trunk").await;
    laptop.cairn(&rig, &["send"]).await.failed("git_failed").said("switch to topic");
    laptop.cairn(&rig, &["send", "--force"]).await.ok().said("a, tool");

    laptop.sh("git init -q ../other").await;
    laptop.cd("other");
    rig.shell("s", "touch new").await;
    laptop.cairn(&rig, &["apply", "s"]).await.failed("git_failed").said("another project");
    assert_eq!(laptop.sh("ls").await, "");
    laptop.cairn(&rig, &["apply", "s", "--force"]).await.failed("merge_conflict");
    assert_eq!(laptop.sh("ls").await, "hidden\nnew");
    rig.finish().await;
}
