use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::{MAX_MESSAGE_BYTES, v1::turnpoint_client::TurnpointClient};

/// The daemon's socket, in its state directory.
pub const SOCKET_NAME: &str = "turnpoint.sock";

pub type Overseer = crate::v1::oversight_client::OversightClient<Channel>;
pub type Bookkeeper = crate::v1::effects_client::EffectsClient<Channel>;
pub type Client = TurnpointClient<Channel>;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("no daemon is serving {0}; start one with `turnpoint serve`")]
    NoDaemon(PathBuf),
    #[error("only root may use the daemon of {0}; run this with sudo")]
    NotRoot(PathBuf),
    #[error("cannot reach the daemon of {0}: {1}")]
    Other(PathBuf, String),
}

/// Connects to the daemon that serves `state_dir`.
pub async fn connect(state_dir: &Path) -> Result<Client, ConnectError> {
    Ok(Client::new(channel(state_dir).await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

pub async fn connect_overseer(state_dir: &Path) -> Result<Overseer, ConnectError> {
    Ok(Overseer::new(channel(state_dir).await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

pub async fn connect_bookkeeper(state_dir: &Path) -> Result<Bookkeeper, ConnectError> {
    Ok(Bookkeeper::new(channel(state_dir).await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

async fn channel(state_dir: &Path) -> Result<Channel, ConnectError> {
    let dir = state_dir.to_owned();
    let connector = tower::service_fn(move |_| open(dir.clone()));
    let endpoint = Endpoint::from_static("http://localhost");
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(|error| explain(state_dir.to_owned(), &error))
}

async fn open(state_dir: PathBuf) -> io::Result<TokioIo<UnixStream>> {
    // A socket's address holds 107 bytes, so a deep directory is named by its descriptor.
    let dir = File::open(state_dir)?;
    let address = format!("/proc/self/fd/{}/{SOCKET_NAME}", dir.as_raw_fd());
    UnixStream::connect(address).await.map(TokioIo::new)
}

fn explain(dir: PathBuf, error: &(dyn std::error::Error + 'static)) -> ConnectError {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let Some(cause) = causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).last() else {
        return ConnectError::Other(dir, error.to_string());
    };
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => ConnectError::NoDaemon(dir),
        io::ErrorKind::PermissionDenied => ConnectError::NotRoot(dir),
        _ => ConnectError::Other(dir, cause.to_string()),
    }
}
