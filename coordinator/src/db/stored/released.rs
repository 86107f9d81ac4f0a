//! Checks the stored form against what a release wrote: each row must decode, and encode again to the same bytes.

use std::path::Path;

use super::*;
use crate::config::Config;
use crate::db::{Database, sql};

/// The rows that `select` finds in the release's SQLite fixtures. There is at least one.
async fn released(select: &'static str) -> Vec<Row> {
    let mut rows = Vec::new();
    for fixture in ["v1/data/cairn.db", "v1-unfinished/sqlite/data/cairn.db"] {
        let folder = tempfile::tempdir().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(fixture);
        std::fs::copy(source, folder.path().join("cairn.db")).unwrap();
        let db = Database::open(&Config::parse("data_dir = '.'", folder.path()).unwrap()).await.unwrap();
        rows.extend(db.read(sql!(select)).await.unwrap());
    }
    assert!(!rows.is_empty(), "the fixtures have nothing for {select}");
    rows
}

fn bytes(row: &Row, column: &str) -> Vec<u8> {
    row.get(column).unwrap()
}

#[tokio::test]
async fn an_agent_survives_being_stored() {
    for row in released("SELECT agent FROM submissions").await {
        assert_eq!(agent(&row).unwrap().json, row.get::<String>("agent").unwrap());
    }
}

#[tokio::test]
async fn runs_are_stored_as_the_release_stored_them() {
    let mut seen = Vec::new();
    for row in released("SELECT * FROM runs").await {
        let run = run(&row).unwrap();
        assert_eq!(encode_run(&run), bytes(&row, "summary"), "{run:?}");
        seen.push(run.state.status());
    }
    assert!([RunStatus::Queued, RunStatus::Running, RunStatus::Completed].iter().all(|status| seen.contains(status)));
}

#[tokio::test]
async fn a_submission_that_the_release_took_is_recognised_when_it_is_sent_again() {
    // A schedule's runs have random ids, so nobody can send those again.
    for row in released("SELECT * FROM submissions WHERE run_id NOT IN (SELECT run_id FROM firings)").await {
        let encoded = encode_submission(&submission(&row).unwrap());
        assert_eq!(submission_digest(&encoded), bytes(&row, "digest"));
        assert_eq!(encoded, bytes(&row, "body"));
    }
}

#[tokio::test]
async fn checkpoints_and_schedules_are_stored_as_the_release_stored_them() {
    for row in released("SELECT summary, FALSE AS expired FROM checkpoints").await {
        assert_eq!(encode_checkpoint(&checkpoint(&row).unwrap()), bytes(&row, "summary"));
    }
    for row in released("SELECT *, 0 AS now FROM schedules").await {
        assert_eq!(encode_schedule(&schedule(&row).unwrap()), bytes(&row, "body"));
    }
}

#[tokio::test]
async fn a_checkpoint_whose_origin_a_later_release_added_is_passed_on_unchanged() {
    for row in released("SELECT summary FROM checkpoints").await {
        let later = v1::Checkpoint { origin: 99, ..message(&row, "summary").unwrap() };
        assert_eq!(v1::Checkpoint::from(&CheckpointSummary::try_from(later.clone()).unwrap()), later);
    }
}
