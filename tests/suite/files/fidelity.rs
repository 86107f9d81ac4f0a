//! Files come back from a move exactly as they were.

use cairn_tests::rig::{Rig, Setup};

use super::{MENAGERIE, last_capture, rig_that_logs_captures};

/// Prints all that a checkpoint keeps. `find` walks by descriptor, so no path is too long for it.
const DESCRIBE: &str = r#"
    find /workspace ~ ! -type s ! -type d -printf '%p %y %m %n %s %T@ %l\n' -o -type d -printf '%p %m %T@\n' | sort | cat -v | cut -c1-400
    find /workspace ~ -type f -size -10M ! -path '*/deep/*' -print0 | sort -z | xargs -0 cat | sha256sum
"#;

const MMAP: &str = r#"
import ctypes, os, signal, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
descriptor = os.open(sys.argv[1], os.O_RDWR)
byte = ctypes.c_ubyte.from_address(libc.mmap(None, 1, 3, 1, descriptor, 0))
os.close(descriptor)
byte.value += 1
while len(sys.argv) > 2:
    open("/tmp/written", "w").close()
    open("/tmp/again").read()
    byte.value += 1
"#;

async fn each_storage(test: impl AsyncFn(&Rig)) {
    for storage in ["tmpfs", "disk"] {
        let rig = Setup::default()
            .every_agent(&format!("storage = '{storage}'\nexclude = ['*.log', '/cache', '~/.npm']"))
            .start()
            .await;
        test(&rig).await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn every_kind_of_file_survives_a_move() {
    each_storage(async |rig| {
        odd_files_and_builds(rig).await;
        writes_through_mmap(rig).await;
    })
    .await;
}

async fn odd_files_and_builds(rig: &Rig) {
    let build = r#"
        python3 -m venv --without-pip venv && echo 'print("from the venv")' > "$(echo venv/lib/*/site-packages)/mine.py"
        printf 'out: src/main.c\n\tcp src/main.c out\n' > Makefile && make -s
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("src/socket")'
        python3 -c 'import os
for _ in range(300): os.mkdir("deep"); os.chdir("deep"); os.mkdir("d" * 40); os.chdir("d" * 40)
open("bottom", "w").write("at the bottom")'
        truncate -s 100G vast && echo end >> vast
        echo '[user]' > ~/.gitconfig
    "#;
    let first = rig.turn("shell", "s", &format!("set -e\n{MENAGERIE}{build}")).await.completed();
    assert_eq!(first.run.skipped_paths, [b"src/socket"]);
    let before = rig.shell("s", &format!("({DESCRIBE}) | tee /tmp/all | sha256sum; grep -c . /tmp/all")).await;
    rig.remove_containers().await;
    assert_eq!(rig.shell("s", &format!("({DESCRIBE}) | tee /tmp/all | sha256sum; grep -c . /tmp/all")).await, before);
    assert!(before.lines().last().unwrap().parse::<u32>().unwrap() > 640, "{before}");

    let checks = r#"
        venv/bin/python -B -c 'import mine'
        make
        [ hard -ef src/main.c ] && [ ! -e src/socket ] && echo linked
        [ $(du -k vast | cut -f1) -lt 100 ] && tail -c 4 vast
        find deep -name bottom -execdir cat {} +
    "#;
    assert_eq!(rig.shell("s", checks).await, "from the venv\nmake: 'out' is up to date.\nlinked\nend\nat the bottom");

    let hide = r#"
        mkdir -p vault/inner cache src/cache ~/.cache ~/.npm && echo secret > vault/inner/key && ln vault/inner/key key
        touch build.log cache/a src/cache/kept ~/.cache/a ~/.npm/a /tmp/a
        chmod 000 key vault/inner vault
    "#;
    rig.shell("s", hide).await;
    let modes = "stat -c %a key vault";
    let present = "ls -d build.log cache src/cache/kept ~/.cache/a ~/.npm /tmp/a 2>/dev/null | xargs";
    let warm = rig.turn("shell", "s", &format!("{modes}; {present}")).await.completed();
    assert_eq!(warm.text(), "0\n0\n/home/agent/.cache/a /home/agent/.npm /tmp/a build.log cache src/cache/kept\n");
    rig.remove_containers().await;
    let opened = "chmod 700 vault; stat -c %a vault/inner; chmod 700 vault/inner key; cat vault/inner/key";
    assert_eq!(rig.shell("s", &format!("{modes}; {present}; {opened}")).await, "0\n0\nsrc/cache/kept\n0\nsecret");
}

async fn writes_through_mmap(rig: &Rig) {
    let first = format!("cat > poke.py <<'END'{MMAP}END\nprintf a | tee closed > kept; mkfifo /tmp/again /tmp/written");
    let generation = rig.turn("shell", "m", &first).await.completed().run.generation;
    rig.shell("m", "python3 poke.py closed; python3 poke.py kept forever >/dev/null 2>&1 & cat /tmp/written").await;
    assert_eq!([rig.read("m", "closed").await.unwrap(), rig.read("m", "kept").await.unwrap()], [b"b", b"b"]);
    // This write opens nothing, closes nothing and moves no time.
    let third = rig.turn("shell", "m", ": > /tmp/again; cat /tmp/written").await.completed();
    assert_eq!(third.run.generation, generation);
    rig.remove_containers().await;
    assert_eq!(rig.shell("m", "cat closed kept").await, "bc");
}

#[tokio::test]
async fn among_50_000_files_a_turn_costs_about_its_edit() {
    let rig = rig_that_logs_captures().await;
    let plant = r#"python3 -c 'import os
for folder in range(500):
    os.mkdir(str(folder))
    for file in range(100): open(f"{folder}/{file}", "w").write(f"file {file} in {folder}\n")'"#;
    assert_eq!(rig.turn("shell", "s", plant).await.completed().checkpoint().changed_files, 50_000);
    for edit in 1..=5 {
        if edit == 4 {
            rig.remove_containers().await;
        }
        let turn = rig.turn("shell", "s", &format!("sed -i 's/file/edit/' {edit}0/7")).await.completed();
        let (checkpoint, capture) = (turn.checkpoint(), last_capture(&rig));
        assert!(checkpoint.changed_files == 1 && checkpoint.stored_bytes < 32 << 10, "{checkpoint:?}");
        assert!(capture.read_bytes < 4096 && (!capture.scanned || edit == 4), "{capture:?}");
        assert_eq!(rig.read("s", format!("{edit}0/7")).await.unwrap(), format!("edit 7 in {edit}0\n").as_bytes());
    }
    rig.finish().await;
}

#[tokio::test]
async fn writes_that_leave_no_event_under_their_name_are_captured() {
    let rig = cairn_tests::rig::Rig::start().await;
    let keep_open = "echo old > file; ln file alias; sleep 600 < alias > /dev/null 2>&1 & echo $! > /tmp/pid; \
                     until [ -e /proc/$!/fd/0 ] && readlink /proc/$!/fd/0 | grep -q alias; do :; done; rm alias";
    for script in [keep_open, "true", "echo new > /proc/$(cat /tmp/pid)/fd/0"] {
        rig.shell("removed", script).await;
    }
    assert_eq!(rig.read("removed", "file").await.unwrap(), b"new\n");

    // `close_range` with `CLOSE_RANGE_UNSHARE` gives a thread descriptors that the rest of its process does not show.
    let in_a_thread = r#"echo old > other; ln other alias; mkfifo /tmp/go /tmp/done; python3 -c 'import ctypes, os, threading
def write():
    assert ctypes.CDLL(None).syscall(436, 999, 999, 2) == 0
    descriptor = os.open("alias", os.O_WRONLY); os.remove("alias")
    open("/tmp/done", "w").close(); open("/tmp/go").read()
    os.write(descriptor, b"new")
    open("/tmp/done", "w").close(); open("/tmp/go").read()
threading.Thread(target=write).start()' > /dev/null 2>&1 & cat /tmp/done"#;
    for script in [in_a_thread, "true", ": > /tmp/go; cat /tmp/done"] {
        rig.shell("removed", script).await;
    }
    assert_eq!(rig.read("removed", "other").await.unwrap(), b"new\n");

    let flood = r#"python3 -c 'import mmap, os
for name in range(101000): os.close(os.open(str(name), os.O_CREAT)); os.remove(str(name))
mapped = mmap.mmap(os.open("file", os.O_RDWR | os.O_NOATIME), 0)
mapped[0:3] = mapped[0:3].upper()'"#;
    for script in ["echo old > file", "true", flood] {
        rig.shell("mapped", script).await;
    }
    assert_eq!(rig.read("mapped", "file").await.unwrap(), b"OLD\n");
    rig.finish().await;
}
