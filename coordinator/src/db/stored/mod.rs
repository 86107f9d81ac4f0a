//! The form in which runs, submissions, checkpoints, requests, schedules, firings and agents are stored.
//!
//! Each is a column that holds an encoded message of the public API, or JSON for an agent. Releases have stored these,
//! and replicas of the last release read them during an upgrade, so their bytes must not change. The queries in `db`
//! never look inside such a column: they call the functions here.

mod messages;
#[cfg(test)]
mod released;
mod requests;
mod schedules;

use cairn_shared::proto::v1;
use prost::Message;
use sha2::{Digest, Sha256};

use self::messages::{checkpoint_name, system_time};
pub(super) use self::requests::*;
use super::sql::Row;
use crate::config::AgentFile;
use crate::db::{DbError, DbErrorKind};
use crate::model::repository::Revision;
use crate::model::{
    Agent, CheckpointSummary, Excerpt, Firing, FiringOutcome, FiringPublication, Generation, Name, Role, Run, RunState,
    RunStatus, Salvage, SandboxUse, Schedule, Submission, Work,
};
use crate::support::error::ErrorKind;
use crate::support::time;

/// Encodes `runs.summary`.
pub(super) fn encode_run(run: &Run) -> Vec<u8> {
    let mut message = v1::Run::from(run);
    // Releases store a queued run without a state, and the bytes must stay the same.
    if let RunState::Queued = run.state {
        message.set_state(v1::RunState::Unspecified);
    }
    message.encode_to_vec()
}

/// Reads a row of `runs`. The state, the attempts and the start have columns of their own, which are newer than the
/// summary's copies, since queries change them without decoding anything.
pub(super) fn run(row: &Row) -> Result<Run, DbError> {
    let stored: v1::Run = message(row, "summary")?;
    let (attempts, is_prompted) = (row.count("attempts")?, row.get::<Option<i64>>("deadline_at")?.is_some());
    let sandbox = SandboxUse { generation: Generation(stored.generation), was_warm: stored.warm };
    let phase =
        |time: &v1::PhaseTime| (time.phase.into(), time.duration.and_then(|it| it.try_into().ok()).unwrap_or_default());
    let work = row.get::<Option<i64>>("started_at")?.map(|started_at| Work {
        started_at: time::at(started_at),
        attempts: attempts.try_into().unwrap_or(u32::MAX),
        is_prompted,
        is_waiting: false,
        sandbox: (stored.generation > 0).then_some(sandbox),
        phases: stored.phases.iter().map(phase).collect(),
        usage: stored.usage.map(Into::into),
        answer: Excerpt { text: stored.answer, is_truncated: stored.answer_truncated },
        structured_output: Some(stored.structured_output).filter(|output| !output.is_empty()),
        left_processes: stored.left_processes,
        skipped_paths: stored.skipped_paths,
    });
    let (head, ended_at) = (checkpoint_name(&stored.session_head), system_time(stored.end_time));
    let state = match (run_status(&row.get::<String>("state")?), work, stored.checkpoint, stored.error) {
        (Some(RunStatus::Queued), ..) => RunState::Queued,
        (Some(RunStatus::Running), Some(work), ..) => RunState::Running(work),
        (Some(RunStatus::Completed), Some(work), Some(checkpoint), _) => {
            let checkpoint = Box::new(checkpoint.try_into().map_err(DbError::internal)?);
            RunState::Completed { work, stop_reason: stored.stop_reason.into(), checkpoint, ended_at }
        }
        (Some(RunStatus::Failed), Some(work), _, Some(error)) => {
            let salvage = stored.salvage.map(Salvage::try_from).transpose().map_err(DbError::internal)?.map(Box::new);
            RunState::Failed { work, failure: error.into(), salvage, head, ended_at }
        }
        (Some(RunStatus::Cancelled), work, ..) => RunState::Cancelled { work, head, ended_at },
        _ => return Err(DbError::internal("a stored run lacks a part that its state needs")),
    };
    Ok(Run {
        id: row.get("id")?,
        name: row.name("name")?,
        session_id: row.get("session_id")?,
        session: Name::parse("sessions", &stored.session).map_err(DbError::internal)?,
        agent: Name::parse("agents", &stored.agent).map_err(DbError::internal)?,
        author: Some(stored.author).filter(|author| !author.is_empty()).map(Name::trusted),
        position: row.get("position")?,
        prompt: Excerpt { text: stored.prompt, is_truncated: stored.prompt_truncated },
        metadata: stored.metadata,
        created_at: system_time(stored.create_time),
        last_event: row.get("last_event")?,
        state,
    })
}

pub(super) fn run_status(name: &str) -> Option<RunStatus> {
    RunStatus::ALL.into_iter().find(|status| status.name() == name)
}

