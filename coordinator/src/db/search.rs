//! Finds runs across sessions, newest first. Each kind of filter has an index that gives them in that order.

use std::collections::BTreeMap;

use cairn_shared::limits::KIB;
use sha2::{Digest, Sha256};

use super::activity::activity;
use super::removal::IS_NOT_REMOVED;
use super::runs::COLUMNS;
use super::{Database, Query, Tx, each, sql, stored};
use crate::db::DbError;
use crate::model::{Build, Excerpt, Name, Run, RunFilter, RunStatus};
use crate::support::time::Millis;

/// A larger last event is not read just to say what a run is doing.
const MAX_EVENT_BYTES: usize = 16 * KIB;

/// When a run was submitted, and its id.
pub type SearchKey = (Millis, i64);

pub struct FoundRun {
    pub key: SearchKey,
    pub run: Run,
    pub owner: Name,
    pub session_title: String,
    /// What an unfinished run is doing or waiting for.
    pub activity: String,
}

impl Database {
    /// At most `limit` runs, and only as many as fit in about `bytes`. `running_limit` is `limits.running_per_owner`.
    pub async fn search_runs(
        &self,
        filter: &RunFilter,
        before: SearchKey,
        (limit, bytes): (usize, usize),
        running_limit: Option<u32>,
    ) -> Result<Vec<FoundRun>, DbError> {
        let mut query = sql!("");
        query.text = matching(&mut query, filter, before, limit).into();
        self.describe_runs(query, bytes, running_limit).await
    }

    /// The runs that `query` selects as `found`, for as long as its column `size` adds up to less than `bytes`.
    pub(super) async fn describe_runs(
        &self,
        mut query: Query,
        bytes: usize,
        running_limit: Option<u32>,
    ) -> Result<Vec<FoundRun>, DbError> {
        let matches = std::mem::take(&mut query.text);
        query.text = format!(
            "SELECT {COLUMNS}, owner, created_at,
                 COALESCE((SELECT title FROM session_titles t WHERE t.session_id = runs.session_id), '') AS title,
                 CASE WHEN state = 'running' THEN (SELECT body FROM events e WHERE e.run_id = runs.id
                     AND sequence = last_event AND LENGTH(body) <= {MAX_EVENT_BYTES}) END AS event,
                 CASE WHEN state = 'running' THEN (SELECT MIN(q.name) FROM requests q JOIN waits w ON w.run_id = q.run_id
                     WHERE q.run_id = runs.id AND NOT is_settled) END AS request,
                 CASE WHEN state = 'queued' THEN (SELECT r.name FROM runs r WHERE r.session_id = runs.session_id
                     AND r.state IN ('queued', 'running') AND r.position < runs.position ORDER BY r.position LIMIT 1)
                     END AS behind,
                 CASE WHEN state = 'queued' AND {} THEN {} END AS owners_turns
             FROM (SELECT found, SUM(size) OVER (ORDER BY at DESC, found DESC) - size AS earlier FROM ({matches}) AS page
             ) AS sized JOIN runs ON id = found WHERE earlier < {} ORDER BY created_at DESC, id DESC",
            query.bind(running_limit.is_some()),
            super::fairness::count_running("runs.owner"),
            query.bind(bytes),
        )
        .into();
        each(&self.read(query).await?, |row| {
            let run = stored::run(row)?;
            Ok(FoundRun {
                key: (row.get("created_at")?, run.id.0),
                owner: row.name("owner")?,
                session_title: row.get("title")?,
                activity: activity(&run, row, running_limit)?,
                run,
            })
        })
    }
}

impl Tx {
    /// Makes a run findable by its agent and its metadata, and gives its session a title if that has none.
    pub(super) async fn label_run(&mut self, run: &Run) -> Result<(), DbError> {
        let insert = "INSERT INTO run_labels (run_id, digest, owner, created_at)
                      SELECT id, $2, owner, created_at FROM runs WHERE id = $1 {keep} ON CONFLICT DO NOTHING";
        for label in labels(Some(&run.agent), &run.metadata) {
            self.run(sql!(insert, run.id, label)).await?;
        }
        if run.position.0 == 1 {
            let insert = "INSERT INTO session_titles (session_id, title) VALUES ($1, $2) ON CONFLICT DO NOTHING";
            self.run(sql!(insert, run.session_id, Excerpt::headline(&run.prompt.text))).await?;
        }
        Ok(())
    }
}

