//! The agent: pid 1 of a microVM's guest. It runs the sandbox's init in a container, as a shim does on
//! the host, and the inspector beside that, out of its commands' reach.

mod boot;
mod cut;
pub mod orders;
mod sandbox;
mod vsock;
mod wake;

use std::{convert::Infallible, fs::File, process::ExitCode};

use rustix::system::{RebootCommand, reboot};
use turnpoint_inspector::{Filesystem, Inspector};
use turnpoint_wire::{
    frame::{self, Message},
    machine::{self, AGENT_PORT, Answer, INIT_PORT},
};

use self::{orders::Order, sandbox::Sandbox, vsock::Listener};
use crate::{Context, Error, Result, activity};

/// The running program, given this one argument, must run [`guest_main`] with no other thread.
pub const GUEST_VERB: &str = "microvm-guest";

pub fn guest_main() -> ExitCode {
    if !rustix::process::getpid().is_init() {
        tracing::error!("this is the agent in a microVM's guest, and runs as pid 1");
        return ExitCode::FAILURE;
    }
    let Err(error) = serve();
    tracing::error!(%error, "the guest stops");
    stop();
    ExitCode::FAILURE
}

/// Firecracker exits when its guest resets.
fn stop() {
    let _ = reboot(RebootCommand::Restart);
}

fn serve() -> Result<Infallible> {
    boot::set_up()?;
    // libcontainer deadlocks beside other threads, so none starts before the sandbox has.
    let (inspector, keep_draining) = Inspector::load_without_a_thread(Filesystem::Btrfs, &[])?;
    let listen = |port| Listener::on(port).context("listen on vsock");
    let (mut unstarted, agent) = (Some((listen(INIT_PORT)?, keep_draining)), listen(AGENT_PORT)?);
    let mut sandbox = None::<Sandbox>;
    loop {
        let Ok(host) = agent.accept() else { continue };
        let Ok(order) = frame::read(&host) else {
            vsock::hang_up(&host);
            continue;
        };
        let order = match order {
            machine::Order::Release => {
                answer(&host, sandbox.as_mut().map_or(Ok(()), Sandbox::release));
                continue;
            }
            machine::Order::Other(order) => order,
        };
        if sandbox.is_some() {
            sandbox::check_disk()?;
        }
        match (order, &mut sandbox) {
            (Order::Wake { unix_ns, seed }, sandbox) => {
                let woken = wake::set_clock(unix_ns).and_then(|()| wake::reseed(seed));
                answer(&host, woken.and_then(|()| sandbox.as_mut().map_or(Ok(()), Sandbox::wake)));
            }
            (Order::Start(setup), None) if unstarted.is_some() => {
                let Some((init_port, keep_draining)) = unstarted.take() else { continue };
                let started = Sandbox::start(&setup, &inspector, init_port);
                std::thread::spawn(keep_draining);
                answer(&host, started.map(|started| sandbox = Some(started)));
            }
            (Order::IsStill(parent), Some(sandbox)) => answer(&host, sandbox.is_still(parent)),
            (Order::Freeze(question), Some(sandbox)) => answer(&host, sandbox.freeze(&question)),
            (Order::Seal { snapshot, with_memory }, Some(sandbox)) => {
                answer(&host, sandbox.seal(snapshot, with_memory));
            }
            (Order::Thaw(saved), Some(sandbox)) => answer(&host, sandbox.thaw(saved)),
            (Order::List, Some(sandbox)) => answer(&host, sandbox.list()),
            (Order::Preview(question), Some(sandbox)) => answer(&host, sandbox.preview(&question)),
            (Order::Fingerprint, Some(sandbox)) => answer(&host, sandbox.fingerprint()),
            (Order::OomKills, _) => {
                answer(
                    &host,
                    activity::oom_kills_in("/proc/vmstat".as_ref()).context("count its kills"),
                );
            }
            _ => answer::<()>(&host, Err(out_of_turn())),
        }
    }
}

/// The host may have stopped waiting.
fn answer<T: Message>(host: &File, result: Result<T>) {
    let encoded = frame::encode(&Answer(result.map_err(|error| error.to_string())));
    let encoded = encoded.or_else(|error| frame::encode(&Answer::<T>(Err(error.to_string()))));
    let _ = encoded.and_then(|bytes| std::io::Write::write_all(&mut { host }, &bytes));
    vsock::hang_up(host);
}

fn out_of_turn() -> Error {
    Error::Shim("an order came out of turn".into())
}
