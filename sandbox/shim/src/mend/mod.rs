//! Where CRIU by itself would get a sandbox wrong. Each is put right, or fails the dump by name.

mod descriptors;
pub mod locks;
pub mod queues;
pub mod remap;
pub mod terminals;
mod tracee;

pub use descriptors::Descriptor;
