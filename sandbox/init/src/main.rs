//! Pid 1 of a sandbox: runs commands, holds their streams and terminals, and reaps.
//!
//! It is static, so it works in any root tree, and has one thread, so it may run any code after a
//! fork. It keeps nothing that outlasts its commands: with none alive, a fresh init is as good.
//! A second copy, the deputy, does the same for restartable jobs. A third may be the [`relay`].

mod child;
mod job;
mod relay;
mod serve;
mod session;
mod spawn;
mod transfer;
mod user;
mod wipe;

use std::{
    fs::File,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use rustix::{process, stdio, thread};
use turnpoint_wire::init::{DEPUTY_ARGUMENT, SOCKET_NAME};

fn main() -> io::Result<()> {
    if std::env::args_os().nth(1).is_some_and(|word| word == turnpoint_wire::relay::ARGUMENT) {
        return relay::run();
    }
    let is_deputy = std::env::args_os().nth(1).is_some_and(|word| word == DEPUTY_ARGUMENT);
    if !is_deputy && !process::getpid().is_init() {
        return Err(io::Error::other("this is the init of a Turnpoint sandbox, and runs as pid 1"));
    }
    // Init keeps a capability that no command can have, so the sandbox's root can neither trace it
    // nor open its memory or descriptors, even while it is dumpable for CRIU.
    thread::remove_capability_from_bounding_set(thread::CapabilitySet::WAKE_ALARM)?;
    let shim = is_deputy.then(|| stdio::stdin().try_clone_to_owned()).transpose()?;
    // What it inherited belongs to mounts outside the sandbox, which a dump would refuse.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    stdio::dup2_stdin(&null)?;
    stdio::dup2_stdout(&null)?;
    stdio::dup2_stderr(&null)?;
    drop(null);

    if let Some(shim) = shim {
        process::set_child_subreaper(Some(process::getpid()))?;
        process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
        return serve::Init::new()?.converse(&shim.into(), None);
    }
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(SOCKET_NAME)?)?;
    serve::Init::new()?.run(&listener)
}
