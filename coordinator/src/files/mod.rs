//! The files of a checkpoint, as clients ask for them: listed, read, compared, exported and imported.
//!
//! Each function here serves one request, and nothing in the server acts on its refusals, so they are `Failure`s from
//! the start.

pub mod archive;
pub mod content;
pub mod diff;
pub mod lookup;
