//! The steps that turns and visits share: getting files into a sandbox and out of it, and carrying its connections.

mod capture;
mod error;
mod provision;
mod restore;
mod settings;
mod tunnel;

use std::time::Duration;

pub use capture::{Capture, Captured, Transcript};
pub use error::TurnError;
pub use provision::Provision;
pub use restore::Restoring;
pub use settings::{require_settings, settings, setup_secrets, turn_settings};
pub use tunnel::{TunnelGuard, Tunnels};

/// The least time between two reads from a supervisor that returned nothing. A working supervisor holds such a read
/// open for seconds, so this only slows a faulty or hostile one that would make the coordinator spin.
pub const EMPTY_READ_INTERVAL: Duration = Duration::from_millis(100);
