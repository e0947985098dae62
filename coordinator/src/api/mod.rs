//! `turnpoint.v1` on the state directory's socket, with health and reflection.

mod authority;
mod check;
mod effects;
mod oversight;
mod service;
mod streams;
mod view;

use std::{fs, io, os::fd::AsRawFd, path::Path, sync::Arc};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixListener;
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use turnpoint_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, SOCKET_NAME,
    v1::{
        effects_server::EffectsServer, oversight_server::OversightServer,
        turnpoint_server::TurnpointServer,
    },
};

pub(crate) use self::check::order;
use self::{authority::Mended, service::Service};
use crate::{Coordinator, Error, Result};

/// Serves until `stop`. Calls that are under way are dropped, and sandboxes run on.
pub async fn serve(coordinator: Arc<Coordinator>, stop: impl Future<Output = ()>) -> Result<()> {
    let directory = coordinator.engine.store.state.path().to_owned();
    let socket = directory.join(SOCKET_NAME);
    let failed = |cause: &dyn std::error::Error| {
        Error::Failed(format!("cannot serve {}: {cause}", socket.display()))
    };

    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<TurnpointServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let server = tonic::transport::Server::builder()
        .add_service(
            EffectsServer::new(Service(coordinator.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            OversightServer::new(Service(coordinator.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            TurnpointServer::new(Service(coordinator)).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(health)
        .add_service(reflection().build_v1().map_err(|cause| failed(&cause))?)
        .add_service(reflection().build_v1alpha().map_err(|cause| failed(&cause))?);

    let listener = listen(&directory).map_err(|cause| failed(&cause))?;
    let connections = UnixListenerStream::new(listener).map(|accepted| accepted.map(Mended::new));
    tracing::info!(socket = %socket.display(), "ready");
    let served = tokio::select! {
        served = server.serve_with_incoming(connections) => served,
        () = stop => Ok(()),
    };
    let _ = fs::remove_file(&socket);
    served.map_err(|cause| failed(&cause))
}

fn listen(directory: &Path) -> io::Result<UnixListener> {
    // A socket's address holds 107 bytes, so a deep directory is named by its descriptor.
    let directory = fs::File::open(directory)?;
    let address = format!("/proc/self/fd/{}/{SOCKET_NAME}", directory.as_raw_fd());
    // This daemon has the directory's lock, so any socket there is stale.
    let _ = fs::remove_file(&address);
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // The file takes this mode when it is bound, so it is never open to others.
    rustix::fs::fchmod(&socket, 0o600.into())?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(address)?)?;
    rustix::net::listen(&socket, 1024)?;
    UnixListener::from_std(socket.into())
}
