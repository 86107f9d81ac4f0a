//! The limit on open files, which clients' connections share with the sandboxes, the database and the store.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Clients' connections may use one in this many of the process's file descriptors.
const DESCRIPTORS_PER_CONNECTION: u64 = 4;

/// Raises the soft limit to the hard one. Returns how many of the `wanted` connections that leaves room for.
pub fn raise_limit(wanted: usize) -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the limit that is read next is simply lower.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let connections = usize::try_from(descriptors / DESCRIPTORS_PER_CONNECTION).unwrap_or(usize::MAX).min(wanted);
    if connections < wanted {
        tracing::info!(descriptors, connections, "the hard limit on open files allows fewer than limits.connections");
    }
    connections
}
