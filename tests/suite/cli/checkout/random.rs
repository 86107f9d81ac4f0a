//! Random repositories, edited on both sides, against what git itself makes of the same edits.
//!
//! Two plain copies of the checkout, `agent` and `user`, take the edits too. They commit after each round, and merge
//! each other where Cairn applies or sends.

use cairn_tests::rig::setting;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const PATHS: [&str; 13] =
    ["a", "b c", "-d", "e.bat", "dir/f", "dir/é", "dir/sub/g", "dir/sub", "h", "h/i", "build/out", "j.log", "keep.log"];
const RULES: &str = r"printf 'build/\n*.log\n!keep.log\n' >.gitignore; echo '*.bat eol=crlf' >.gitattributes";

/// A script of edits. One that makes no sense where it runs does nothing.
fn edits(random: &mut StdRng, count: usize) -> String {
    let edit = |_| {
        let [path, other] = [(); 2].map(|()| format!("'./{}'", PATHS.choose(random).unwrap()));
        let (number, line) = (random.random::<u32>(), random.random_range(1..=40));
        let (is_file, make_room) =
            (format!("[ -f {path} -a ! -L {path} ]"), format!("mkdir -p \"$(dirname {path})\" && rm -rf {path}"));
        match random.random_range(0..14) {
            0..=4 => format!("{is_file} && sed -i '{line}s/[0-9]/edit{number}-/' {path}"),
            5..=7 => format!("[ ! -e {path} ] && {make_room} && seq {number} {} >{path}", u64::from(number) + 40),
            8 => format!("rm -rf {path}"),
            9 => format!("[ -f {other} -a ! -e {path} ] && {make_room} && mv {other} {path}"),
            10 => format!("{is_file} && chmod +x {path}"),
            11 => format!("{make_room} && ln -s /nowhere/{number} {path}"),
            12 => format!("{make_room} && printf '\\0{number}' >{path}"),
            _ => "git add -A && git commit -qm Midway".to_owned(),
        }
    };
    let script: String = (0..count).map(edit).map(|edit| format!("{{ {edit}; }} >/dev/null 2>&1 || true\n")).collect();
    // As an editor would save it, so that every copy has the same bytes whether git has checked it out or not.
    script + r"if [ -f e.bat -a ! -L e.bat ]; then sed -i 's/\r*$/\r/' e.bat; fi"
}

/// The paths with conflicts, without the name of the side that git adds to a file which it has moved aside.
fn conflicts(listed: impl Iterator<Item = String>) -> std::collections::BTreeSet<String> {
    listed.map(|path| path.split('~').next().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn changes_apply_send_and_publish_agree_with_git() {
    let (mut laptop, server, rig) = connected(Setup::default(), "").await;
    let (first, mut clean_merges) = (setting("CAIRN_TEST_SEED", 1), 0);
    for seed in first..first + setting("CAIRN_TEST_REPOSITORIES", 6) {
        eprintln!("seed {seed}");
        let (random, session) = (&mut StdRng::seed_from_u64(seed), format!("s{seed}"));
        laptop.cd("");
        let make = format!(
            "rm -rf work; cp -a app work; cd work; {RULES}\n{}\ngit add -A; git commit -q --allow-empty -m Second",
            edits(random, 40)
        );
        let copy = "cd ..; rm -rf start agent user; cp -a work start; git -C start add -A; git -C start commit -q --allow-empty -m Start";
        let copy = format!("{copy}; cp -a start user; git -C start clean -qfdx; cp -a start agent");
        laptop.sh(&format!("{make}\n{}\n{copy}", edits(random, 4))).await;
        laptop.cd("work");
        laptop.start(&rig, &session, "true").await;

        for (command, ours, theirs) in
            [("apply", "user", "agent"), ("send", "agent", "user"), ("apply", "user", "agent")]
        {
            let (agents, users) = (edits(random, 5), edits(random, 3));
            let in_copy = |copy, edits| {
                format!("cd ~/{copy}\n{edits}\ngit add -A 2>/dev/null; git commit -q --allow-empty -m {copy}")
            };
            rig.shell(&session, &agents).await;
            laptop.sh(&format!("{users}\n{}\n{}", in_copy("agent", &agents), in_copy("user", &users))).await;
            let agent_files = async || laptop.sh("git -C ../agent ls-tree -r HEAD").await;
            let patched_files = async || {
                fs::write(laptop.home.path().join("patch"), rig.cli(&["changes", &session]).await.stdout).unwrap();
                laptop.sh("cd ../start; git read-tree HEAD; git apply --cached --allow-empty ../patch 2>/dev/null; git ls-tree -r $(git write-tree)").await
            };
            assert_eq!(patched_files().await, agent_files().await, "changes, after {agents}");
            if command == "send" || seed % 2 == 0 {
                laptop.cairn(&rig, &["publish"]).await.ok();
                assert_eq!(server.git(APP, &["ls-tree", "-r", &format!("cairn/{session}")]).await, agent_files().await);
            }

            let merge = format!(
                "cd ../{ours}; git fetch -q ../{theirs}; git -c merge.directoryRenames=false merge -q --no-edit FETCH_HEAD >/dev/null || true
                git -c core.quotePath=false diff --name-only --diff-filter=U"
            );
            let expected = conflicts(laptop.sh(&merge).await.lines().map(str::to_owned));
            let done = laptop.cairn(&rig, &[command, "--json"]).await.exited((!expected.is_empty()).into()).json();
            assert_eq!(
                conflicts(done["conflicts"].as_array().unwrap().iter().map(|path| path.as_str().unwrap().to_owned())),
                expected
            );
            if !expected.is_empty() {
                break;
            }
            let merged = if command == "send" {
                patched_files().await
            } else {
                laptop.sh(&format!("git ls-tree -r $( {TREE} )")).await
            };
            assert_eq!(
                merged,
                laptop.sh(&format!("git -C ../{ours} ls-tree -r HEAD")).await,
                "{command}, after {agents}\nand {users}"
            );
            clean_merges += 1;
        }
        rig.stop(&session).await;
    }
    assert!(clean_merges >= 3, "too few merges had no conflict");
    rig.finish().await;
}
