//! Protects the supervisor from the agent's processes, which share its uid.

use std::io;
use std::mem::offset_of;

use libc::{seccomp_data, sock_filter};
use rustix::process::DumpableBehavior;

use super::seccomp::{self, load, skip_if_equal, verdict};

/// `prlimit64` under each calling convention that a process can use, as (audit architecture, number).
#[cfg(target_arch = "x86_64")]
const PRLIMIT: &[(u32, u32)] = &[(0xc000_003e, 302), (0xc000_003e, 0x4000_0000 | 302), (0x4000_0003, 340)];
#[cfg(target_arch = "aarch64")]
const PRLIMIT: &[(u32, u32)] = &[(0xc000_00b7, 261), (0x4000_0028, 369)];

const LAST_SIGNAL: libc::c_int = 64;

/// Makes the supervisor untraceable, has it ignore signals if it is PID 1, and installs a seccomp filter. Call it
/// before any thread is started, because only later threads and children inherit the filter.
pub fn harden() -> io::Result<()> {
    // Nobody can trace an undumpable process, or read its memory, environment or descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // The kernel protects PID 1 from SIGKILL and SIGSTOP, but other signals can still kill it. A burst of SIGSEGV and
    // SIGBUS overflows the stack of Rust's own handlers, and any other signal is fatal if it arrives while signals are
    // blocked for spawning a child. So ignore them all.
    if rustix::process::getpid().is_init() {
        set_all_signals(libc::SIG_IGN);
    }
    seccomp::install(PRLIMIT.iter().flat_map(refuse_limiting_others), 0).map(drop)
}

/// Restores the default signal handling. Each child calls this, because ignored signals stay ignored across `exec`.
pub(super) fn restore_signals() {
    set_all_signals(libc::SIG_DFL);
}

/// Sets the disposition of every signal except SIGCHLD, which the reaper needs. The kernel refuses the change for
/// SIGKILL and SIGSTOP.
#[allow(unsafe_code, reason = "the C library's own call refuses two of the signals")]
fn set_all_signals(disposition: libc::sighandler_t) {
    // The kernel's `sigaction`: the handler, then flags, a restorer and a mask of 8 bytes.
    let action = [disposition, 0, 0, 0];
    for signal in (1..=LAST_SIGNAL).filter(|signal| *signal != libc::SIGCHLD) {
        // SAFETY: the kernel only reads `action`, which is as long as it expects and names no function.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, action.as_ptr(), std::ptr::null::<u8>(), 8_usize) };
    }
}

const REFUSE: sock_filter = verdict(libc::SECCOMP_RET_ERRNO | libc::EPERM.unsigned_abs());

/// Seccomp instructions that refuse a `prlimit64` call which sets limits for any pid but 0, meaning the caller.
/// Otherwise the agent could cripple the supervisor with `prlimit --pid 1 --nofile=0`. For any other call, they jump to
/// the instruction that follows this block.
fn refuse_limiting_others(&(architecture, number): &(u32, u32)) -> [sock_filter; 11] {
    let (pid, new_limit) = (offset_of!(seccomp_data, args), offset_of!(seccomp_data, args) + 16);
    [
        load(offset_of!(seccomp_data, arch)),
        skip_if_equal(architecture, 0, 9),
        load(offset_of!(seccomp_data, nr)),
        skip_if_equal(number, 0, 7),
        load(pid),
        skip_if_equal(0, 5, 0),
        load(new_limit),
        skip_if_equal(0, 0, 2),
        load(new_limit + 4),
        skip_if_equal(0, 1, 0),
        REFUSE,
    ]
}
