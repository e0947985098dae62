//! `turnpoint.v1` on the state directory's socket and on TCP, with health and reflection; and on TCP the
//! page and the metrics.

mod authority;
mod check;
mod effects;
mod exports;
mod fleet;
mod follow;
mod forward;
mod observed;
mod oversight;
mod page;
mod router;
mod service;
mod streams;
mod tokens;
mod view;

use std::{
    fs, io,
    net::SocketAddr,
    os::{
        fd::AsRawFd,
        unix::fs::{PermissionsExt, chown},
    },
    path::Path,
    sync::Arc,
    time::Duration,
};

pub use observed::Observations;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixListener;
use turnpoint_proto::SOCKET_NAME;

pub(crate) use self::check::{DEFAULT_PIDS, blueprint, order};
use self::{
    authority::Mended,
    router::{Door, Router},
};
use crate::{
    Coordinator, Error, Result,
    listener::{Listener, Tls},
};

/// The ways in.
pub struct Doors {
    /// Its members may use the socket, as root may.
    pub group: Option<u32>,
    pub listen: Option<SocketAddr>,
    pub tls: Option<Tls>,
}

/// Serves for as long as `meanwhile` takes, which is first polled once all is ready. Calls that are
/// under way are then dropped, and sandboxes run on.
pub async fn serve(
    coordinator: Arc<Coordinator>,
    doors: Doors,
    meanwhile: impl Future<Output = ()>,
) -> Result<()> {
    let directory = coordinator.engine.store.state.path().to_owned();
    let socket = directory.join(SOCKET_NAME);
    let tcp = match doors.listen {
        Some(address) => Some(Listener::bind(address, doors.tls, &["h2", "http/1.1"]).await?),
        None => None,
    };
    let url = tcp.as_ref().map(|it| it.url.clone());
    if let Some((member, url)) = coordinator.fleet.as_ref().zip(url.clone()) {
        member.url.get_or_init(|| url);
        coordinator.registry.recount.notify_one();
    }
    let router = Router::new(coordinator.clone(), url.as_deref().unwrap_or_default()).await?;
    let listener = listen(&directory, doors.group);
    let listener = listener
        .map_err(|cause| Error::Failed(format!("cannot serve {}: {cause}", socket.display())))?;
    if let Some((tcp, router)) = tcp.zip(Some(router.clone())) {
        tokio::spawn(tcp.serve(move |stream| router.clone().serve(stream, Door::Tcp)));
    }
    tracing::info!(socket = %socket.display(), url, "ready");
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(router.clone().serve(Mended::new(stream), Door::Socket)))
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    let served = tokio::select! {
        () = accepting => Ok(()),
        () = meanwhile => Ok(()),
        why = coordinator.ousted() => Err(why),
    };
    let _ = fs::remove_file(&socket);
    served
}

fn listen(path: &Path, group: Option<u32>) -> io::Result<UnixListener> {
    // A socket's address holds 107 bytes, so a deep directory is named by its descriptor.
    let directory = fs::File::open(path)?;
    let address = format!("/proc/self/fd/{}/{SOCKET_NAME}", directory.as_raw_fd());
    // This daemon has the directory's lock, so any socket there is stale.
    let _ = fs::remove_file(&address);
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // The file takes this mode when it is bound, so it is never open to others.
    rustix::fs::fchmod(&socket, 0o600.into())?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(&*address)?)?;
    if group.is_some() {
        // The group may pass through the directory, in which each thing is closed by itself.
        let mode = directory.metadata()?.permissions().mode() & !0o070 | 0o010;
        for (path, mode) in [(Path::new(&address), 0o660), (path, mode)] {
            chown(path, None, group)?;
            fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
        }
    }
    rustix::net::listen(&socket, 1024)?;
    UnixListener::from_std(socket.into())
}
