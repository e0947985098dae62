//! Reads recordings of agents ([`trace`]) and plays them in a sandbox ([`replay`]).
//!
//! It is a client of the public API and nothing else. It reads the recording's file, and runs
//! nothing on the host.

pub mod replay;
pub mod trace;
