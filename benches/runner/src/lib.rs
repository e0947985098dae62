//! What `turnpoint bench` does: reads a [`Workload`], [`run`]s its jobs, keeps their [`Results`], and
//! makes a [`Report`] of them.
//!
//! It starts a daemon of its own, which it may kill, and is a client of that daemon's API. Only the
//! stock baseline works on the host itself, with runc and btrfs's tools. Errors are for people to read.

pub mod engine;
mod hosts;
mod job;
mod plan;
mod report;
mod results;
mod rig;
mod run;
mod workload;

pub use report::{Report, Simulation, Table};
pub use results::Results;
pub use rig::Tools;
pub use run::{Progress, run};
pub use workload::Workload;
