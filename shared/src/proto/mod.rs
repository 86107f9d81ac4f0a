//! Code generated from `proto/`.

mod convert;

/// The public API's descriptor set, for reflection and JSON.
pub const PUBLIC_DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cairn.v1.binpb"));

#[allow(clippy::large_enum_variant, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("cairn.v1");
}

pub mod format {
    pub mod v1 {
        tonic::include_proto!("cairn.format.v1");
    }
}

pub mod supervisor {
    pub mod v1 {
        tonic::include_proto!("cairn.supervisor.v1");
    }
}
