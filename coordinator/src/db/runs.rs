//! Submitting, finding and cancelling runs.

use cairn_shared::limits::truncate;
use cairn_shared::proto::v1::{self, RunState};
use cairn_shared::{Failure, Reason};
use prost::Message;

use super::removal::IS_NOT_REMOVED;
use super::{Database, Query, Row, Signal, Tx, each, new_id, one, sql};
use crate::config::{Agent, Limits};
use crate::name::Name;
use crate::time::{self, timestamp};

pub(super) const COLUMNS: &str =
    "id, name, session_id, position, state, attempts, deadline_at, last_event, started_at, summary";
const PROMPT_PREVIEW_BYTES: usize = 1024;

/// A submission that has passed every check that needs no lock.
pub struct NewRun {
    pub owner: Name,
    pub name: Name,
    pub session: Name,
    pub agent_name: Name,
    pub agent: Agent,
    pub submission: v1::Submission,
    /// Equal for submissions that count as the same.
    pub digest: Vec<u8>,
    /// The id of the sandbox that it will probably run in.
    pub warm_sandbox: Option<String>,
}

#[derive(Clone, Debug)]
pub struct StoredRun {
    pub id: i64,
    pub name: Name,
    pub session_id: i64,
    pub position: i64,
    /// Whether the harness may have had the prompt.
    pub prompted: bool,
    pub last_event: i64,
    pub summary: v1::Run,
}

impl StoredRun {
    pub fn is_finished(&self) -> bool {
        !matches!(self.summary.state(), RunState::Queued | RunState::Running)
    }
}

impl Database {
    pub async fn submit(&self, new: &NewRun, limits: &Limits) -> Result<StoredRun, Failure> {
        let mut tx = self.begin().await?;
        if let Some(run) = tx.submit(new, limits).await? {
            tx.commit().await?;
            return Ok(run);
        }
        // Another request took the id first. Rolling back undoes any session that this one made.
        drop(tx);
        let earlier = self.resubmitted(&new.owner, &new.name, &new.digest).await?;
        earlier.ok_or_else(|| {
            let run = &new.name;
            Reason::RunIdConflict
                .because(format!("run {run} is still being removed with its session; use a new run id"))
        })
    }

    /// The run that this same submission made before, if any.
    pub async fn resubmitted(&self, owner: &Name, name: &Name, digest: &[u8]) -> Result<Option<StoredRun>, Failure> {
        let select = format!(
            "SELECT {COLUMNS}, (SELECT digest FROM submissions WHERE run_id = runs.id) AS digest FROM runs
             WHERE owner = $1 AND name = $2 AND {IS_NOT_REMOVED}"
        );
        let Some(row) = self.read(sql!(select, owner, name)).await?.pop() else { return Ok(None) };
        if row.get::<Vec<u8>>("digest")? != digest {
            return Err(Reason::RunIdConflict
                .because(format!("run {name} exists and was submitted with a different request; use a new run id")));
        }
        run(&row).map(Some)
    }

    pub async fn run(&self, owner: &Name, name: &Name) -> Result<StoredRun, Failure> {
        let select = format!("SELECT {COLUMNS} FROM runs WHERE owner = $1 AND name = $2 AND {IS_NOT_REMOVED}");
        let rows = self.read(sql!(select, owner, name)).await?;
        run(rows.first().ok_or_else(|| not_found(name))?)
    }

    /// Reads a run again. It is gone if its session was removed.
    pub async fn refresh(&self, known: &StoredRun) -> Result<StoredRun, Failure> {
        let rows = self.read(select_again(known)).await?;
        run(rows.first().ok_or_else(|| not_found(&known.name))?)
    }

    pub async fn prompt(&self, run: &StoredRun) -> Result<String, Failure> {
        let rows = self.read(sql!("SELECT body FROM submissions WHERE run_id = $1", run.id)).await?;
        Ok(rows.first().ok_or_else(|| not_found(&run.name))?.message::<v1::Submission>("body")?.prompt)
    }

