//! Starts a session from another's checkpoint. Only a new manifest is stored.

use cairn_shared::format::{Digest, Kind, Manifest, Node, Object, Origin, Roots};

use super::{Storage, Upload};
use crate::db::{NewCheckpoint, NewSession, failpoint};
use crate::model::{Checkpoint, Name, Session};
use crate::storage::StorageError;

impl Storage {
    /// Creates `session` as a fork of `source`. `manifest` is the source's, or [`without_conversation`] of it.
    pub async fn fork(
        &self,
        source: &Checkpoint,
        manifest: Manifest,
        session: &Name,
        agent: &Name,
    ) -> Result<Session, StorageError> {
        self.db.require_new_session(&source.owner, session).await?;
        let reader = self.read_checkpoint(source).await?;
        let manifest = Manifest {
            origin: Origin::Fork,
            parent: Some(source.summary.digest),
            session: session.to_string(),
            run: String::new(),
            generation: 0,
            ..manifest
        };
        let mut upload = Upload::new(reader.clone());
        if manifest.roots.native == Roots::empty_root() {
            let empty = Node::Directory(Vec::new()).encode();
            upload.add(vec![Object::seal(Kind::Directory, Digest::of(Kind::Directory, &empty), &empty)]).await?;
        }
        let stored_bytes = upload.finish(&manifest).await?;
        failpoint::hit("before_fork").await?;
        let checkpoint = NewCheckpoint { pin: reader.pin(), manifest: &manifest, stored_bytes, changed_files: 0 };
        Ok(self
            .db
            .create_session(&NewSession { owner: &source.owner, agent, parent: Some(source), checkpoint })
            .await?)
    }
}

pub fn without_conversation(manifest: Manifest) -> Manifest {
    Manifest { conversation: None, roots: Roots { native: Roots::empty_root(), ..manifest.roots }, ..manifest }
}
