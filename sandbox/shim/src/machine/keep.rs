//! Serves a running microVM. However the daemon leaves a cut, the guest runs on and thaws.

use std::{
    cell::RefCell,
    io,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    net::UnixStream,
    sync::Mutex,
    task::{spawn_blocking, spawn_local},
    time::{sleep, timeout},
};
use turnpoint_gateway::Gateway;
use turnpoint_wire::{
    frame,
    init::ToInit,
    machine::{INIT_PORT, Launch, Order},
    shim::{JobOptions, Reply, Request, Step},
};

use super::{Machine, jail::Firecracker};
use crate::{
    Announce, Cgroup, Context, Error, Result,
    commands::Commands,
    jobs::Book,
    link::{self, Link, Orders, Parked, Parking},
    serve::{self, Keeper},
};

const RETRY_AFTER: Duration = Duration::from_millis(50);
/// Of one try at what is tried until it works.
const PATIENCE: Duration = Duration::from_secs(600);

struct Guest {
    pid: u32,
    machine: Arc<Machine>,
    cgroup: Cgroup,
    gateway: Option<Arc<Gateway>>,
    deadline: Duration,
    /// Held for the length of a cut. A microVM starts out parked.
    parked: Mutex<Option<Parked>>,
}

pub fn serve(
    Firecracker { pid, pidfd, machine }: Firecracker,
    cgroup: Cgroup,
    gateway: Option<Arc<Gateway>>,
    book: Book,
    launch: &Launch,
    announce: Announce,
) -> Result<()> {
    serve::until_exit(&pidfd, &cgroup, async {
        let ((link, orders), (parked, parking)) = (Link::new(), link::parked());
        let (book, machine) = (Rc::new(RefCell::new(book)), Arc::new(machine));
        spawn_local(stay_linked(link.clone(), orders, parking, machine.clone(), book.clone()));
        let (deadline, parked) =
            (Duration::from_millis(launch.deadline_ms), Mutex::new(Some(parked)));
        let guest = Guest { pid, machine, cgroup: cgroup.clone(), gateway, deadline, parked };
        let commands = Commands::new(book, link.clone(), link);
        serve::listen(Rc::new(guest), commands, &launch.directory, announce).await
    })
}

/// A snapshot ends every vsock connection. That loses nothing unless init was too silent to park.
async fn stay_linked(
    link: Link,
    mut orders: Orders,
    mut parking: Parking,
    machine: Arc<Machine>,
    book: Rc<RefCell<Book>>,
) {
    let connect = async || {
        let machine = machine.clone();
        let stream =
            spawn_blocking(move || machine.call(INIT_PORT, Instant::now() + PATIENCE)).await??;
        stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream))
    };
    let mut asked_after = None;
    loop {
        let connections = Some(book.borrow().connections);
        if std::mem::replace(&mut asked_after, connections) != connections {
            for (&command, _) in book.borrow().jobs.iter().filter(|(_, job)| job.open) {
                link.send(ToInit::Ask { command });
            }
        }
        if let Err(error) = link.run(&mut orders, parking, &connect, &book).await {
            tracing::debug!(%error, "the link to init broke");
        }
        book.borrow_mut().forget_inputs();
        sleep(RETRY_AFTER).await;
        (_, parking) = link::parked();
    }
}

impl Guest {
    async fn hold(&self, daemon: &mut UnixStream, link: Option<&Link>) -> Result<Reply> {
        let mut from_launch = self.parked.lock().await;
        let _haste = self.cgroup.hasten();
        let parked = match (from_launch.take(), link) {
            (None, Some(link)) => match link.park(self.deadline).await {
                Ok(parked) => Some(parked),
                Err(_) => return Ok(Reply::Silent),
            },
            (parked, _) => parked,
        };
        // Any step, or none, ends it.
        let is_abandoned = frame::send(daemon, &Reply::Done).await.is_err()
            || frame::receive::<Step>(daemon).await.is_err();
        let machine = self.machine.clone();
        let resumed = spawn_blocking(move || machine.let_run(is_abandoned)).await;
        if let Err(error) = resumed.map_err(io::Error::from).flatten() {
            // A sandbox that can never run again is better taken for crashed.
            self.cgroup.kill()?;
            return Err(error).context("resume the microVM");
        }
        let Some(parked) = parked else { return Ok(Reply::Done) };
        let released = spawn_local(release(self.machine.clone(), parked));
        let is_back = matches!(timeout(self.deadline, released).await, Ok(Ok(Ok(()))));
        Ok(if is_back { Reply::Done } else { Reply::Silent })
    }
}

/// Init stays parked until the agent has answered, so this cannot thaw a later cut.
async fn release(machine: Arc<Machine>, parked: Parked) -> Result<()> {
    loop {
        let machine = machine.clone();
        let ask = move || machine.ask::<()>(&Order::<()>::Release, Instant::now() + PATIENCE);
        if let Ok(Ok(Ok(()))) = spawn_blocking(ask).await {
            return parked.resume(PATIENCE).await;
        }
        sleep(RETRY_AFTER).await;
    }
}

impl Keeper for Guest {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn gateway(&self) -> Option<&Arc<Gateway>> {
        self.gateway.as_ref()
    }

    fn admit(&self, options: &mut JobOptions) -> std::result::Result<(), String> {
        // A snapshot can leave nothing out.
        options.restartable = false;
        match options.has_secrets {
            true => Err("a microVM's checkpoints have all of its memory, so they would keep a secret; use a container".into()),
            false => Ok(()),
        }
    }

    async fn answer(
        &self,
        request: Request,
        daemon: &mut UnixStream,
        commands: &Commands,
    ) -> Result<Reply> {
        match request {
            Request::Freeze => self.hold(daemon, Some(&commands.link)).await,
            Request::Hold => self.hold(daemon, None).await,
            _ => Err(Error::new("do that", "it is not for a microVM")),
        }
    }
}
