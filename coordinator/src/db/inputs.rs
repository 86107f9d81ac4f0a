//! Inputs: what people send to a turn in progress.
//!
//! Any replica stores an input, as a numbered row, while it has the session's row locked. The lease holder gives the
//! pending ones to the supervisor in order. It then *settles* each: one fenced transaction records the outcome and
//! appends the input's event. The races are:
//!
//! - **The holder dies between delivering and settling.** The next holder delivers the input again. The supervisor knows
//!   its number, so it gives the same reply and does nothing.
//! - **The agent finishes first.** The supervisor refuses the input, or the holder never reads it. An input that is
//!   still pending when its run has ended was therefore not delivered.
//! - **The sender's reply is lost.** The sender repeats the call under the same name, and finds its row.

use super::{Database, Signal, Tx, each, one, sql, stored};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Delivery, Input, InputNumber, Run, RunId};
use crate::support::error::ErrorKind;

/// The name of a run's one interrupt, whether a person or a limit sends it.
pub const INTERRUPT: &str = "interrupt";
const MAX_STEERS: u64 = 1000;
/// How many inputs are read at once. Each may have 256 KiB.
const PAGE: usize = 16;

/// An SQL condition that holds if the run has an input to deliver. `run_id` is an SQL expression.
pub(super) fn has_pending_input(run_id: &str) -> String {
    format!("EXISTS (SELECT 1 FROM inputs WHERE run_id = {run_id} AND outcome IS NULL)")
}

impl Database {
    /// Stores a steer or an interrupt, unless the run has ended or already has an input of this name.
    pub async fn send_input<State>(&self, run: &Run<State>, name: &str, input: &Input) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        tx.lock_session_by_id(run.session_id).await?;
        if let Some(earlier) =
            tx.run(sql!("SELECT body FROM inputs WHERE run_id = $1 AND name = $2", run.id, name)).await?.pop()
        {
            let is_conflict = matches!(input, Input::Steer { .. }) && stored::input(&earlier)? != *input;
            let conflict = || DbErrorKind::Unsuitable.because("another steer has that steer_id; use a new one");
            return if is_conflict { Err(conflict()) } else { Ok(()) };
        }
        if tx.refresh(run).await?.state.is_finished() {
            return Ok(());
        }
        if let Input::Steer { .. } = input {
            let count = "SELECT COUNT(*) AS steers FROM inputs WHERE run_id = $1 AND name LIKE 'steer:%'";
            if one(tx.run(sql!(count, run.id)).await?)?.count("steers")? >= MAX_STEERS {
                let message = format!("a run takes at most {MAX_STEERS} steers; interrupt it, and send a new prompt");
                return Err(DbErrorKind::QueueFull.because(message));
            }
        }
        tx.insert_input(run.id, name, input).await?;
        if let Input::Interrupt { .. } | Input::Limit(_) = input {
            tx.withdraw_requests(run.id).await?;
        }
        tx.commit().await
    }

    pub async fn delivery(&self, run: &Run, name: &str) -> Result<Delivery, DbError> {
        let select = "SELECT (SELECT outcome FROM inputs WHERE run_id = $1 AND name = $2) AS outcome FROM runs
                      WHERE id = $1 AND (state IN ('queued', 'running') OR EXISTS (
                          SELECT 1 FROM inputs WHERE run_id = $1 AND name = $2 AND outcome IS NOT NULL))";
        let Some(row) = self.read(sql!(select, run.id, name)).await?.pop() else { return Ok(Delivery::TooLate) };
        Ok(row.get::<Option<String>>("outcome")?.map_or(Delivery::Pending, |outcome| stored::delivery(&outcome)))
    }

    pub async fn interrupt_of(&self, run_id: RunId) -> Result<Option<Input>, DbError> {
        let select = "SELECT body FROM inputs WHERE run_id = $1 AND name = $2";
        self.read(sql!(select, run_id, INTERRUPT)).await?.first().map(stored::input).transpose()
    }

    /// The first few inputs that have not been settled, in order.
    pub async fn pending_inputs(&self, run_id: RunId) -> Result<Vec<(InputNumber, Input)>, DbError> {
        let select = "SELECT number, body FROM inputs WHERE run_id = $1 AND outcome IS NULL ORDER BY number LIMIT $2";
        each(&self.read(sql!(select, run_id, PAGE)).await?, |row| Ok((row.get("number")?, stored::input(row)?)))
    }
}

impl Tx {
    /// The session's row must be locked, which is what keeps the numbers apart.
    pub(super) async fn insert_input(&mut self, run_id: RunId, name: &str, input: &Input) -> Result<(), DbError> {
        let insert = "INSERT INTO inputs (run_id, number, name, body)
                      SELECT $1, COALESCE(MAX(number), 0) + 1, $2, $3 FROM inputs WHERE run_id = $1";
        self.run(sql!(insert, run_id, name, stored::encode_input(input))).await?;
        self.signal(Signal::Input(run_id));
        Ok(())
    }

    pub(super) async fn settle_input(
        &mut self,
        run_id: RunId,
        number: InputNumber,
        delivery: Delivery,
    ) -> Result<(), DbError> {
        let update = "UPDATE inputs SET outcome = $3 WHERE run_id = $1 AND number = $2";
        self.run(sql!(update, run_id, number, stored::delivery_name(delivery))).await.map(drop)
    }
}
