//! Measures the sandbox's memory and disk space. Running out of either is the real cause of many failures, and the
//! harness's own error rarely says so.

use std::fs;

use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};

use crate::layout;

/// With less than this free, a file system counts as full.
const MIN_FREE_BYTES: u64 = 64 * KIB as u64;

/// Each writable folder, with the name of the agent's setting for its size.
const WRITABLE_FOLDERS: [(&str, &str); 4] = [
    (layout::WORKSPACE, "workspace_size"),
    (layout::HOME, "home_size"),
    (layout::STATE, "state_size"),
    (layout::TMP, "tmp_size"),
];

/// The count of out-of-memory kills when a turn began, to tell later whether the turn caused any.
#[derive(Clone, Copy)]
pub struct Baseline {
    oom_kills: u64,
}

impl Baseline {
    pub fn take() -> Self {
        Self { oom_kills: oom_kills() }
    }

    /// If the turn ran out of memory or a file system is full, reports that as the cause of `failure`.
    pub fn explain(self, failure: Failure) -> Failure {
        if oom_kills() > self.oom_kills {
            return Reason::OutOfMemory.because(format!(
                "the sandbox ran out of memory, and its files count as memory unless storage = \"disk\"; \
                 raise the agent's memory. The resulting error was: {}",
                failure.message
            ));
        }
        match disk_full_warnings().first() {
            Some(full) if failure.reason != Reason::WorkspaceFull => {
                Reason::WorkspaceFull.because(format!("{full}. The resulting error was: {}", failure.message))
            }
            _ => failure,
        }
    }
}

/// A warning for each writable folder that is full.
pub fn disk_full_warnings() -> Vec<String> {
    let full = WRITABLE_FOLDERS.into_iter().filter(|(path, _)| is_full(path));
    full.map(|(path, setting)| format!("{path} is full; raise the agent's {setting}, or keep less there")).collect()
}

/// Fails if the transcripts' file system is full. A harness that cannot write its transcript carries on silently, so
/// such a turn must not be committed.
pub fn require_room_for_transcripts() -> Result<(), Failure> {
    if is_full(layout::STATE) {
        let message = "is full, so the transcript may be incomplete; raise the agent's state_size";
        return Err(Reason::WorkspaceFull.because(format!("{} {message}", layout::STATE)));
    }
    Ok(())
}

fn is_full(path: &str) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|space| {
        let lacks_bytes = space.f_blocks > 0 && space.f_bavail.saturating_mul(space.f_frsize) < MIN_FREE_BYTES;
        lacks_bytes || (space.f_files > 0 && space.f_favail == 0)
    })
}

/// The memory that the sandbox uses, including tmpfs but not the page cache that the kernel can reclaim. It is 0 if
/// there is no cgroup to read.
pub fn memory_bytes() -> u64 {
    let measure = |usage: &str, stat: &str| {
        let (usage, stat) = (cgroup_file(usage)?.trim().parse::<u64>().ok()?, cgroup_file(stat)?);
        Some(usage.saturating_sub(counter(&stat, "active_file")? + counter(&stat, "inactive_file")?))
    };
    let version_1 = || measure("memory/memory.usage_in_bytes", "memory/memory.stat");
    measure("memory.current", "memory.stat").or_else(version_1).unwrap_or(0)
}

fn oom_kills() -> u64 {
    let counters = cgroup_file("memory.events").or_else(|| cgroup_file("memory/memory.oom_control"));
    counters.and_then(|counters| counter(&counters, "oom_kill")).unwrap_or(0)
}

fn cgroup_file(name: &str) -> Option<String> {
    fs::read_to_string(format!("/sys/fs/cgroup/{name}")).ok()
}

fn counter(counters: &str, name: &str) -> Option<u64> {
    counters.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
