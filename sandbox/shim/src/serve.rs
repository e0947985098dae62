//! Answers the daemon, until init exits.

use std::{
    cell::RefCell,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
    rc::Rc,
    sync::Arc,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::{
    io::{AsyncReadExt, Interest, unix::AsyncFd},
    net::{UnixListener, UnixStream},
    sync::Mutex,
    task::{LocalSet, spawn_local},
};
use turnpoint_wire::{
    frame,
    init::ToInit,
    shim::{Launch, Reply, Request, SOCKET_NAME},
};

use crate::{
    Context, Error, Result,
    commands::Commands,
    container::Container,
    deputy,
    freeze::Freezer,
    jobs::Book,
    link::{self, Link},
};

struct Shim {
    commands: Commands,
    freezer: Rc<Freezer>,
}

pub fn run(
    container: Container,
    book: Book,
    launch: &Launch,
    announce: impl FnOnce(&Reply) -> io::Result<()>,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("start a runtime")?;
    let container = Arc::new(container);
    let init = container.pidfd.as_raw_fd();
    let result = LocalSet::new().block_on(&runtime, async {
        // SAFETY: `container` owns the descriptor, and outlives this block.
        let init = unsafe { AsyncFd::register_with_interest(init, Interest::READABLE) };
        let init = init.map_err(io::Error::from).context("watch init")?;
        let ((link, orders), (parked, parking)) = (Link::new(), link::parked());
        let book = Rc::new(RefCell::new(book));
        let talking = link.clone().run(orders, parking, container.clone(), book.clone());
        let serving = async {
            let parked = match launch.image {
                Some(_) => Some(parked),
                None => parked.resume().await.map(|()| None)?,
            };
            let (container, directory) = (container.clone(), launch.directory.clone());
            let freezer = Rc::new(Freezer { container, directory, parked: Mutex::new(parked) });
            let (to_deputy, orders) = Link::new();
            spawn_local(deputy::run(to_deputy.clone(), orders, freezer.clone(), book.clone()));
            let shim = Rc::new(Shim { commands: Commands::new(book, link, to_deputy), freezer });
            // A socket's address is short, and the directory's may not be.
            std::env::set_current_dir(&launch.directory)
                .context("enter the instance's directory")?;
            let listener = UnixListener::bind(SOCKET_NAME).context("listen for the daemon")?;
            announce(&shim.running()).context("answer the daemon")?;
            loop {
                match listener.accept().await {
                    Ok((daemon, _)) => drop(spawn_local(shim.clone().serve(daemon))),
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
                }
            }
        };
        tokio::select! {
            biased;
            _ = init.readable() => Ok(()),
            result = talking => result,
            result = serving => result,
        }
    });
    // Nothing can use or save a container that has no shim.
    let killed = container.cgroup.kill();
    runtime.shutdown_background();
    let _ = rustix::process::wait(rustix::process::WaitOptions::NOHANG);
    result.and(killed)
}

impl Shim {
    fn running(&self) -> Reply {
        Reply::Running { init_pid: self.freezer.container.pid as u32 }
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
        let (commands, gateway) = (&self.commands, &self.freezer.container.gateway);
        let or_failed = |result: Result<Reply>| match result {
            Err(Error::Unsaveable(what)) => Reply::Unsaveable(what),
            other => other.unwrap_or_else(|error| Reply::Failed(error.to_string())),
        };
        Ok(match request {
            Request::Watch => {
                frame::send(daemon, &self.running()).await?;
                daemon.read_u8().await.map(|_| Reply::Done)?
            }
            Request::Start { command, spec, options } => {
                commands.start(command, *spec, options, daemon).await?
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
            Request::Relaunch => {
                self.freezer.container.tell_widows();
                commands.relaunch()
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
            Request::Rename { hostname } => {
                or_failed(self.freezer.container.rename(&hostname).map(|()| Reply::Done))
            }
            Request::Jobs => commands.list(),
            Request::Ledger { known } => {
                or_failed(commands.book.borrow().ledger(&known).map(Reply::Ledger))
            }
            Request::Freeze => or_failed(self.freezer.serve(daemon, &commands.link).await),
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
