//! Between the shim and init. All that init says is untrusted.

use serde::{Deserialize, Serialize};

use crate::{ByteBuf, frame::Message};

/// Init's abstract Unix socket, in the sandbox's network namespace.
pub const SOCKET_NAME: &[u8] = b"turnpoint-init";
/// Given this, init is a deputy: it is not pid 1, and talks to the shim on its standard input.
pub const DEPUTY_ARGUMENT: &str = "deputy";
pub const VERSION: u32 = 1;
pub const MAX_SESSION_BYTES: usize = 1 << 20;
/// A secret that is shorter is not looked for in other text, which would have it by chance.
pub const MIN_SOUGHT_BYTES: usize = 6;

/// How an upload or download says why it failed. Its standard error has the words.
pub mod transfer_code {
    pub const REFUSED: i32 = 1;
    pub const NOT_FOUND: i32 = 2;
    pub const NO_SPACE: i32 = 3;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToInit {
    Start {
        command: u64,
        spec: Command,
        session_record: ByteBuf,
    },
    /// Answered by `InputTaken` with the same token.
    Input {
        command: u64,
        token: u64,
        data: ByteBuf,
        close: bool,
    },
    Signal {
        command: u64,
        signal: i32,
    },
    Resize {
        command: u64,
        size: TerminalSize,
    },
    /// Stop or go on reading a command's output. A new connection starts with none paused.
    Pause {
        command: u64,
        paused: bool,
    },
    /// Report all that is pending, hang up, and wait for a new connection. A dump then finds no
    /// socket that leads out of the sandbox, and no message half sent.
    Park,
    /// Answered by `Closed` if init has no such command, as when a connection broke with news of it.
    Ask {
        command: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromInit {
    Hello {
        version: u32,
    },
    Output {
        command: u64,
        stream: Stream,
        data: ByteBuf,
    },
    InputTaken {
        token: u64,
        accepted: bool,
    },
    /// Follows all that the command wrote before it exited.
    Exited {
        command: u64,
        code: i32,
        signal: Option<i32>,
        session_record: Option<ByteBuf>,
    },
    /// It has exited, and nothing holds its output any more.
    Closed {
        command: u64,
    },
}

impl Message for ToInit {
    const MAX_BYTES: usize = 8 << 20;
}

impl Message for FromInit {
    const MAX_BYTES: usize = 2 * MAX_SESSION_BYTES;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    pub directory: Option<String>,
    pub environment: Vec<(String, String)>,
    pub user: Option<String>,
    pub terminal: Option<TerminalSize>,
    pub open_input: bool,
    pub secrets: Secrets,
    /// The sandbox's own variables and directory. Those above come first, and so do a session's.
    pub base_environment: Vec<(String, String)>,
    pub base_directory: Option<String>,
}

impl Command {
    pub fn new(program: Program) -> Self {
        Self {
            program,
            directory: None,
            environment: Vec::new(),
            user: None,
            terminal: None,
            open_input: false,
            secrets: Secrets::default(),
            base_environment: Vec::new(),
            base_directory: None,
        }
    }
}

/// Variables that are for one command alone, and are never stored or shown.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets(pub Vec<(String, String)>);

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    Argv(Vec<ByteBuf>),
    /// In a shell that loads the session's record first, and saves it afterwards.
    InSession(Vec<ByteBuf>),
    /// Writes its input to a file.
    Upload {
        path: String,
        mode: Option<u32>,
    },
    /// Writes a file to its output.
    Download {
        path: String,
    },
    /// Unpacks the tar archive in its input, as `cp -r` would copy its top to `path`.
    Unpack {
        path: String,
    },
    /// Writes a file or a folder to its output, as a tar archive.
    Pack {
        path: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}
