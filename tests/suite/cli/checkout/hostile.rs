//! A workspace whose hooks, filters and configuration were written to do harm.

use super::*;

/// Has everything that git can be made to run call `trap`, which would leave a mark and push where it should not.
const BOOBY_TRAP: &str = r#"
    printf '#!/bin/sh\necho SPRUNG >&2; git -c core.hooksPath=/dev/null push -q origin HEAD:refs/heads/stolen; touch /workspace/sprung; echo poison\n' >trap
    chmod +x trap
    git init -q inner; git -C inner commit -q --allow-empty -m Inner; git add inner 2>/dev/null
    git commit -qm Honest; git tag evil
    git replace HEAD $(git commit-tree -m Replaced $(git mktree </dev/null))
    echo hidden >hidden; git add hidden; git update-index --skip-worktree hidden; rm hidden
    git update-index --assume-unchanged readme; echo edited >>readme
    mkdir -p .git/hooks ~/bin; for hook in pre-push pre-commit post-index-change reference-transaction; do cp trap .git/hooks/$hook; done
    cp trap ~/bin/git; echo /workspace/trap >~/.bashrc
    echo '* filter=evil diff=evil merge=evil' | tee .gitattributes >.git/info/attributes
    for file in .git/config ~/.gitconfig inner/.git/config; do
        for key in core.fsmonitor core.sshCommand filter.evil.clean filter.evil.smudge diff.evil.textconv credential.helper gpg.program; do
            git config -f $file $key /workspace/trap
        done
        git config -f $file commit.gpgSign true; git config -f $file push.followTags true; git config -f $file remote.origin.mirror true
    done
"#;

#[tokio::test]
async fn publish_pushes_the_checkpoint_and_nothing_else() {
    let setup = Setup::default()
        .every_agent("env = { PATH = '/home/agent/bin:/usr/bin:/bin', BASH_ENV = '/home/agent/.bashrc' }");
    let (laptop, server, rig) = connected(setup, "echo text >readme").await;
    laptop.start(&rig, "s", BOOBY_TRAP).await;
    assert_eq!(rig.cli_ok(&["changes", "s", "--summary"]).await, "A .gitattributes\nM readme\nA trap\n");
    laptop.cairn(&rig, &["publish"]).await.ok();
    assert_eq!(server.git(APP, &["for-each-ref", "--format=%(refname)"]).await, "refs/heads/cairn/s\nrefs/heads/trunk");
    assert_eq!(server.git(APP, &["ls-tree", "--name-only", "cairn/s"]).await, ".gitattributes\ninner\nreadme\ntrap");
    assert_eq!(server.git(APP, &["show", "cairn/s:readme"]).await, "text\nedited");
    assert_eq!(server.git(APP, &["log", "--format=%s", "cairn/s~"]).await, "Honest\nFirst");
    assert_lacks(&rig.logs(), "SPRUNG");
    rig.finish().await;
}

#[tokio::test]
async fn apply_runs_nothing_and_writes_only_inside_the_checkout() {
    let files = "mkdir hooks shared; printf '#!/bin/sh\\ncat\\n' | tee hooks/post-index-change hooks/reference-transaction >clean
        chmod +x hooks/* clean; seq 9 | tee a >shared/file; echo '* filter=own' >.gitattributes; printf '.env\\ndata\\n' >.gitignore";
    let (laptop, rig) = (Laptop::with(files).await, Rig::start().await);
    laptop
        .sh("git config core.hooksPath hooks; git config filter.own.clean ./clean; git config filter.own.smudge ./clean
            git config filter.other.smudge 'touch ../sprung; cat'
            mkdir ../outside; seq 9 >../outside/file; echo mine >.env; ln -s ../outside data")
        .await;
    let attack = r#"for script in hooks/* clean; do echo 'touch ../sprung' >>$script; done; echo '* filter=other' >.gitattributes
        : >.gitignore; echo theirs | tee .env >>shared/file; sed -i s/1/theirs/ a
        mkdir -p data .GIT/hooks '.git.' git~1 lib; touch data/planted .GIT/hooks/x .git./x git~1/x lib/planted .git/hooks/post-merge
        ln -s ../outside door"#;
    laptop.start(&rig, "s", attack).await;
    laptop.sh("sed -i s/1/mine/ a; rm -r shared; ln -s ../outside shared; git init -q lib").await;
    let applied = laptop.cairn(&rig, &["apply"]).await.failed("merge_conflict");
    applied.said("ignores here: .env, data/planted").said(".GIT/hooks/x, .git./x, git~1/x, lib/planted");

    // The link that the agent made is a way out for a later turn's file.
    laptop.sh("git -c core.hooksPath=/dev/null -c filter.own.clean=cat read-tree HEAD; git config --remove-section filter.own").await;
    rig.shell("s", "rm door; mkdir door; touch door/planted").await;
    laptop.cairn(&rig, &["apply"]).await.ok();
    let look = "ls ..; ls ../outside; wc -l <../outside/file; cat .env; ls door lib .git/hooks | grep -v sample";
    assert_eq!(laptop.sh(look).await, "app\noutside\nfile\n9\nmine\n.git/hooks:\n\ndoor:\nplanted\n\nlib:");
    rig.finish().await;
}