    /// Newest first: at most `limit`, and only as many as fit in about `bytes`.
    pub async fn runs(
        &self,
        session_id: i64,
        before: i64,
        limit: usize,
        bytes: usize,
    ) -> Result<Vec<StoredRun>, Failure> {
        let select = format!(
            "SELECT {COLUMNS} FROM runs WHERE session_id = $1 AND position < $2 AND position >= (
                SELECT MIN(position) FROM (
                    SELECT position, SUM(LENGTH(summary)) OVER (ORDER BY position DESC) - LENGTH(summary) AS earlier
                    FROM runs WHERE session_id = $1 AND position < $2 ORDER BY position DESC LIMIT $3
                ) AS page WHERE earlier < $4)
            ORDER BY position DESC"
        );
        each(&self.read(sql!(select, session_id, before, limit, bytes)).await?, run)
    }

    /// Brings up to date whether the checkpoints of some runs of one session have expired.
    pub async fn mark_expired(&self, runs: &mut [StoredRun]) -> Result<(), Failure> {
        let Some(session_id) = runs.first().map(|run| run.session_id) else { return Ok(()) };
        let select = "SELECT MIN(turn) AS oldest FROM checkpoints WHERE session_id = $1 AND NOT expired";
        let oldest: Option<i64> = one(self.read(sql!(select, session_id)).await?)?.get("oldest")?;
        for checkpoint in runs.iter_mut().filter_map(|run| run.summary.checkpoint.as_mut()) {
            checkpoint.expired = Some(checkpoint.turn) < oldest;
        }
        Ok(())
    }

    /// Ends a run from any replica. It takes the session's lock, as a commit does, so exactly one of the two wins.
    /// Returns the run, and whether this call ended it.
    pub async fn cancel(&self, known: &StoredRun) -> Result<(StoredRun, bool), Failure> {
        let mut tx = self.begin().await?;
        tx.run(sql!("SELECT id FROM sessions WHERE id = $1 {lock}", known.session_id)).await?;
        let mut run = tx.stored_run(known).await?;
        if run.is_finished() {
            return Ok((run, false));
        }
        tx.abandon(&mut run, RunState::Cancelled).await?;
        tx.commit().await?;
        Ok((run, true))
    }
}

impl Tx {
    /// `None` if the run's id is taken, and then the transaction must not commit.
    pub(super) async fn submit(&mut self, new: &NewRun, limits: &Limits) -> Result<Option<StoredRun>, Failure> {
        let place = self.enter_queue(new).await?;
        let mut prompt = new.submission.prompt.clone();
        let summary = v1::Run {
            name: format!("runs/{}", new.name),
            session: format!("sessions/{}", new.session),
            agent: format!("agents/{}", new.agent_name),
            prompt_truncated: truncate(&mut prompt, PROMPT_PREVIEW_BYTES),
            prompt,
            metadata: new.submission.metadata.clone(),
            create_time: Some(time::now()),
            ..v1::Run::default()
        };
        let insert = format!(
            "INSERT INTO runs (id, owner, name, session_id, position, state, created_at, summary)
             VALUES ($1, $2, $3, $4, $5, 'queued', {{now}}, $6) ON CONFLICT DO NOTHING RETURNING {COLUMNS}"
        );
        let values =
            sql!(insert, new_id(), &new.owner, &new.name, place.session_id, place.position, summary.encode_to_vec());
        let Some(run) = self.run(values).await?.first().map(run).transpose()? else { return Ok(None) };
        self.require_room(&place, limits).await?;

        let agent = serde_json::to_string(&new.agent).map_err(Failure::internal)?;
        let insert =
            "INSERT INTO submissions (run_id, digest, agent, body, previous_agent) VALUES ($1, $2, $3, $4, $5)";
        self.run(sql!(insert, run.id, &*new.digest, agent, new.submission.encode_to_vec(), place.previous_agent))
            .await?;
        self.signal(Signal::Queue);
        Ok(Some(run))
    }

    pub(super) async fn stored_run(&mut self, known: &StoredRun) -> Result<StoredRun, Failure> {
        let rows = self.run(select_again(known)).await?;
        run(rows.first().ok_or_else(|| not_found(&known.name))?)
    }
}

fn select_again(known: &StoredRun) -> Query {
    sql!(format!("SELECT {COLUMNS} FROM runs WHERE id = $1 AND {IS_NOT_REMOVED}"), known.id)
}

fn not_found(name: &Name) -> Failure {
    Reason::RunNotFound.because(format!("there is no run {name}; `cairn log SESSION` lists a session's runs"))
}

pub(super) fn state_name(state: RunState) -> String {
    state.as_str_name().trim_start_matches("RUN_STATE_").to_ascii_lowercase()
}

pub(super) fn state_named(name: &str) -> RunState {
    RunState::from_str_name(&format!("RUN_STATE_{}", name.to_ascii_uppercase())).unwrap_or_default()
}

pub(super) fn run(row: &Row) -> Result<StoredRun, Failure> {
    let summary = v1::Run {
        state: state_named(&row.get::<String>("state")?).into(),
        attempts: i32::try_from(row.count("attempts")?).unwrap_or(i32::MAX),
        start_time: row.get::<Option<i64>>("started_at")?.map(timestamp),
        ..row.message("summary")?
    };
    Ok(StoredRun {
        id: row.get("id")?,
        name: row.name("name")?,
        session_id: row.get("session_id")?,
        position: row.get("position")?,
        prompted: row.get::<Option<i64>>("deadline_at")?.is_some(),
        last_event: row.get("last_event")?,
        summary,
    })
}
