//! The files of a checkpoint, as clients ask for them: listed, read, compared, exported and imported.
//!
//! These functions return the client-facing `Failure` and have no error type of their own, because no caller in the
//! server acts on their errors.

pub mod archive;
pub mod changes;
pub mod content;
pub mod diff;
pub mod environment;
mod git;
pub mod lookup;