/// The agent's comes last, since it is the one that the most runs have.
fn labels(agent: Option<&Name>, metadata: &BTreeMap<String, String>) -> Vec<Vec<u8>> {
    let pairs = metadata.iter().map(|(key, value)| format!("{}:{key}{value}", key.len()));
    pairs.chain(agent.map(|agent| agent.within("agents"))).map(|label| Sha256::digest(label)[..16].to_vec()).collect()
}

/// A query for the newest `limit` matches, with the columns `found`, `at` and `size`. It asks for each status apart,
/// since each has its own best index.
fn matching(query: &mut Query, filter: &RunFilter, before: SearchKey, limit: usize) -> String {
    let (at, id) = filter.until.map_or(before, |until| before.min((until, i64::MAX)));
    let [at, id, since] = [at, id, filter.since.unwrap_or(0)].map(|value| query.bind(value));
    let (limit, builder) = (query.bind(limit), query.bind(&Build::owner()));
    let owner = filter.owner.as_ref().map(|owner| query.bind(owner));
    let guest = filter.guest.as_ref().map(|guest| query.bind(guest));
    let labels: Vec<_> = labels(filter.agent.as_ref(), &filter.metadata).into_iter().map(|it| query.bind(it)).collect();

    let of_status = |status: Option<RunStatus>| {
        let is_unfinished = matches!(status, Some(RunStatus::Queued | RunStatus::Running));
        // Nearly all runs complete, so any other status narrows a search better than a label is sure to.
        let leading = labels.first().filter(|_| status.is_none_or(|status| status == RunStatus::Completed));
        let (from, [time, run, whose]) = match leading {
            // The sum keeps the planner from beginning with the runs.
            Some(label) => (
                format!("run_labels l JOIN runs ON runs.id = l.run_id + 0 AND l.digest = {label}"),
                ["l.created_at", "l.run_id", "l.owner"],
            ),
            // Unfinished runs are few, so all are read. These expressions keep the planner from the indexes by time.
            None if is_unfinished => ("runs".to_owned(), ["runs.created_at + 0", "runs.id", "runs.owner || ''"]),
            None => ("runs".to_owned(), ["runs.created_at", "runs.id", "runs.owner"]),
        };
        let mut conditions = vec![format!("({time}, {run}) < ({at}, {id}) AND {time} >= {since}")];
        conditions.push(format!("runs.owner <> {builder} AND {IS_NOT_REMOVED}"));
        conditions.extend(owner.iter().map(|owner| format!("{whose} = {owner}")));
        conditions.extend(
            guest.iter().map(|it| format!("runs.session_id IN (SELECT session_id FROM shares WHERE guest = {it})")),
        );
        // Unlike `EXISTS`, this cannot become a join, which the planner might begin with a label that every run has.
        let others = labels.iter().skip(leading.iter().len());
        conditions.extend(
            others.map(|it| format!("1 = (SELECT 1 FROM run_labels WHERE run_id = runs.id AND digest = {it})")),
        );
        // SQLite uses a partial index only if the query repeats its condition.
        conditions.extend(status.map(|status| match status {
            RunStatus::Completed => "state = 'completed'".to_owned(),
            _ if is_unfinished => format!("state IN ('queued', 'running') AND state = '{}'", status.name()),
            _ => format!("state IN ('failed', 'cancelled') AND state = '{}'", status.name()),
        }));
        format!(
            "SELECT * FROM (SELECT {run} AS found, {time} AS at, LENGTH(summary) AS size FROM {from} WHERE {}
             ORDER BY {time} DESC, {run} DESC LIMIT {limit}) AS part",
            conditions.join(" AND ")
        )
    };
    let wanted = RunStatus::ALL.into_iter().filter(|status| filter.statuses.contains(status));
    let parts: Vec<_> = wanted.map(Some).chain(filter.statuses.is_empty().then_some(None)).map(of_status).collect();
    format!("{} ORDER BY at DESC, found DESC LIMIT {limit}", parts.join(" UNION ALL "))
}
