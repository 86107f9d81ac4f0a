//! Writing an object, and proving that the server holds it.
//!
//! Servers differ. Some check a SHA-256 header and return it, some ignore it, some refuse it, and some return it
//! unchecked. Only the first kind's answer is proof. With all others the object is read back.

use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use super::S3Store;
use super::retry::{AttemptError, Timeouts};

/// The key of a test upload with a wrong checksum. A server that verifies checksums never stores it.
const PROBE_KEY: &str = "checksum-probe";

/// What this process has learnt about the server.
#[derive(Default)]
pub struct ServerBehavior {
    refuses_checksums: AtomicBool,
    checks_checksums: OnceCell<bool>,
}

/// The value of `x-amz-checksum-sha256`.
pub fn checksum(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(Sha256::digest(bytes))
}

impl S3Store {
    pub(super) async fn upload(
        &self,
        key: &str,
        bytes: &Bytes,
        sum: &str,
        timeouts: Timeouts,
    ) -> Result<(), AttemptError> {
        let returned = self.send_as_server_allows(key, bytes, sum, timeouts).await?;
        if returned.as_deref() == Some(sum) && self.checks_checksums(timeouts).await? {
            return Ok(());
        }
        match self.download(key, None, timeouts).await {
            Ok(stored) if stored == bytes => Ok(()),
            Ok(_) | Err(AttemptError::Oversized) => {
                Err(AttemptError::Transient("the server stored other bytes than were sent".into()))
            }
            Err(AttemptError::Missing) => {
                Err(AttemptError::Transient("the server took the object, and then did not have it".into()))
            }
            Err(fault) => Err(fault),
        }
    }

    /// Puts an object, with the checksum header unless the server is known to refuse it. Servers word that refusal in
    /// many ways, so any refusal is followed by a try without the header.
    async fn send_as_server_allows(
        &self,
        key: &str,
        bytes: &Bytes,
        sum: &str,
        timeouts: Timeouts,
    ) -> Result<Option<String>, AttemptError> {
        if !self.behavior.refuses_checksums.load(Ordering::Relaxed) {
            match self.send(key, bytes, Some(sum), timeouts).await {
                Err(AttemptError::Refused { .. }) => {}
                answer => return answer,
            }
        }
        self.send(key, bytes, None, timeouts).await?;
        if !self.behavior.refuses_checksums.swap(true, Ordering::Relaxed) {
            tracing::info!("the S3 server refuses checksum headers, so each new object will be read back");
        }
        Ok(None)
    }

    /// Sends one put, and returns the SHA-256 that the server reports.
    async fn send(
        &self,
        key: &str,
        bytes: &Bytes,
        sum: Option<&str>,
        timeouts: Timeouts,
    ) -> Result<Option<String>, AttemptError> {
        let request = self.client.put_object().bucket(&self.bucket).key(self.full_key(key));
        let request = request.set_checksum_sha256(sum.map(str::to_owned)).body(bytes.clone().into());
        // Signing would hash the body a second time, on the async runtime, and prove nothing more.
        let sent = request.customize().disable_payload_signing().send();
        Ok(timeouts.wait(bytes.len() as u64, sent).await??.checksum_sha256)
    }

    /// Whether the server verifies checksums. The first call finds out by sending a wrong one.
    async fn checks_checksums(&self, timeouts: Timeouts) -> Result<bool, AttemptError> {
        let probe = || async {
            let wrong = checksum(b"something else");
            match self.send(PROBE_KEY, &Bytes::from_static(b"probe"), Some(&wrong), timeouts).await {
                Ok(_) => {
                    tracing::info!("the S3 server accepts wrong checksums, so each new object will be read back");
                    self.remove(PROBE_KEY, timeouts).await.map(|()| false)
                }
                Err(AttemptError::Garbled) => Ok(true),
                Err(AttemptError::Refused { .. }) => Ok(false),
                Err(fault) => Err(fault),
            }
        };
        self.behavior.checks_checksums.get_or_try_init(probe).await.copied()
    }
}