/// Encodes `runs.repository`, which is empty if the run has no repository.
pub(super) fn encode_revision(revision: Option<&Revision>) -> Vec<u8> {
    revision.map(Message::encode_to_vec).unwrap_or_default()
}

pub(super) fn revision(row: &Row) -> Result<Option<Revision>, DbError> {
    Ok(Some(message::<Revision>(row, "repository")?).filter(|revision| !revision.url.is_empty()))
}

/// Encodes `submissions.body`.
pub(super) fn encode_submission(submission: &Submission) -> Vec<u8> {
    v1::Submission::from(submission.clone()).encode_to_vec()
}

/// Computes `submissions.digest`. Two submissions count as the same if their encoded forms are equal.
pub(super) fn submission_digest(encoded: &[u8]) -> Vec<u8> {
    Sha256::digest(encoded).to_vec()
}

/// Reads `submissions.body`. Fails if a later release stored a field that this one does not know, since running without
/// it could do harm. Decoding drops such a field, so the message comes out shorter.
pub(super) fn submission(row: &Row) -> Result<Submission, DbError> {
    let bytes: Vec<u8> = row.get("body")?;
    let stored = v1::Submission::decode(&*bytes).map_err(DbError::internal)?;
    if stored.encoded_len() < bytes.len() {
        return Err(
            DbErrorKind::UpgradeUnfinished.because("the submission has a field that this release does not know")
        );
    }
    stored.try_into().map_err(DbError::internal)
}

/// Reads only the prompt of a submission, which works even if a later release stored it.
pub(super) fn prompt(row: &Row) -> Result<String, DbError> {
    Ok(message::<v1::Submission>(row, "body")?.prompt)
}

/// Reads `submissions.agent`, which was written from [`Agent::json`]. It fails on a setting of a later release.
pub(super) fn agent(row: &Row) -> Result<Agent, DbError> {
    row.json::<AgentFile>("agent")?.parse().map_err(DbError::internal)
}

/// Encodes `checkpoints.summary`.
pub(super) fn encode_checkpoint(summary: &CheckpointSummary) -> Vec<u8> {
    v1::Checkpoint::from(summary).encode_to_vec()
}

pub(super) fn checkpoint(row: &Row) -> Result<CheckpointSummary, DbError> {
    v1::Checkpoint { expired: row.get("expired")?, ..message(row, "summary")? }.try_into().map_err(DbError::internal)
}

/// Encodes `schedules.body`.
pub(super) fn encode_schedule(schedule: &Schedule) -> Vec<u8> {
    v1::Schedule::from(schedule).encode_to_vec()
}

pub(super) fn schedule(row: &Row) -> Result<Schedule, DbError> {
    let stored: v1::Schedule = message(row, "body")?;
    let created_at = system_time(stored.create_time);
    Ok(Schedule {
        id: row.get("id")?,
        owner: row.name("owner")?,
        name: row.name("name")?,
        definition: stored.try_into().map_err(DbError::internal)?,
        created_at,
        next_at: row.get("next_at")?,
        read_at: row.get("now")?,
    })
}

/// Encodes `firings.body`.
pub(super) fn encode_firing(firing: &Firing) -> Vec<u8> {
    v1::Firing::from(firing).encode_to_vec()
}

/// Reads a row of `firings`. `status` is the current status of the firing's run.
pub(super) fn firing(row: &Row, status: Option<RunStatus>) -> Result<Firing, DbError> {
    let stored: v1::Firing = message(row, "body")?;
    let outcome = match stored.skipped {
        Some(error) => FiringOutcome::Skipped(error.into()),
        None => FiringOutcome::Started { run: Name::parse("runs", &stored.run).map_err(DbError::internal)?, status },
    };
    let publication = row.get::<Option<i64>>("published_run")?.map(|_| message::<v1::Publication>(row, "outcome"));
    let publication = publication.transpose()?.map(Into::into);
    Ok(Firing { due_at: system_time(stored.due_time), was_triggered: stored.triggered, outcome, publication })
}

/// Encodes `firing_publications.outcome`.
pub(super) fn encode_publication(publication: &FiringPublication) -> Vec<u8> {
    v1::Publication::from(publication).encode_to_vec()
}

/// The value of `tokens.role`.
pub(super) fn role_name(role: Role) -> &'static str {
    match role {
        Role::ReadOnly => "ROLE_READ_ONLY",
        Role::User => "ROLE_USER",
        Role::Admin => "ROLE_ADMIN",
    }
}

/// Decodes a column as a protobuf message. NULL reads as an empty message.
pub(super) fn message<M: Message + Default>(row: &Row, column: &str) -> Result<M, DbError> {
    M::decode(&*row.get::<Option<Vec<u8>>>(column)?.unwrap_or_default()).map_err(DbError::internal)
}
