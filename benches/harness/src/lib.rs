//! Reads recordings of agents ([`trace`]), makes their calls in a sandbox ([`tools`]), and plays one
//! from start to end ([`replay`]).
//!
//! It is a client of the public API and nothing else. It reads the recording's file, and runs
//! nothing on the host.

pub mod replay;
pub mod tools;
pub mod trace;
