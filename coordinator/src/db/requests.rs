//! Requests: what a turn asks of people.
//!
//! The lease holder opens a request, in the transaction that appends its event. Anyone may then *resolve* it: a person
//! with an answer, the holder when it expires or the harness withdraws it, or whoever interrupts or ends the run. Each
//! of them locks the session's row, and writes only if the request has no resolution yet, so the first one wins. The
//! same transaction stores the resolution as an input, which `inputs` delivers exactly once. So nothing but a person's
//! stored answer ever reaches the harness as a yes.

use std::time::Duration;

use cairn_shared::request::Answer;

use super::{Action, Database, Lease, Row, Scope, Tx, each, sql, stored};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Input, Name, Request, Resolution, RunId, SessionId};
use crate::support::error::ErrorKind;
use crate::support::time;

const SELECT_REQUESTS: &str = "
    SELECT q.name, q.run_id, q.session_id, q.harness_number, q.body, q.resolution, q.answer_id, q.created_at, s.owner,
        q.expires_at <= {now} AS is_overdue
    FROM requests q JOIN sessions s ON s.id = q.session_id";

/// A request as the lease holder needs to know it.
#[derive(Clone, Debug)]
pub struct HeldRequest {
    pub request: Request,
    /// The supervisor's number for it. `None` if the gateway asked.
    pub harness_number: Option<u64>,
    pub expires_in: Duration,
    /// Whether its resolution is among the run's events.
    pub is_settled: bool,
}

impl Database {
    pub async fn request(&self, owner: &Name, name: &Name) -> Result<Request, DbError> {
        let rows =
            self.read(sql!(format!("{SELECT_REQUESTS} WHERE s.owner = $1 AND q.name = $2"), owner, name)).await?;
        stored::request(rows.first().ok_or_else(|| not_found(name))?)
    }

    /// A page of open requests, oldest first, each with the key to continue after. `after` is such a key, or empty.
    pub async fn open_requests(
        &self,
        scope: &Scope,
        session_id: Option<SessionId>,
        after: &str,
        limit: usize,
        bytes: usize,
    ) -> Result<Vec<(String, Name, Request)>, DbError> {
        let mut parts = after.split(' ');
        let [created_at, number] = [(); 2].map(|()| parts.next().and_then(|it| it.parse::<i64>().ok()).unwrap_or(0));
        let select = format!(
            "SELECT * FROM (
                SELECT page.*, SUM(LENGTH(body)) OVER (ORDER BY created_at, harness_number, name) - LENGTH(body) AS earlier
                FROM ({SELECT_REQUESTS} WHERE q.resolution IS NULL AND q.session_id = COALESCE($2, q.session_id)
                      AND (s.owner = $1 OR ($9 IN ('', s.owner) AND EXISTS (
                          SELECT 1 FROM shares WHERE session_id = s.id AND guest = $8 AND can_write)))
                      AND (q.created_at, q.harness_number, q.name) > ($3, $4, $5)
                      ORDER BY q.created_at, q.harness_number, q.name LIMIT $6) AS page
             ) AS sized WHERE earlier < $7 ORDER BY created_at, harness_number, name"
        );
        let (owner, guest, host, name) =
            (scope.owner.as_ref(), scope.guest.as_ref(), scope.host.as_ref(), parts.next());
        let query =
            sql!(select, owner, session_id, created_at, number, name.unwrap_or_default(), limit, bytes, guest, host);
        each(&self.read(query).await?, |row| {
            let (created_at, number) = (row.get::<i64>("created_at")?, row.get::<i64>("harness_number")?);
            Ok((format!("{created_at} {number} {}", row.name("name")?), row.name("owner")?, stored::request(row)?))
        })
    }

    /// Resolves a request with a person's answer. It fails if anything else came first, unless that was an answer with
    /// the same `answer_id`.
    pub async fn answer(
        &self,
        owner: &Name,
        request: &Request,
        (answer, author): (Answer, Name),
        answer_id: &Name,
    ) -> Result<Resolution, DbError> {
        let (name, mut tx) = (&request.name, self.begin().await?);
        let session_id = tx.lock_session(owner, &request.session).await?;
        tx.require_guests_share(session_id, &request.session).await?;
        let rows = tx.run(sql!(format!("{SELECT_REQUESTS} WHERE s.owner = $1 AND q.name = $2"), owner, name)).await?;
        let row = rows.first().ok_or_else(|| not_found(name))?;
        let ours = Resolution::Answered { answer, author };
        let (winner, is_ours) = match stored::resolution(row)? {
            Some(earlier) => (earlier.clone(), earlier == ours && row.name("answer_id")? == *answer_id),
            None => {
                // The holder may be late to expire it, as during a takeover.
                let winner = if row.get("is_overdue")? { Resolution::Expired } else { ours.clone() };
                tx.resolve(row.get("run_id")?, name, &winner, answer_id.as_str()).await?;
                if winner == ours {
                    let (subject, run) = (format!("sessions/{}/requests/{name}", request.session), &request.run);
                    tx.audit(
                        Action::RequestAnswer,
                        Some(owner),
                        &subject,
                        &format!("{}, in run {run}", ours.describe()),
                    )
                    .await?;
                }
                (winner.clone(), winner == ours)
            }
        };
        tx.commit().await?;
        let lost = || DbErrorKind::RequestResolved.because(format!("request {name} was already {}", winner.describe()));
        if is_ours { Ok(winner) } else { Err(lost()) }
    }

    /// Resolves a request as expired, unless it has been resolved.
    pub async fn expire_request(&self, lease: &Lease, name: &Name) -> Result<(), DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        tx.resolve(lease.run_id, name, &Resolution::Expired, "").await?;
        tx.commit().await
    }
}

