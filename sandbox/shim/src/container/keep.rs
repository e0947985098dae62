//! Serves a running container.

use std::{cell::RefCell, io, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    net::UnixStream,
    sync::Mutex,
    task::spawn_local,
    time::{Instant, sleep},
};
use turnpoint_gateway::Gateway;
use turnpoint_wire::shim::{Launch, Reply, Request};

use super::Container;
use crate::{
    Announce, Error, Result,
    commands::Commands,
    deputy,
    freeze::Freezer,
    jobs::Book,
    link::{self, Link, PATIENCE},
    serve::{self, Keeper},
};

pub fn serve(container: Container, book: Book, launch: &Launch, announce: Announce) -> Result<()> {
    let container = Arc::new(container);
    serve::until_exit(&container.pidfd, &container.cgroup, async {
        let ((link, mut orders), (parked, parking)) = (Link::new(), link::parked());
        let book = Rc::new(RefCell::new(book));
        let talking = link.run(&mut orders, parking, async || connect(&container).await, &book);
        let serving = async {
            let parked = match launch.image {
                Some(_) => Some(parked),
                None => parked.resume(PATIENCE).await.map(|()| None)?,
            };
            let (container, directory) = (container.clone(), launch.directory.clone());
            let freezer = Rc::new(Freezer { container, directory, parked: Mutex::new(parked) });
            let (to_deputy, orders) = Link::new();
            spawn_local(deputy::run(to_deputy.clone(), orders, freezer.clone(), book.clone()));
            let commands = Commands::new(book.clone(), link.clone(), to_deputy);
            serve::listen(freezer, commands, &launch.directory, announce).await
        };
        tokio::select! {
            biased;
            result = talking => result,
            result = serving => result,
        }
    })
}

/// A new init takes a moment to listen.
async fn connect(container: &Container) -> io::Result<UnixStream> {
    let start = Instant::now();
    loop {
        match container.connect_to_init() {
            Ok(stream) => return UnixStream::from_std(stream),
            Err(error) if start.elapsed() > PATIENCE => return Err(error),
            Err(_) => sleep(Duration::from_millis(1)).await,
        }
    }
}

impl Keeper for Freezer {
    fn pid(&self) -> u32 {
        self.container.pid as u32
    }

    fn gateway(&self) -> Option<&Arc<Gateway>> {
        self.container.gateway.as_ref()
    }

    async fn answer(
        &self,
        request: Request,
        daemon: &mut UnixStream,
        commands: &Commands,
    ) -> Result<Reply> {
        match request {
            Request::Relaunch => {
                self.container.tell_widows();
                self.container.mirror_ports()?;
                Ok(commands.relaunch())
            }
            Request::Rename { hostname } => self.container.rename(&hostname).map(|()| Reply::Done),
            Request::Freeze => self.serve(daemon, &commands.link).await,
            _ => Err(Error::new("do that", "it is not for a container")),
        }
    }
}
