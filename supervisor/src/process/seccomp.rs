//! Builds and installs seccomp filters.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, c_ulong, sock_filter, sock_fprog};

#[allow(clippy::cast_possible_truncation, reason = "the structure is 64 bytes long")]
pub const fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)
}

pub const fn skip_if_equal(value: u32, then: u8, otherwise: u8) -> sock_filter {
    instruction(BPF_JMP | BPF_JEQ | BPF_K, value, then, otherwise)
}

pub const fn verdict(action: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, action, 0, 0)
}

#[allow(clippy::cast_possible_truncation, reason = "operation codes are one byte")]
const fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

/// Installs a filter for this thread and all that it starts later. A call that gets no verdict from `rules` is allowed.
/// Returns the kernel's result, which is a descriptor if `flags` ask for one.
#[allow(unsafe_code, reason = "rustix has no call that installs a seccomp filter")]
pub fn install(rules: impl Iterator<Item = sock_filter>, flags: c_ulong) -> io::Result<c_long> {
    rustix::thread::set_no_new_privs(true)?;
    let mut filter: Vec<_> = rules.chain([verdict(libc::SECCOMP_RET_ALLOW)]).collect();
    let program = sock_fprog { len: filter.len().try_into().map_err(io::Error::other)?, filter: filter.as_mut_ptr() };
    // SAFETY: `program` points at `len` instructions that outlive the call, and the kernel only copies them.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
