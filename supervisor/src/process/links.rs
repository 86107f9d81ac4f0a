//! Counts the system calls that make hard links.
//!
//! inotify cannot tell a new file from a new name for an old one. If a turn made no hard link, a capture need not search
//! for old files that were written under such a name. So a seccomp filter holds each `link` call until a thread here has
//! counted it, which takes microseconds. A signal that arrives just then can fail the call with `EINTR`.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use libc::{seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};

use super::seccomp::{self, load, skip_if_equal, verdict};

/// `link` and `linkat` under each calling convention that a process can use, as (audit architecture, numbers).
#[cfg(target_arch = "x86_64")]
const LINK_CALLS: &[(u32, &[u32])] = &[
    (0xc000_003e, &[86, 265, IO_URING_SETUP, X32 | 86, X32 | 265, X32 | IO_URING_SETUP]),
    (0x4000_0003, &[9, 303, IO_URING_SETUP]),
];
#[cfg(target_arch = "aarch64")]
const LINK_CALLS: &[(u32, &[u32])] = &[(0xc000_00b7, &[37, IO_URING_SETUP]), (0x4000_0028, &[9, 330, IO_URING_SETUP])];
/// An io_uring can make links without a system call, so counting ends once there is one.
const IO_URING_SETUP: u32 = 425;
/// The bit that marks a call in x86's 32-bit convention for 64-bit processors.
const X32: u32 = 0x4000_0000;
const UNKNOWN: u64 = u64::MAX;

#[derive(Clone)]
pub struct LinkCounter(Arc<AtomicU64>);

impl LinkCounter {
    /// Counts the calls of this thread, and of the threads and processes that it starts later. It fails before Linux
    /// 5.7, and under a runtime that has a seccomp listener of its own.
    pub fn start() -> io::Result<Self> {
        let counter = Self(Arc::default());
        // The thread comes first, since a filter cannot be removed, and without the thread every link would fail.
        let ((hand_over, listener), count) = (mpsc::channel(), counter.0.clone());
        thread::Builder::new().name("links".into()).spawn(move || listener.recv().map(|it| serve(&it, &count)))?;
        hand_over.send(listen()?).map_err(io::Error::other)?;
        Ok(counter)
    }

    /// How many calls there have been. `None` if links can be made that are not counted.
    pub fn count(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|count| *count != UNKNOWN)
    }
}

#[allow(unsafe_code, reason = "the kernel returns the listener as a number")]
fn listen() -> io::Result<OwnedFd> {
    let rules =
        LINK_CALLS.iter().flat_map(|&(architecture, numbers)| numbers.iter().map(move |it| (architecture, *it)));
    // The second flag has no effect here. Kernels that are too old to let a held call go on refuse it.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    let listener = seccomp::install(rules.flat_map(hold), flags)?.try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel has just opened this descriptor, and nothing else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(listener) })
}

fn hold((architecture, number): (u32, u32)) -> [sock_filter; 5] {
    [
        load(offset_of!(seccomp_data, arch)),
        skip_if_equal(architecture, 0, 3),
        load(offset_of!(seccomp_data, nr)),
        skip_if_equal(number, 0, 1),
        verdict(libc::SECCOMP_RET_USER_NOTIF),
    ]
}

/// Counts each call before it lets it go on. It returns only if the listener breaks.
#[allow(unsafe_code, reason = "rustix has no calls for a seccomp listener")]
fn serve(listener: &OwnedFd, count: &AtomicU64) {
    loop {
        let data = seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: `call` is the zeroed structure that this request fills.
        if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } < 0 {
            match io::Error::last_os_error().raw_os_error() {
                // The caller was interrupted or killed first.
                Some(libc::ENOENT | libc::EINTR) => continue,
                _ => return count.store(UNKNOWN, SeqCst),
            }
        }
        let is_ring = call.data.nr.cast_unsigned() & !X32 == IO_URING_SETUP;
        count.store(if is_ring { UNKNOWN } else { count.load(SeqCst).saturating_add(1) }, SeqCst);
        #[allow(clippy::cast_possible_truncation, reason = "the flag is 1")]
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut reply = seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // SAFETY: `reply` is the structure that this request reads. It fails only if the caller has stopped waiting.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply) };
    }
}
