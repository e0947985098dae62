//! The `turnpoint.v1` API: its generated types, its limits, and how a client reaches a daemon.

mod connect;
mod reasons;
mod roster;

pub use connect::{
    Address, Bookkeeper, Client, ConnectError, Doorkeeper, Exporter, Link, Mover, Overseer,
    SOCKET_NAME, connect, endpoint, link,
};
pub use reasons::{is_away, is_disconnect, reason};

pub mod v1 {
    #![allow(clippy::allow_attributes_without_reason, reason = "generated code")]
    tonic::include_proto!("turnpoint.v1");
}

/// The encoded `FileDescriptorSet`, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The most state that an agent may give to `EndTurn`.
pub const MAX_AGENT_STATE_BYTES: usize = 64 << 20;
/// The largest message either way: an agent's state, and room for the fields around it.
pub const MAX_MESSAGE_BYTES: usize = MAX_AGENT_STATE_BYTES + (1 << 20);
/// The most data in one message of `WriteInput` or `Upload`, and the most state in a `Restore`'s answer.
pub const MAX_CHUNK_BYTES: usize = 1 << 20;
/// The trailer that names an error's kind for programs.
pub const REASON_KEY: &str = "turnpoint-reason";
/// The header in which the operator names a tenant.
pub const TENANT_KEY: &str = "turnpoint-tenant";
/// With this header, a sandbox that another host has is not found.
pub const LOCAL_KEY: &str = "turnpoint-local";
/// The agent whose turns are ended by those that run inside a sandbox.
pub const INSIDE_AGENT: &str = "inside";
