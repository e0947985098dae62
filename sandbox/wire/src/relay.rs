//! Between the daemon and the relay: a job in a sandbox that holds an agent's connections to its model,
//! so that they are in the checkpoint. They talk over its standard streams, and it is untrusted.

use serde::{Deserialize, Serialize};

use crate::{ByteBuf, frame::Message};

/// Given this, init is the relay.
pub const ARGUMENT: &str = "relay";
pub const COMMAND: [&str; 2] = ["/dev/init", ARGUMENT];
/// On the sandbox's loopback.
pub const ADDRESS: &str = "127.0.0.1:28138";
pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_BODY_BYTES: usize = 64 << 20;
pub const MAX_HEADERS: usize = 128;
pub const MAX_PIECE_BYTES: usize = 256 << 10;

/// A number names one connection. Its reply is `Head`, any `Body`, and `End`.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToRelay {
    /// From a daemon that is new to it, and may have come in mid-frame. It writes this mark as it is,
    /// and then an `Asked` for each call that has not ended.
    Resume {
        mark: [u8; 16],
    },
    /// It ends with the blank line, and says that the body is chunked.
    Head {
        number: u64,
        call: String,
        head: ByteBuf,
    },
    Body {
        number: u64,
        offset: u64,
        data: ByteBuf,
    },
    /// If it is not whole, the connection is broken off.
    End {
        number: u64,
        is_whole: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRelay {
    Asked {
        number: u64,
        head: ByteBuf,
        body: ByteBuf,
        /// The call whose reply it has begun to pass on, and how much of that one's body.
        progress: Option<(String, u64)>,
    },
    HungUp {
        number: u64,
    },
}

impl Message for ToRelay {
    const MAX_BYTES: usize = 8 * MAX_PIECE_BYTES;
}

impl Message for FromRelay {
    const MAX_BYTES: usize = MAX_BODY_BYTES + 2 * MAX_HEAD_BYTES;
}
