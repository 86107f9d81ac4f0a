//! A client of Cairn's public API. It depends on no other part of Cairn.
//!
//! A [`Connection`] says where the server is, and opens a [`Client`] with a stub for each service. A [`Follower`]
//! streams one run to its end, and reconnects whenever the connection is lost.

#![forbid(unsafe_code)]

mod client;
mod connection;
mod error;
mod follower;
mod retry;

pub use client::{Client, PAGE_SIZE, pages, required};
pub use connection::{ClientCertificate, Connection, Transport};
pub use error::{Error, Result};
pub use follower::{Follower, Item, new_id};
pub use retry::Retry;

/// The messages and stubs that are generated from `proto/cairn/v1`.
#[allow(clippy::large_enum_variant, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("cairn.v1");

    /// Describes these messages, for turning them into JSON.
    pub const DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cairn.v1.binpb"));
}