impl Tx {
    pub(super) async fn open_request(&mut self, lease: &Lease, new: &HeldRequest) -> Result<(), DbError> {
        let insert = "INSERT INTO requests (name, run_id, session_id, harness_number, body, created_at, expires_at)
                      VALUES ($1, $2, $3, $4, $5, {now}, {now} + $6)";
        let (number, body) = (new.harness_number.unwrap_or(0), stored::encode_request(&new.request));
        self.run(sql!(insert, &new.request.name, lease.run_id, lease.session_id, number, body, new.expires_in)).await?;
        self.announce_request(lease.run_id, &new.request).await
    }

    /// Does nothing if the request has a resolution. The session's row must be locked.
    pub(super) async fn resolve(
        &mut self,
        run_id: RunId,
        name: &Name,
        resolution: &Resolution,
        answer_id: &str,
    ) -> Result<(), DbError> {
        let update =
            "UPDATE requests SET resolution = $2, answer_id = $3 WHERE name = $1 AND resolution IS NULL RETURNING name";
        if self.run(sql!(update, name, stored::encode_resolution(name, resolution), answer_id)).await?.is_empty() {
            return Ok(());
        }
        let input = Input::Resolve { request: name.clone(), resolution: resolution.clone() };
        self.insert_input(run_id, &format!("request:{name}"), &input).await
    }

    pub(super) async fn withdraw_requests(&mut self, run_id: RunId) -> Result<(), DbError> {
        let select = "SELECT name FROM requests WHERE run_id = $1 AND NOT is_settled AND resolution IS NULL";
        for open in self.run(sql!(select, run_id)).await? {
            self.resolve(run_id, &open.name("name")?, &Resolution::Withdrawn, "").await?;
        }
        Ok(())
    }

    pub(super) async fn settle_request(&mut self, name: &Name) -> Result<(), DbError> {
        self.run(sql!("UPDATE requests SET is_settled = TRUE WHERE name = $1", name)).await.map(drop)
    }

    /// For a run that is ending: withdraws its open requests, and returns the resolutions that its events still lack.
    pub(super) async fn settle_all_requests(&mut self, run_id: RunId) -> Result<Vec<Input>, DbError> {
        self.withdraw_requests(run_id).await?;
        self.set_waiting(run_id, false).await?;
        let update =
            "UPDATE requests SET is_settled = TRUE WHERE run_id = $1 AND NOT is_settled RETURNING name, resolution";
        each(&self.run(sql!(update, run_id)).await?, |row| {
            Ok(Input::Resolve {
                request: row.name("name")?,
                resolution: stored::resolution(row)?.unwrap_or(Resolution::Withdrawn),
            })
        })
    }

    /// The run's unsettled requests, and all that were about a host, since those decisions last for the run.
    pub(super) async fn held_requests(&mut self, run_id: RunId) -> Result<Vec<HeldRequest>, DbError> {
        let select =
            "SELECT body, resolution, harness_number, is_settled, expires_at - {now} AS expires_in FROM requests
                      WHERE run_id = $1 AND (NOT is_settled OR harness_number = 0) ORDER BY created_at";
        each(&self.run(sql!(select, run_id)).await?, held_request)
    }
}

fn held_request(row: &Row) -> Result<HeldRequest, DbError> {
    Ok(HeldRequest {
        request: stored::request(row)?,
        harness_number: Some(row.count("harness_number")?).filter(|number| *number > 0),
        expires_in: time::duration(row.get("expires_in")?),
        is_settled: row.get("is_settled")?,
    })
}

fn not_found(name: &Name) -> DbError {
    DbErrorKind::RequestNotFound.because(format!("there is no request {name}"))
}
