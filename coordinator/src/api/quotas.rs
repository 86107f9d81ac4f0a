//! How much of a replica's resources clients may use at once. docs/limits.md lists the figures.

use std::sync::Arc;

use cairn_shared::limits::MIB;

use crate::config::Limits;
use crate::support::quota::Quota;

/// Each caller may use half of each quota. A caller is an owner or, for `token_lookups`, an IP address.
pub struct Quotas {
    pub token_lookups: Arc<Quota>,
    pub calls: Arc<Quota>,
    pub request_bytes: Arc<Quota>,
    pub unread_bytes: Arc<Quota>,
    pub downloads: Arc<Quota>,
    /// Imports that are being unpacked.
    pub imports: Arc<Quota>,
    /// Imports that are being unpacked, or that have sent data and are waiting for a slot in `imports`.
    pub open_imports: Arc<Quota>,
    pub visits: Arc<Quota>,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self {
            token_lookups: Quota::new("calls that wait to be authenticated", limits.calls),
            calls: Quota::new("calls (see limits.calls)", limits.calls),
            request_bytes: Quota::new("bytes of requests", 512 * MIB),
            unread_bytes: Quota::new("bytes of unread replies", 768 * MIB),
            downloads: Quota::new("downloads", 128),
            imports: Quota::new("imports", 16),
            open_imports: Quota::new("running or waiting imports", 128),
            visits: Quota::new("visits (see limits.visits)", limits.visits),
        }
    }
}
