//! The checkpoints of each session.

use cairn_shared::format::{Digest, Kind, Manifest, Origin, RepositoryPin};
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};
use prost::Message;

use super::{Database, Pin, Row, Tx, each, signed, sql};
use crate::name::Name;
use crate::time;

pub(super) const SELECT_CHECKPOINTS: &str =
    "SELECT c.session_id, c.turn, c.parent_turn, c.expired, c.digest, c.manifest, c.summary,
         s.owner, s.name, s.agent, s.lineage_id FROM checkpoints c JOIN sessions s ON s.id = c.session_id";

/// How a request names a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckpointRef {
    Head(Name),
    Turn(Name, i64),
    Run(Name),
}

#[derive(Clone, Debug)]
pub struct StoredCheckpoint {
    pub owner: Name,
    pub session: Name,
    pub session_id: i64,
    /// The session's agent.
    pub agent: Name,
    pub lineage: i64,
    pub turn: i64,
    /// `None` if its parent, if any, is in another session.
    pub parent_turn: Option<i64>,
    pub digest: Digest,
    pub manifest: Manifest,
    pub summary: v1::Checkpoint,
}

/// A verified checkpoint whose data is in the store, waiting for its commit.
pub struct NewCheckpoint<'a> {
    pub pin: &'a Pin,
    pub manifest: &'a Manifest,
    pub stored_bytes: u64,
    pub changed_files: u64,
}

impl CheckpointRef {
    pub fn parse(text: &str) -> Result<Self, Failure> {
        if let Some(run) = text.strip_prefix("run:").or(text.strip_prefix("runs/")) {
            return Name::parse("runs", run).map(Self::Run);
        }
        let Some((session, turn)) = text.rsplit_once("/checkpoints/").or(text.rsplit_once('@')) else {
            return Name::parse("sessions", text).map(Self::Head);
        };
        let turn = turn.parse::<u32>().map_err(|_| {
            Reason::InvalidArgument.because("a checkpoint is SESSION, SESSION@N with a turn number, or run:ID")
        })?;
        Ok(Self::Turn(Name::parse("sessions", session)?, turn.into()))
    }
}

impl StoredCheckpoint {
    pub fn harness(&self) -> Option<HarnessKind> {
        self.manifest.conversation.as_ref()?.harness.parse().ok()
    }

    /// Fails if retention has dropped its data.
    pub fn require_kept(&self) -> Result<(), Failure> {
        if !self.summary.expired {
            return Ok(());
        }
        Err(Reason::CheckpointExpired.because(format!(
            "{}@{} has expired; use a newer turn, and raise the agent's keep_checkpoints to keep more",
            self.session, self.turn
        )))
    }
}

impl Database {
    /// Finds a checkpoint, expired or not.
    pub async fn checkpoint(&self, owner: &Name, reference: &CheckpointRef) -> Result<StoredCheckpoint, Failure> {
        let missing = |what: String| Reason::CheckpointNotFound.because(what);
        match reference {
            CheckpointRef::Head(name) => self
                .session(owner, name)
                .await?
                .head
                .ok_or_else(|| missing(format!("session {name} has no completed turn yet; see `cairn log {name}`"))),
            CheckpointRef::Turn(name, turn) => {
                let found = self.checkpoint_at(self.session(owner, name).await?.id, *turn).await?;
                found.ok_or_else(|| missing(format!("session {name} has no turn {turn}; see `cairn log {name}`")))
            }
            CheckpointRef::Run(name) => {
                let run = self.run(owner, name).await?;
                let found = match run.summary.checkpoint {
                    Some(committed) => self.checkpoint_at(run.session_id, committed.turn).await?,
                    None => None,
                };
                found.ok_or_else(|| missing(format!("run {name} has not completed; see `cairn show {name}`")))
            }
        }
    }

    pub async fn checkpoint_at(&self, session_id: i64, turn: i64) -> Result<Option<StoredCheckpoint>, Failure> {
        let select = format!("{SELECT_CHECKPOINTS} WHERE c.session_id = $1 AND c.turn = $2");
        self.read(sql!(select, session_id, turn)).await?.first().map(checkpoint).transpose()
    }

