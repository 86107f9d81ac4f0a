//! What a replica does with runs. To follow one turn from the RPC to the commit, read these in order:
//!
//! 1. [`submission`] checks a request from `api/runs.rs`, and queues it in the database.
//! 2. [`queue`], on any replica, acquires the lease of a session that has a run waiting.
//! 3. [`turn`] prepares a sandbox, runs the harness, captures its files and commits them.
//!
//! The client's stream reads the run's events from the database, so it needs no contact with the replica that does
//! the work.

mod coordinator;
pub mod queue;
pub mod schedule;
pub mod schema;
pub mod submission;
mod turn;

pub use coordinator::Coordinator;
