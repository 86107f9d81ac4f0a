//! What reloading its configuration did to one replica.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reload {
    /// Its host, and the address that it listens on.
    pub replica: String,
    /// Keys and tables, such as `agents.app`.
    pub changed: Vec<String>,
    pub needs_restart: Vec<String>,
    /// The reason and the message, if nothing was changed.
    pub error: Option<(String, String)>,
}