    /// Newest first.
    pub async fn checkpoints(
        &self,
        session_id: i64,
        before: i64,
        limit: usize,
    ) -> Result<Vec<StoredCheckpoint>, Failure> {
        let select =
            format!("{SELECT_CHECKPOINTS} WHERE c.session_id = $1 AND c.turn < $2 ORDER BY c.turn DESC LIMIT $3");
        each(&self.read(sql!(select, session_id, before, limit)).await?, checkpoint)
    }
}

impl Tx {
    pub(super) async fn checkpoint_at(
        &mut self,
        session_id: i64,
        turn: i64,
    ) -> Result<Option<StoredCheckpoint>, Failure> {
        let select = format!("{SELECT_CHECKPOINTS} WHERE c.session_id = $1 AND c.turn = $2");
        self.run(sql!(select, session_id, turn)).await?.first().map(checkpoint).transpose()
    }

    pub(super) async fn insert_checkpoint(
        &mut self,
        session_id: i64,
        turn: i64,
        parent: Option<&StoredCheckpoint>,
        new: &NewCheckpoint<'_>,
    ) -> Result<v1::Checkpoint, Failure> {
        let (manifest, encoded) = (new.manifest, new.manifest.encode());
        let digest = Digest::of(Kind::Manifest, &encoded);
        let workspace = manifest.roots.workspace.link();
        let conversation = manifest.conversation.clone().unwrap_or_default();
        let origin = match manifest.origin {
            Origin::Unspecified | Origin::Turn => v1::Origin::Turn,
            Origin::Import => v1::Origin::Import,
            Origin::Fork => v1::Origin::Fork,
        };
        let summary = v1::Checkpoint {
            name: format!("sessions/{}/checkpoints/{turn}", manifest.session),
            turn,
            origin: origin.into(),
            parent: parent.map(|parent| parent.summary.name.clone()).unwrap_or_default(),
            run: if manifest.run.is_empty() { String::new() } else { format!("runs/{}", manifest.run) },
            harness: conversation.harness.parse::<HarnessKind>().map(v1::Harness::from).unwrap_or_default().into(),
            native_id: conversation.native_id,
            repository: manifest.repository.clone().map(|RepositoryPin { url, branch, commit }| v1::Repository {
                url,
                branch,
                commit,
            }),
            entry_count: signed(workspace.map_or(0, |link| link.entries)),
            size_bytes: signed(workspace.map_or(0, |link| link.data_bytes)),
            stored_bytes: signed(new.stored_bytes),
            changed_files: signed(new.changed_files),
            manifest_digest: digest.to_string(),
            expired: false,
            create_time: Some(time::now()),
        };
        let parent_turn = parent.filter(|parent| parent.session_id == session_id).map(|parent| parent.turn);
        let insert = "INSERT INTO checkpoints (session_id, turn, parent_turn, digest, manifest, summary)
                      VALUES ($1, $2, $3, $4, $5, $6)";
        self.run(sql!(insert, session_id, turn, parent_turn, digest, encoded, summary.encode_to_vec())).await?;
        Ok(summary)
    }
}

pub(super) fn checkpoint(row: &Row) -> Result<StoredCheckpoint, Failure> {
    let (digest, encoded) = (row.digest("digest")?, row.get::<Vec<u8>>("manifest")?);
    if Digest::of(Kind::Manifest, &encoded) != digest {
        return Err(Reason::ObjectDamaged.because(format!("the database's copy of manifest {digest} is damaged")));
    }
    Ok(StoredCheckpoint {
        owner: row.name("owner")?,
        session: row.name("name")?,
        session_id: row.get("session_id")?,
        agent: row.name("agent")?,
        lineage: row.get("lineage_id")?,
        turn: row.get("turn")?,
        parent_turn: row.get("parent_turn")?,
        digest,
        manifest: Manifest::decode(&encoded)?,
        summary: v1::Checkpoint { expired: row.get("expired")?, ..row.message("summary")? },
    })
}
