//! The proxy's HTTP server, for agents on the host. An address is `/SANDBOX/TOKEN/`, and then a provider's
//! path. The token names the tenant and the agent, and lasts no longer than any that was used to ask for it.

use std::{
    fs,
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::{
    Response, Uri,
    body::{Body as _, Bytes, Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::body::Body;
use turnpoint_engine::random;
use turnpoint_llm::{End, Request};
use turnpoint_model::{AgentId, Digest, Host, Name, SandboxId, Tenant};
use turnpoint_wire::relay::MAX_BODY_BYTES;

use super::{BUFFERED_PIECES, Piece, Place, refuse};
use crate::{
    Coordinator, Error, Result,
    access::Access,
    fleet::{self, Member},
    listener::{Listener, Tls},
    sandbox::Sandbox,
};

/// Where hosts take what others pass on, among the API's paths.
pub const PATH_AMONG_PEERS: &str = "/proxy";
const KEY_NAME: &str = "proxy.key";
const PROOF_BYTES: usize = 32;

pub(super) struct Door {
    /// With none, it serves only what other hosts pass on.
    pub url: Option<String>,
    /// It lasts, so that an address outlives a restart. A fleet has one.
    key: [u8; 32],
}

/// What an address says, before that is proved.
struct Claim {
    name: Name,
    access: Access,
    /// The id of the token that asked for it, if one did.
    parent: String,
    agent: (AgentId, u64),
    text: Vec<u8>,
    proof: [u8; PROOF_BYTES],
    /// The provider's path.
    target: String,
}

impl Claim {
    fn read(uri: &Uri) -> Option<Self> {
        let (name, rest) = uri.path_and_query()?.as_str().strip_prefix('/')?.split_once('/')?;
        let (token, target) = rest.split_once('/')?;
        let token = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (&proof, text) = token.split_first_chunk::<PROOF_BYTES>()?;
        let [tenant, parent, seat, agent] =
            Vec::from_iter(str::from_utf8(text).ok()?.splitn(4, ' ')).try_into().ok()?;
        Some(Self {
            name: name.parse().ok()?,
            access: Access::operator(Tenant(tenant.parse().ok()?)),
            parent: parent.into(),
            agent: (AgentId(agent.into()), seat.parse().ok()?),
            text: text.into(),
            proof,
            target: target.into(),
        })
    }
}

impl Door {
    pub async fn open(
        address: Option<SocketAddr>,
        tls: Option<Tls>,
        state_dir: &Path,
        fleet: Option<&Member>,
    ) -> Result<(Option<Self>, Option<Listener>)> {
        let listener = match address {
            Some(address) => Some(
                Listener::bind(address, tls.filter(|_| !address.ip().is_loopback()), &["http/1.1"])
                    .await?,
            ),
            None if fleet.is_some() => None,
            None => return Ok((None, None)),
        };
        let path = state_dir.join(KEY_NAME);
        let mut key = key_in(&path)
            .map_err(|cause| Error::Failed(format!("cannot keep {}: {cause}", path.display())))?;
        if let Some(member) = fleet {
            let agreed =
                member.catalog.agree_on("proxy_key", Digest::from(key).to_string()).await?;
            key = *blake3::Hash::from_hex(agreed)
                .map_err(|it| Error::Failed(it.to_string()))?
                .as_bytes();
        }
        Ok((Some(Self { url: listener.as_ref().map(|it| it.url.clone()), key }), listener))
    }

    fn proof(&self, sandbox: SandboxId, claim: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[sandbox.to_string().as_bytes(), claim].concat())
    }
}

/// One that a power cut left short is made anew.
fn key_in(path: &Path) -> io::Result<[u8; 32]> {
    match fs::read(path).map(TryInto::try_into) {
        Ok(Ok(key)) => return Ok(key),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
        _ => {}
    }
    let (key, mut file) = (
        random(),
        fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?,
    );
    file.write_all(&key).and_then(|()| file.sync_all()).map(|()| key)
}

impl Coordinator {
    pub(crate) fn proxy_variables(
        &self,
        access: &Access,
        sandbox: &Sandbox,
        (agent, seat): (AgentId, u64),
        url: Option<&str>,
    ) -> Result<Vec<(String, String)>> {
        let (door, url) = self.proxy.door.as_ref().zip(url).ok_or_else(|| {
            Error::Refused(
                "this daemon has no proxy for agents on the host; start it with `--proxy`".into(),
            )
        })?;
        sandbox.minutes.check_seat(&agent, Some(seat))?;
        let claim = format!(
            "{} {} {seat} {}",
            access.tenant.0,
            access.token_id().unwrap_or_default(),
            agent.0
        )
        .into_bytes();
        let token = BASE64_URL_SAFE_NO_PAD
            .encode([&door.proof(sandbox.key.id, &claim).as_bytes()[..], &claim].concat());
        Ok(self.proxy.upstream.variables(&format!("{url}/{}/{token}", sandbox.name)))
    }

    pub(crate) async fn serve_proxy(self: Arc<Self>, listener: Listener) {
        let serve = move |agent| {
            let this = self.clone();
            let service = service_fn(move |request: hyper::Request<Incoming>| {
                this.clone().respond(request.map(Body::new), true)
            });
            let served = http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(agent), service);
            async { drop(served.await) }
        };
        listener.serve(serve).await;
    }

    /// Whether it is an address that this fleet gave out for that sandbox, and that still holds.
    fn is_proved(&self, claim: &Claim, sandbox: SandboxId) -> bool {
        // This comparison takes the same time wherever they differ.
        self.proxy.door.as_ref().is_some_and(|door| door.proof(sandbox, &claim.text) == claim.proof)
            && (claim.parent.is_empty() || self.tokens.admit_id(&claim.parent).is_ok())
    }

    /// The host that is to serve it, unless that is this one.
    async fn other_host(&self, claim: &Claim) -> Result<Option<Box<Host>>> {
        let Some(member) = &self.fleet else { return Ok(None) };
        let id = match self.registry.get(&claim.access.tenant, &claim.name) {
            Some(sandbox) => Some(sandbox.key.id),
            None => self.locate(&claim.access, &claim.name).await?.map(|it| it.record.key.id),
        };
        if !id.is_some_and(|id| self.is_proved(claim, id)) {
            return Ok(None);
        }
        Ok(match self.place_of(&claim.access, &claim.name, member.patience(), |_| false).await? {
            fleet::Place::Here => None,
            fleet::Place::There(host) => Some(host),
        })
    }

    async fn pass_to(
        &self,
        host: &Host,
        claim: &Claim,
        mut request: hyper::Request<Body>,
    ) -> Result<Response<Body>> {
        let path = format!(
            "{PATH_AMONG_PEERS}{}",
            request.uri().path_and_query().map_or("", |it| it.as_str())
        );
        *request.uri_mut() =
            path.parse().map_err(|_| Error::Invalid("the address is too long".into()))?;
        let passed = self.member_for("that")?.pass_on(host, &claim.access, None, request).await?;
        passed.ok_or_else(|| {
            Error::Unavailable(format!("{} cannot be reached; try again", host.name))
        })
    }

    pub(crate) async fn respond(
        self: Arc<Self>,
        request: hyper::Request<Body>,
        is_first_hop: bool,
    ) -> io::Result<Response<Body>> {
        let (claim, (out, mut pieces)) =
            (Claim::read(request.uri()), mpsc::channel(BUFFERED_PIECES));
        let elsewhere = match claim.as_ref().filter(|_| is_first_hop) {
            Some(claim) => self.other_host(claim).await,
            None => Ok(None),
        };
        let request = match (elsewhere, &claim) {
            (Ok(Some(host)), Some(claim)) => match self.pass_to(&host, claim, request).await {
                Ok(response) => return Ok(response),
                Err(error) => Err(error),
            },
            (elsewhere, _) => elsewhere.map(|_| request),
        };
        tokio::spawn(async move {
            if let Err(error) = async { self.receive(claim, request?, &out).await }.await {
                refuse(&error, &out).await;
            }
        });
        let Some(Piece::Head(_, head)) = pieces.recv().await else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let mut response = Response::builder().status(head.status);
        if head.status == 404 {
            // It may be a stranger, who is not to keep its connection.
            response = response.header("connection", "close");
        }
        for (name, value) in head.headers {
            response = response.header(name, value);
        }
        let frames = ReceiverStream::new(pieces).map_while(|piece| match piece {
            Piece::Body { data, .. } => Some(Ok(Frame::data(Bytes::from(data)))),
            Piece::End(End::Whole) => None,
            _ => Some(Err(io::Error::from(io::ErrorKind::BrokenPipe))),
        });
        response.body(Body::new(StreamBody::new(frames))).map_err(io::Error::other)
    }

    async fn receive(
        self: &Arc<Self>,
        claim: Option<Claim>,
        request: hyper::Request<Body>,
        out: &mpsc::Sender<Piece>,
    ) -> Result<()> {
        let (parts, body) = request.into_parts();
        let admitted = claim.and_then(|claim| {
            let sandbox = self.registry.get(&claim.access.tenant, &claim.name)?;
            self.is_proved(&claim, sandbox.key.id).then_some((sandbox, claim.agent, claim.target))
        });
        let (sandbox, agent, target) = admitted.ok_or_else(|| {
            Error::NotFound("this is no sandbox's address; `turnpoint proxy` prints those".into())
        })?;
        let too_large = || Error::Invalid("the request is over 64 MiB, or was cut short".into());
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let body = Limited::new(body, MAX_BODY_BYTES)
            .collect()
            .await
            .map_err(|_| too_large())?
            .to_bytes()
            .into();
        let headers = parts
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.as_bytes().into()))
            .collect();

        sandbox.minutes.check_seat(&agent.0, Some(agent.1))?;
        // A parked run goes on from this very call.
        while let Err(error) = self.enforce_budgets(&sandbox).await {
            let (Error::Escalated(_), false) =
                (&error, out.is_closed() || sandbox.run().is_superseded())
            else {
                return Err(error);
            };
            let _ = tokio::time::timeout(Duration::from_secs(1), sandbox.minutes.resolved()).await;
        }
        let _visit = self.visit(&sandbox).await?;
        let caller = self.caller(sandbox, agent).await?;
        let request = Request { method: parts.method.to_string(), target, headers, body };
        self.converse(caller, request, Place::Outside, out).await;
        Ok(())
    }
}
