//! Turns a tar archive into a checkpoint, and a checkpoint into a tar archive.

mod batcher;
mod compression;
mod export;
mod import;
mod limits;
mod tree;

pub use export::Export;
pub use import::{Imported, import};
pub use limits::ImportLimits;
