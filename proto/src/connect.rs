use std::{
    fs::File,
    io,
    net::IpAddr,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use crate::{LOCAL_KEY, MAX_MESSAGE_BYTES, TENANT_KEY, roster::Roster, v1};

/// The daemon's socket, in its state directory.
pub const SOCKET_NAME: &str = "turnpoint.sock";

/// For a daemon over TCP that says nothing.
const PATIENCE: Duration = Duration::from_secs(10);

pub type Link = InterceptedService<Roster, Credentials>;
pub type Client = v1::turnpoint_client::TurnpointClient<Link>;
pub type Overseer = v1::oversight_client::OversightClient<Link>;
pub type Bookkeeper = v1::effects_client::EffectsClient<Link>;
pub type Doorkeeper = v1::tokens_client::TokensClient<Link>;
pub type Mover = v1::fleet_client::FleetClient<Link>;
pub type Exporter = v1::exports_client::ExportsClient<Link>;

/// Which daemon to call, and as whom.
#[derive(Clone, Default)]
pub struct Address {
    pub state_dir: PathBuf,
    /// In place of that directory's socket. Those of several hosts of a fleet have commas between them.
    pub url: Option<String>,
    pub token: Option<String>,
    pub tenant: Option<String>,
    /// See [`LOCAL_KEY`].
    pub is_local: bool,
}

#[derive(Clone)]
pub struct Credentials(Vec<(&'static str, AsciiMetadataValue)>);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("no daemon is serving {0}; start one with `turnpoint serve`")]
    NoDaemon(String),
    #[error("only root and the daemon's group may use the socket in {0}; run this with sudo")]
    NotRoot(String),
    #[error("cannot reach the daemon of {0}: {1}")]
    Other(String, String),
    #[error("{0}")]
    Invalid(&'static str),
}

/// Connects to the daemon that serves `state_dir`, as its operator.
pub async fn connect(state_dir: &Path) -> Result<Client, ConnectError> {
    Address { state_dir: state_dir.into(), ..Address::default() }.client().await
}

impl Address {
    pub async fn client(&self) -> Result<Client, ConnectError> {
        Ok(Client::new(self.link().await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub async fn overseer(&self) -> Result<Overseer, ConnectError> {
        Ok(Overseer::new(self.link().await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub async fn bookkeeper(&self) -> Result<Bookkeeper, ConnectError> {
        Ok(Bookkeeper::new(self.link().await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub async fn doorkeeper(&self) -> Result<Doorkeeper, ConnectError> {
        Ok(Doorkeeper::new(self.link().await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    pub async fn mover(&self) -> Result<Mover, ConnectError> {
        Ok(Mover::new(self.link().await?))
    }

    pub async fn exporter(&self) -> Result<Exporter, ConnectError> {
        Ok(Exporter::new(self.link().await?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    async fn link(&self) -> Result<Link, ConnectError> {
        let bearer = self.token.as_ref().map(|token| ("authorization", format!("Bearer {token}")));
        let headers = bearer.into_iter().chain(self.tenant.clone().map(|it| (TENANT_KEY, it)));
        let credentials =
            Credentials::new(headers.chain(self.is_local.then(|| (LOCAL_KEY, "1".into()))))?;
        let Some(urls) = &self.url else {
            let dir = self.state_dir.clone();
            let connector = tower::service_fn(move |_| open(dir.clone()));
            let channel =
                Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
            let channel =
                channel.map_err(|error| explain(self.state_dir.display().to_string(), &error))?;
            return Ok(Link::new(Roster::new(channel, []), credentials));
        };
        let endpoints = urls.split(',').map(|url| endpoint(url.trim(), PATIENCE));
        let mut endpoints = endpoints.collect::<Result<Vec<_>, _>>()?;
        let mut untried = endpoints.len();
        loop {
            match endpoints[0].connect().await {
                Ok(first) => {
                    let others = endpoints[1..].iter().map(Endpoint::connect_lazy);
                    return Ok(Link::new(Roster::new(first, others), credentials));
                }
                Err(error) if untried == 1 => return Err(explain(urls.clone(), &error)),
                Err(_) => untried -= 1,
            }
            endpoints.rotate_left(1);
        }
    }
}

/// Each call on it has those headers.
pub fn link(channel: Channel, headers: Vec<(&'static str, String)>) -> Result<Link, ConnectError> {
    Ok(Link::new(Roster::new(channel, []), Credentials::new(headers)?))
}

impl Credentials {
    fn new(
        headers: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<Self, ConnectError> {
        let headers = headers.into_iter().map(|(name, value)| Some((name, value.parse().ok()?)));
        let headers = headers.collect::<Option<_>>().map(Self);
        headers.ok_or(ConnectError::Invalid("a token or a tenant is one line of plain text"))
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in &self.0 {
            request.metadata_mut().insert(*name, value.clone());
        }
        Ok(request)
    }
}

/// Calls fail once the daemon has been silent for about twice `patience`.
pub fn endpoint(url: &str, patience: Duration) -> Result<Endpoint, ConnectError> {
    let unfit = || {
        ConnectError::Invalid(
            "the daemon's URL must start with https://, or with http:// for loopback",
        )
    };
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|_| unfit())?;
    let endpoint = endpoint
        .connect_timeout(patience)
        .http2_keep_alive_interval(patience)
        .keep_alive_timeout(patience);
    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    match endpoint.uri().scheme_str() {
        Some("http")
            if host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback()) =>
        {
            Ok(endpoint)
        }
        Some("https") => endpoint
            .tls_config(ClientTlsConfig::new().with_native_roots())
            .map_err(|error| explain(url.into(), &error)),
        _ => Err(unfit()),
    }
}

async fn open(state_dir: PathBuf) -> io::Result<TokioIo<UnixStream>> {
    // A socket's address holds 107 bytes, so a deep directory is named by its descriptor.
    let dir = File::options().read(true).custom_flags(libc::O_PATH).open(state_dir)?;
    let address = format!("/proc/self/fd/{}/{SOCKET_NAME}", dir.as_raw_fd());
    UnixStream::connect(address).await.map(TokioIo::new)
}

fn explain(place: String, error: &(dyn std::error::Error + 'static)) -> ConnectError {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let Some(cause) = causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).last() else {
        return ConnectError::Other(place, error.to_string());
    };
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => ConnectError::NoDaemon(place),
        io::ErrorKind::PermissionDenied => ConnectError::NotRoot(place),
        _ => ConnectError::Other(place, cause.to_string()),
    }
}
