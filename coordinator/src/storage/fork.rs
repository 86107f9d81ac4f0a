//! Starts a session from another's checkpoint. Only a new manifest is stored.

use cairn_shared::format::{Manifest, Origin, Roots};

use super::{Reader, Storage, Upload};
use crate::db::{NewCheckpoint, NewSession, failpoint};
use crate::model::{Checkpoint, CheckpointOrigin, Name, Session};
use crate::storage::StorageError;

pub struct Fork<'a> {
    pub source: &'a Checkpoint,
    /// What the new session starts with: the source's manifest, or one that was made from it.
    pub manifest: Manifest,
    /// See `CheckpointSummary::edited_paths`.
    pub edited_paths: Vec<Vec<u8>>,
    pub session: &'a Name,
    pub agent: &'a Name,
}

impl Storage {
    /// Creates the fork's session. `reader` must be able to read all that its manifest links to.
    pub async fn fork(&self, reader: &Reader, fork: Fork<'_>) -> Result<Session, StorageError> {
        let Fork { source, manifest, edited_paths, session, agent } = fork;
        let manifest = Manifest {
            origin: Origin::Fork,
            parent: Some(source.summary.digest),
            session: session.to_string(),
            run: String::new(),
            generation: 0,
            ..manifest
        };
        let mut upload = Upload::new(reader.clone());
        upload.add_if_empty(&manifest.roots.native).await?;
        let stored_bytes = upload.finish(&manifest).await?;
        failpoint::hit("before_fork").await?;
        let (pin, origin) = (reader.pin(), CheckpointOrigin::Fork);
        let checkpoint =
            NewCheckpoint { pin, manifest: &manifest, stored_bytes, changed_files: 0, origin, edited_paths };
        Ok(self
            .db
            .create_session(&NewSession {
                owner: &source.owner,
                agent,
                parent: Some(source),
                checkpoint,
                is_checkout: false,
            })
            .await?)
    }
}

pub fn without_conversation(manifest: Manifest) -> Manifest {
    Manifest { conversation: None, roots: Roots { native: Roots::empty_root(), ..manifest.roots }, ..manifest }
}
