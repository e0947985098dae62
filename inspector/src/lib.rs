//! Tells what a turn changed in a container.
//!
//! The probes say which inodes were touched, and whether any survivor ran or was reached. A survey
//! of `/proc` adds what a command can alter in a process without waking it. The crate only looks:
//! it changes nothing in a sandbox, and believes nothing that init says.

mod events;
mod hooks;
mod layout;
mod probes;
mod sleepers;
mod stir;
mod survey;
mod sys;
mod tracker;

pub use hooks::Filesystem;
pub use probes::{Error, Inspector, Overload};
pub use sleepers::Waits;
pub use tracker::{Findings, Stillness, Target, Tracker};
