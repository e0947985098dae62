//! The daemon's end of the protocol with a shim. A shim lives exactly as long as its instance, so a
//! broken connection means that the sandbox has crashed.

use std::{
    fs::{self, File},
    io,
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::Stdio,
    sync::Arc,
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::io::{BufReader, Interest};
use turnpoint_shim::Cgroup;
use turnpoint_wire::{
    frame::{self, Message},
    shim::{Reply, Request, SOCKET_NAME},
};

use crate::{Context, Error, Result};

/// The running program, given this one argument, must run `turnpoint_shim::main`.
pub const SHIM_VERB: &str = "shim";
/// And given this one, `turnpoint_shim::machine_main`.
pub const MACHINE_SHIM_VERB: &str = "microvm-shim";

/// Holds its instance's directory, whose path may be too long for a socket's address.
#[derive(Clone)]
pub struct Shim(Arc<File>);

/// The replies to one request. Dropping it hangs up.
pub struct Replies(BufReader<tokio::net::UnixStream>);

/// A conversation in which each message has one reply, and which blocks.
pub(crate) struct Dialogue(pub UnixStream);

impl Shim {
    pub(crate) fn in_directory(directory: &Path) -> Result<Self> {
        Ok(Self(Arc::new(File::open(directory).map_err(broken)?)))
    }

    fn address(&self) -> String {
        format!("/proc/self/fd/{}/{SOCKET_NAME}", self.0.as_raw_fd())
    }

    pub async fn request(&self, request: &Request) -> Result<Replies> {
        let mut stream = tokio::net::UnixStream::connect(self.address()).await.map_err(broken)?;
        frame::send(&mut stream, request).await.map_err(broken)?;
        Ok(Replies(BufReader::new(stream)))
    }

    /// Gives the gateway a connection from outside, which then outlives this daemon.
    pub async fn let_in(&self, outside: impl AsFd, port: u16) -> Result<()> {
        let mut replies = self.request(&Request::LetIn { port }).await?;
        replies.next().await?;
        let (shim, descriptors) = (replies.0.get_ref(), [outside.as_fd()]);
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(sendmsg(shim, &[io::IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        shim.async_io(Interest::WRITABLE, send).await.map_err(broken)?;
        replies.next().await.map(drop)
    }

    /// Returns when the instance has ended.
    pub async fn ended(&self) {
        loop {
            let watched = async {
                let mut replies = self.request(&Request::Watch).await?;
                replies.next().await?;
                replies.next().await
            };
            if let Err(Error::Gone) = watched.await {
                return;
            }
            // The daemon is short of something, which says nothing about the sandbox.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }

    /// On the host: of a container's init, or of a microVM's Firecracker.
    pub(crate) fn pid(&self) -> Result<u32> {
        match self.dial()?.ask(&Request::Watch)? {
            Reply::Running { init_pid } => Ok(init_pid),
            other => Err(Error::unexpected(&other)),
        }
    }

    /// The sandbox stays frozen until the dialogue is told to thaw, or is dropped.
    pub(crate) fn freeze(&self) -> Result<Dialogue> {
        let mut frozen = self.dial()?;
        frozen.ask(&Request::Freeze).map(|_| frozen)
    }

    pub(crate) fn dial(&self) -> Result<Dialogue> {
        UnixStream::connect(self.address()).map(Dialogue).map_err(broken)
    }
}

impl Replies {
    /// Not safe to cancel and call again.
    pub async fn next(&mut self) -> Result<Reply> {
        accept(frame::receive(&mut self.0).await)
    }
}

impl Dialogue {
    /// Starts a shim, and gives it its first orders.
    pub fn spawn(
        verb: &str,
        directory: &Path,
        cgroup: &str,
        orders: &impl Message,
    ) -> Result<Self> {
        // Were the shim to make it, that might be after a failed launch had been cleaned up.
        fs::create_dir_all(Cgroup::named(cgroup)?.restartable().path()).context("make a cgroup")?;
        let (ours, theirs) = UnixStream::pair().context("start a shim")?;
        let log = File::create(directory.join("shim.log")).context("start a shim")?;
        // Tokio reaps a child whose handle was dropped.
        tokio::process::Command::new("/proc/self/exe")
            .arg0("turnpoint")
            .arg(verb)
            .env_clear()
            .envs(
                std::env::vars_os().filter(|it| it.0 == "SSL_CERT_FILE" || it.0 == "SSL_CERT_DIR"),
            )
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .context("start a shim")?;
        let mut shim = Self(ours);
        shim.say(orders)?;
        Ok(shim)
    }

    /// A shim that still lacks some of its orders gives up.
    pub fn launched(mut self) -> Result<()> {
        let _ = self.0.shutdown(Shutdown::Write);
        match self.hear() {
            Err(Error::Gone) => Err(Error::Shim(
                "the sandbox ended as it started; is its memory limit too low?".into(),
            )),
            other => other.map(drop),
        }
    }

    pub fn ask(&mut self, message: &impl Message) -> Result<Reply> {
        self.say(message)?;
        self.hear()
    }

    pub fn say(&mut self, message: &impl Message) -> Result<()> {
        frame::write(&self.0, message).map_err(broken)
    }

    pub fn hear(&mut self) -> Result<Reply> {
        accept(frame::read(&self.0))
    }
}

impl Error {
    pub fn unexpected(reply: &Reply) -> Self {
        Self::Shim(format!("the shim gave an answer out of turn: {:.80}", format!("{reply:?}")))
    }
}

fn accept(reply: io::Result<Reply>) -> Result<Reply> {
    match reply.map_err(broken)? {
        Reply::Failed(why) => Err(Error::Shim(why)),
        Reply::Unsaveable(what) => Err(Error::Unsaveable(what)),
        Reply::Silent => Err(Error::Silent),
        reply => Ok(reply),
    }
}

fn broken(cause: io::Error) -> Error {
    use io::ErrorKind::*;
    match cause.kind() {
        NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => Error::Gone,
        _ => Error::Io { action: "talk to the sandbox's shim".into(), cause },
    }
}
