//! Converts the server's own types to API messages. The messages of runs, checkpoints and schedules are also stored in
//! the database, so their conversions are in `db/stored/messages.rs`.

use cairn_shared::format::{Body, Entry};
use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};
use tonic::Status;

use crate::db::signed;
use crate::files::changes::ChangedFile;
use crate::model::{Agent, Name, Role, Session, SessionSandbox, Token};
use crate::storage::{Change, CheckSummary, CollectionReport, Damage};
use crate::support::error::{ErrorKind, LayerError};
use crate::support::time::Millis;

/// This is where a layer's error gets the reason that clients see.
impl<K: ErrorKind> From<LayerError<K>> for Status {
    fn from(error: LayerError<K>) -> Self {
        Failure::from(error).into()
    }
}

pub fn agent(name: &Name, agent: &Agent) -> v1::Agent {
    v1::Agent {
        name: name.within("agents"),
        harness: v1::Harness::from(agent.harness.kind).into(),
        model: agent.harness.model.clone().unwrap_or_default(),
        provider: agent.provider.kind().name().to_owned(),
        image: agent.provider.container().map(|container| container.image.clone()).unwrap_or_default(),
        timeout: agent.timeout.0.try_into().ok(),
        warm: agent.warm.0.try_into().ok(),
        allow_hosts: agent.access.public_hosts.entries().map(str::to_owned).collect(),
        repository_url: agent.access.repository.own.as_ref().map(|(url, _)| url.clone()).unwrap_or_default(),
        exclude: agent.exclude.clone(),
        owners: agent.owners.iter().map(Name::to_string).collect(),
        model_server: agent.access.model_server.clone().unwrap_or_default(),
    }
}

pub fn session(session: &Session, unfinished_runs: u64) -> v1::Session {
    let head = session.head.as_ref().map(|head| v1::Checkpoint::from(&head.summary)).unwrap_or_default();
    let sandbox_state = match session.sandbox {
        SessionSandbox::None => v1::SandboxState::None,
        SessionSandbox::Active => v1::SandboxState::Active,
        SessionSandbox::Warm { .. } => v1::SandboxState::Warm,
    };
    v1::Session {
        name: session.name.within("sessions"),
        agent: session.agent.within("agents"),
        harness: head.harness,
        head: head.name,
        generation: session.generation.0,
        sandbox_state: sandbox_state.into(),
        unfinished_runs: unfinished_runs.try_into().unwrap_or(i32::MAX),
        repository: head.repository,
        create_time: Some(session.created_at.into()),
        update_time: Some(session.updated_at.into()),
        title: session.title.clone(),
        owner: session.owner.to_string(),
        ..v1::Session::default()
    }
}

/// Reads a time that a request may leave out.
pub fn time(field: &str, given: Option<prost_types::Timestamp>) -> Result<Option<Millis>, Failure> {
    let invalid = |_| Reason::InvalidArgument.because(format!("{field} must be a time between the years 1 and 9999"));
    let parse = |time: prost_types::Timestamp| jiff::Timestamp::new(time.seconds, time.nanos).map_err(invalid);
    Ok(given.map(parse).transpose()?.map(jiff::Timestamp::as_millisecond))
}

pub fn file(path: Vec<u8>, entry: &Entry) -> v1::File {
    let (kind, size, link_target) = match &entry.body {
        Body::File(content) => (v1::FileType::File, content.map_or(0, |content| content.length()), Vec::new()),
        Body::Directory(listing) => (v1::FileType::Directory, listing.data_bytes, Vec::new()),
        Body::Symlink(target) => (v1::FileType::Symlink, target.len() as u64, target.clone()),
        Body::Fifo => (v1::FileType::Fifo, 0, Vec::new()),
    };
    // A Timestamp holds the years 1 to 9999, and a file's time may be any.
    let seconds = entry.mtime.seconds.clamp(-62_135_596_800, 253_402_300_799);
    v1::File {
        path,
        r#type: kind.into(),
        mode: entry.mode.cast_signed(),
        size_bytes: size.cast_signed(),
        modify_time: Some(prost_types::Timestamp { seconds, nanos: entry.mtime.nanos.cast_signed() }),
        link_target,
    }
}

pub fn file_change(Change { path, before, after }: &Change, ignored: bool) -> v1::FileChange {
    let kind = match (before, after) {
        (None, _) => v1::ChangeType::Added,
        (_, None) => v1::ChangeType::Deleted,
        _ => v1::ChangeType::Modified,
    };
    let [before, after] = [before, after].map(|side| side.as_ref().map(|entry| file(path.clone(), entry)));
    v1::FileChange { path: path.clone(), r#type: kind.into(), before, after, ignored }
}

pub fn changed_file(ChangedFile { change, rename, .. }: &ChangedFile) -> v1::FileChange {
    let mut message = file_change(change, false);
    if let (Some(rename), Some(before)) = (rename, &mut message.before) {
        (before.path, message.r#type) = (rename.from.clone(), v1::ChangeType::Renamed.into());
    }
    message
}

impl From<Token> for v1::Token {
    fn from(token: Token) -> Self {
        let role = match token.role {
            Some(Role::ReadOnly) => v1::Role::ReadOnly,
            Some(Role::User) => v1::Role::User,
            Some(Role::Admin) => v1::Role::Admin,
            None => v1::Role::Unspecified,
        };
        Self {
            name: token.name.within("tokens"),
            owner: token.owner.to_string(),
            role: role.into(),
            description: token.description,
            create_time: Some(token.created_at.into()),
            revoke_time: token.revoked_at.map(Into::into),
            expire_time: token.expires_at.map(Into::into),
        }
    }
}

impl From<Damage> for v1::Damage {
    fn from(Damage { owner, checkpoint, error }: Damage) -> Self {
        Self {
            owner: owner.to_string(),
            checkpoint: checkpoint.to_string(),
            reason: error.kind.reason().to_string(),
            message: error.to_string(),
        }
    }
}

impl From<CheckSummary> for v1::CheckSummary {
    fn from(summary: CheckSummary) -> Self {
        Self {
            checkpoints: signed(summary.checkpoints),
            damaged_checkpoints: signed(summary.damaged_checkpoints),
            objects: signed(summary.objects),
            live_bytes: signed(summary.live_bytes),
            packs: signed(summary.packs),
        }
    }
}

impl From<CollectionReport> for v1::CollectGarbageResponse {
    fn from(report: CollectionReport) -> Self {
        Self {
            dropped_objects: signed(report.dropped_objects),
            dropped_packs: signed(report.dropped_packs),
            repacked_packs: signed(report.repacked_packs),
            deleted_packs: signed(report.deleted_packs),
            deleted_bytes: signed(report.deleted_bytes),
            busy_lineages: signed(report.busy_lineages),
            damaged_lineages: signed(report.damaged_lineages),
        }
    }
}
