//! A TCP address that the daemon serves. Beyond loopback it speaks TLS, or is not opened.

use std::{io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{Error, Result};

const MAX_CONNECTIONS: usize = 4096;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Tls {
    config: ServerConfig,
    /// The one in its certificate, for the addresses that are printed.
    name: Option<String>,
}

pub struct Listener {
    listener: TcpListener,
    acceptor: Option<TlsAcceptor>,
    pub url: String,
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

impl Tls {
    pub fn read(certificates: &Path, key: &Path, name: Option<String>) -> Result<Self> {
        let unfit = |path: &Path, cause: &dyn ToString| {
            Error::Invalid(format!("cannot use {} for TLS: {}", path.display(), cause.to_string()))
        };
        let text = |path| {
            let text = std::fs::read_to_string(path).map_err(|cause| unfit(path, &cause));
            text.map(|it| it.trim_start_matches('\u{feff}').to_owned())
        };
        let chain = CertificateDer::pem_slice_iter(text(certificates)?.as_bytes())
            .collect::<std::result::Result<_, _>>();
        let chain = chain.map_err(|cause| unfit(certificates, &cause))?;
        let key = PrivateKeyDer::from_pem_slice(text(key)?.as_bytes())
            .map_err(|cause| unfit(key, &cause))?;
        let builder = ServerConfig::builder_with_provider(turnpoint_gateway::crypto_provider());
        let config = builder
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(chain, key));
        Ok(Self { config: config.map_err(|cause| unfit(certificates, &cause))?, name })
    }

    pub fn required_at(tls: Option<&Self>, address: SocketAddr) -> Result<()> {
        (tls.is_some() || address.ip().is_loopback()).then_some(()).ok_or_else(|| {
            Error::Invalid(format!(
                "{address} is beyond loopback, so it needs `tls-cert` and `tls-key`"
            ))
        })
    }
}

impl Listener {
    pub async fn bind(address: SocketAddr, tls: Option<Tls>, protocols: &[&str]) -> Result<Self> {
        Tls::required_at(tls.as_ref(), address)?;
        let bound = TcpListener::bind(address).await.and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) =
            bound.map_err(|cause| Error::Failed(format!("cannot listen at {address}: {cause}")))?;
        let Some(Tls { mut config, name }) = tls else {
            return Ok(Self { listener, acceptor: None, url: format!("http://{address}") });
        };
        config.alpn_protocols = protocols.iter().map(|it| it.as_bytes().into()).collect();
        let own = || {
            address
                .ip()
                .is_unspecified()
                .then(|| rustix::system::uname().nodename().to_string_lossy().into())
        };
        let url = name.or_else(own).map_or(format!("https://{address}"), |name| {
            format!("https://{name}:{}", address.port())
        });
        Ok(Self { listener, acceptor: Some(Arc::new(config).into()), url })
    }

    pub async fn serve<F: Future<Output = ()> + Send>(
        self,
        serve: impl Fn(Box<dyn Stream>) -> F + Clone + Send + 'static,
    ) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(room) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (acceptor, serve) = (self.acceptor.clone(), serve.clone());
            tokio::spawn(async move {
                let _ = (
                    stream.set_nodelay(true),
                    rustix::net::sockopt::set_socket_keepalive(&stream, true),
                );
                let stream: Box<dyn Stream> = match acceptor {
                    Some(acceptor) => {
                        Box::new(timeout(HANDSHAKE_PATIENCE, acceptor.accept(stream)).await??)
                    }
                    None => Box::new(stream),
                };
                serve(stream).await;
                drop(room);
                io::Result::Ok(())
            });
        }
    }
}
