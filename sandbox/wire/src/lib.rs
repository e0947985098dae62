//! What the daemon, the shim and init say to each other, over any byte stream.
//!
//! ```text
//! daemon ── [`shim`] ──► shim ── [`init`] ──► init
//! ```
//!
//! An init lives on in process images, and a shim outlives the daemon that started it. So an enum
//! here may gain variants at its end, and nothing else about a message may change.

pub mod frame;
pub mod init;
pub mod machine;
pub mod relay;
pub mod shim;
pub mod user;

pub use serde_bytes::ByteBuf;
