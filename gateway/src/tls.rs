//! Both halves of an intercepted connection: the gateway stands in for the server with a certificate
//! of the sandbox's own authority, and checks the real server as the host would.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use bytes::BytesMut;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::PrivateKeyDer,
    server::Acceptor,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};
use turnpoint_model::Signer;

const HANDSHAKE: u8 = 22;
/// Only this can be read.
const PROTOCOL: &[u8] = b"http/1.1";

pub struct Forger {
    issuer: Issuer<'static, KeyPair>,
    key: KeyPair,
}

pub fn new_signer() -> io::Result<Signer> {
    let key = KeyPair::generate().map_err(io::Error::other)?;
    let certificate = authority().self_signed(&key).map_err(io::Error::other)?.pem();
    Ok(Signer { certificate, key: key.serialize_pem() })
}

/// Sandboxes hold certificates that were made of these, so they must not change.
fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Turnpoint gateway");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Forger {
    pub fn new(signers_key: &str) -> io::Result<Self> {
        let issuer =
            Issuer::new(authority(), KeyPair::from_pem(signers_key).map_err(io::Error::other)?);
        Ok(Self { issuer, key: KeyPair::generate().map_err(io::Error::other)? })
    }

    pub fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let mut params = CertificateParams::new([name.to_owned()]).map_err(io::Error::other)?;
        params.distinguished_name.push(DnType::CommonName, "Intercepted by Turnpoint");
        params.serial_number = Some(fastrand::u64(1..).into());
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&self.key, &self.issuer).map_err(io::Error::other)?;
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate.into()], key))
            .map_err(io::Error::other)?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![PROTOCOL.into()], 0);
        Ok(Arc::new(config).into())
    }
}

/// Reads any hello into `heard`. If there is one, returns the name that it asks for, if any.
pub async fn hear_hello(
    inside: &mut TcpStream,
    outside: &TcpStream,
    heard: &mut BytesMut,
) -> io::Result<Option<Option<String>>> {
    let (mut first, mut greeting, mut acceptor, mut fed) = ([0], [0], Acceptor::default(), 0);
    tokio::select! {
        biased;
        peeked = inside.peek(&mut first) => peeked?,
        _ = outside.peek(&mut greeting) => 0,
    };
    while first == [HANDSHAKE] && (fed < heard.len() || inside.read_buf(heard).await? > 0) {
        let Ok(count @ 1..) = acceptor.read_tls(&mut &heard[fed..]) else { break };
        fed += count;
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(hello)) => {
                return Ok(Some(hello.client_hello().server_name().map(str::to_ascii_lowercase)));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    outside: S,
    name: &str,
) -> io::Result<TlsStream<S>> {
    static CONFIG: OnceLock<Result<Arc<ClientConfig>, rustls::Error>> = OnceLock::new();
    let config = CONFIG.get_or_init(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let builder = ClientConfig::builder_with_provider(provider());
        let mut config = builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(config.into())
    });
    let connector = TlsConnector::from(config.clone().map_err(io::Error::other)?);
    connector.connect(name.to_owned().try_into().map_err(io::Error::other)?, outside).await
}

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the other provider takes minutes to compile")]
    ring::default_provider().into()
}
