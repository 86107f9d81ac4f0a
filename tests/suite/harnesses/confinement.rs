//! The supervisor shares the agent's uid, and is still out of its reach.

use cairn_tests::rig::{Rig, Setup};

/// Prints whatever it manages.
const ATTEMPTS: &str = r#"
import ctypes, os, resource, signal, socket, subprocess

def attempt(name, action):
    try:
        action()
        print("could", name)
    except PermissionError:
        pass

def trace():
    PTRACE_SEIZE = 0x4206
    if ctypes.CDLL(None, use_errno=True).ptrace(PTRACE_SEIZE, 1, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "ptrace")

threads = [int(thread) for thread in os.listdir("/proc/1/task")]
for name in "environ", "mem", "maps", "fd/0":
    attempt(f"read {name}", lambda: open(f"/proc/1/{name}", "rb").read(1))
attempt("raise its OOM score", lambda: open("/proc/1/oom_score_adj", "w"))
attempt("trace it", trace)
for thread in threads:
    attempt("limit it", lambda: resource.prlimit(thread, resource.RLIMIT_NOFILE, (0, 0)))
relays = subprocess.check_output(["pgrep", "-u", "1001"]).split()
attempt("kill the relay", lambda: os.kill(int(relays[0]), signal.SIGKILL))

caller = socket.socket(socket.AF_UNIX)
caller.connect("\0cairn-supervisor")
if caller.recv(1) or subprocess.run(["cairn-supervisor", "relay"], input=b"T", capture_output=True).stdout:
    print("could call it")

for number in 50 * list(range(1, signal.NSIG)):
    for thread in threads:
        os.kill(thread, number)
print("tried everything")
"#;

#[tokio::test]
async fn the_agent_cannot_call_read_trace_limit_or_kill_the_supervisor() {
    let mut rig = Rig::start().await;
    rig.shell("s", "true").await;
    // The first pipe is the supervisor's own streams. Later ones have a relay.
    rig.restart().await;
    assert_eq!(rig.shell("s", &format!("python3 - <<'END'{ATTEMPTS}END")).await, "tried everything");

    // The supervisor blocks its signals for a moment whenever it starts a script.
    rig.shell("s", "while :; do kill -TERM 1; done & echo $! > /tmp/pest").await;
    for _ in 0..5 {
        rig.shell("s", "true").await;
    }
    assert_eq!(rig.shell("s", "kill $(< /tmp/pest); grep SigIgn /proc/self/status").await, "SigIgn:\t0000000000000000");

    let own = "ulimit -n 100; ulimit -n; cat /proc/self/oom_score_adj; tr '\\0' ' ' < /proc/1/cmdline";
    let next = rig.turn("shell", "s", own).await.completed().run;
    assert_eq!((&*next.answer, next.generation), ("100\n1000\n/usr/local/bin/cairn-supervisor attached ", 1));
    rig.finish().await;
}

#[tokio::test]
async fn orphans_are_reaped_and_a_full_process_table_spoils_no_turn() {
    let rig = Setup::default().every_agent("processes = 48").start().await;
    let orphans = "for _ in {1..100}; do (true &); done; while pgrep -r Z; do :; done >/dev/null; echo reaped";
    assert_eq!(rig.shell("s", orphans).await, "reaped");

    let fill = "import os, time\ntry:\n  for _ in range(100):\n    if not os.fork(): time.sleep(600); os._exit(0)\n\
                except BlockingIOError:\n  open('full', 'w')";
    let turn = rig.turn("shell", "t", &format!("exec python3 -c \"{fill}\"")).await.completed();
    assert!(turn.run.left_processes.len() > 20);
    rig.stop("t").await;
    assert_eq!(rig.shell("t", "ls").await, "full");
    rig.finish().await;
}
