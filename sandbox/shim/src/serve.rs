//! Answers the daemon, until the instance ends.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    rc::Rc,
    sync::Arc,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::{
    io::{AsyncReadExt, Interest, unix::AsyncFd},
    net::{UnixListener, UnixStream},
    task::{LocalSet, spawn_local},
};
use turnpoint_gateway::Gateway;
use turnpoint_wire::{
    frame,
    init::ToInit,
    shim::{JobOptions, Reply, Request, SOCKET_NAME},
};

use crate::{Announce, Cgroup, Context, Error, Result, commands::Commands};

/// What differs between a container and a microVM.
pub trait Keeper: 'static {
    /// On the host.
    fn pid(&self) -> u32;

    fn gateway(&self) -> Option<&Arc<Gateway>>;

    /// Fits a job to the instance, or says why it cannot run there.
    fn admit(&self, _options: &mut JobOptions) -> std::result::Result<(), String> {
        Ok(())
    }

    /// For the requests that are about the instance as a whole.
    async fn answer(
        &self,
        request: Request,
        daemon: &mut UnixStream,
        commands: &Commands,
    ) -> Result<Reply>;
}

struct Shim<K> {
    commands: Commands,
    keeper: Rc<K>,
}

/// Does the work until that process exits, and then kills what is left in the cgroup.
pub fn until_exit(
    process: &OwnedFd,
    cgroup: &Cgroup,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("start a runtime")?;
    let result = LocalSet::new().block_on(&runtime, async {
        // SAFETY: the caller owns the descriptor, which outlives this block.
        let exit =
            unsafe { AsyncFd::register_with_interest(process.as_raw_fd(), Interest::READABLE) };
        let exit = exit.map_err(io::Error::from).context("watch the sandbox")?;
        tokio::select! {
            biased;
            _ = exit.readable() => Ok(()),
            result = work => result,
        }
    });
    // Nothing can use or save an instance that has no shim.
    let killed = cgroup.kill();
    runtime.shutdown_background();
    let _ = rustix::process::wait(rustix::process::WaitOptions::NOHANG);
    result.and(killed)
}

pub async fn listen(
    keeper: Rc<impl Keeper>,
    commands: Commands,
    directory: &Path,
    announce: Announce<'_>,
) -> Result<()> {
    let shim = Rc::new(Shim { commands, keeper });
    // A socket's address is short, and the directory's may not be.
    std::env::set_current_dir(directory).context("enter the instance's directory")?;
    let listener = UnixListener::bind(SOCKET_NAME).context("listen for the daemon")?;
    announce(&shim.running()).context("answer the daemon")?;
    loop {
        match listener.accept().await {
            Ok((daemon, _)) => drop(spawn_local(shim.clone().serve(daemon))),
            Err(_) => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
        }
    }
}

impl<K: Keeper> Shim<K> {
    fn running(&self) -> Reply {
        Reply::Running { init_pid: self.keeper.pid() }
    }

    async fn serve(self: Rc<Self>, mut daemon: UnixStream) {
        // An error here means that the daemon has gone, and wants no answer.
        while let Ok(request) = frame::receive(&mut daemon).await
            && let Ok(reply) = self.answer(request, &mut daemon).await
            && frame::send(&mut daemon, &reply).await.is_ok()
            && matches!(reply, Reply::Ledger(_))
        {}
    }

    /// Returns the last reply, having sent any before it.
    async fn answer(&self, request: Request, daemon: &mut UnixStream) -> io::Result<Reply> {
        let (commands, gateway) = (&self.commands, self.keeper.gateway());
        let or_failed = |result: Result<Reply>| match result {
            Err(Error::Unsaveable(what)) => Reply::Unsaveable(what),
            other => other.unwrap_or_else(|error| Reply::Failed(error.to_string())),
        };
        Ok(match request {
            Request::Watch => {
                frame::send(daemon, &self.running()).await?;
                daemon.read_u8().await.map(|_| Reply::Done)?
            }
            Request::Start { command, spec, mut options } => {
                match self.keeper.admit(&mut options) {
                    Ok(()) => commands.start(command, *spec, options, daemon).await?,
                    Err(why) => Reply::Failed(why),
                }
            }
            Request::Attach { command, offset, follow } => {
                commands.attach(command, offset, follow, daemon).await?
            }
            Request::Wait { command } => commands.wait(command).await,
            Request::Input { command, data, close } => {
                commands.input(command, data, close, daemon).await?
            }
            Request::Signal { command, signal } => {
                commands.order(command, ToInit::Signal { command, signal })
            }
            Request::Resize { command, size } => {
                commands.order(command, ToInit::Resize { command, size })
            }
            Request::LetIn { port } => {
                frame::send(daemon, &Reply::Admitted).await?;
                let outside =
                    daemon.async_io(Interest::READABLE, || receive_descriptor(daemon)).await?;
                if let Some(gateway) = gateway {
                    gateway.let_in(outside.into(), port);
                }
                Reply::Done
            }
            Request::NetworkFailures => {
                let failures = gateway.iter().flat_map(|gateway| gateway.failures());
                Reply::NetworkFailures(failures.map(|it| (it.unix_ms, it.target, it.why)).collect())
            }
            Request::Jobs => commands.list(),
            Request::Ledger { known } => {
                or_failed(commands.book.borrow().ledger(&known).map(Reply::Ledger))
            }
            Request::Relaunch | Request::Rename { .. } | Request::Freeze | Request::Hold => {
                or_failed(self.keeper.answer(request, daemon, commands).await)
            }
        })
    }
}

fn receive_descriptor(daemon: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(daemon, &mut [io::IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or(io::ErrorKind::UnexpectedEof.into())
}
