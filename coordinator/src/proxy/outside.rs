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
    Response,
    body::{Body, Bytes, Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use turnpoint_engine::random;
use turnpoint_llm::{End, Request};
use turnpoint_model::{AgentId, Tenant};
use turnpoint_wire::relay::MAX_BODY_BYTES;

use super::{BUFFERED_PIECES, Piece, Place, refuse};
use crate::{
    Coordinator, Error, Result,
    access::Access,
    listener::{Listener, Tls},
    sandbox::Sandbox,
};

const KEY_NAME: &str = "proxy.key";
const PROOF_BYTES: usize = 32;

pub(super) struct Door {
    url: String,
    /// It lasts, so that an address outlives a restart.
    key: [u8; 32],
}

impl Door {
    pub async fn open(
        address: SocketAddr,
        tls: Option<Tls>,
        state_dir: &Path,
    ) -> Result<(Self, Listener)> {
        let listener =
            Listener::bind(address, tls.filter(|_| !address.ip().is_loopback()), &["http/1.1"])
                .await?;
        let path = state_dir.join(KEY_NAME);
        let key = key_in(&path)
            .map_err(|cause| Error::Failed(format!("cannot keep {}: {cause}", path.display())))?;
        Ok((Self { url: listener.url.clone(), key }, listener))
    }

    fn proof(&self, sandbox: &Sandbox, claim: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[sandbox.key.id.to_string().as_bytes(), claim].concat())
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
    ) -> Result<Vec<(String, String)>> {
        let door = self.proxy.door.as_ref().ok_or_else(|| {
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
            .encode([&door.proof(sandbox, &claim).as_bytes()[..], &claim].concat());
        Ok(self.proxy.upstream.variables(&format!("{}/{}/{token}", door.url, sandbox.name)))
    }

    pub(crate) async fn serve_proxy(self: Arc<Self>, listener: Listener) {
        let serve = move |agent| {
            let this = self.clone();
            let service = service_fn(move |request| this.clone().respond(request));
            let served = http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(agent), service);
            async { drop(served.await) }
        };
        listener.serve(serve).await;
    }

    /// The sandbox, and its agent with its seat.
    fn admit_to_proxy(&self, name: &str, token: &str) -> Option<(Arc<Sandbox>, (AgentId, u64))> {
        let token = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (proof, claim) = token.split_first_chunk::<PROOF_BYTES>()?;
        let [tenant, parent, seat, agent] =
            Vec::from_iter(str::from_utf8(claim).ok()?.splitn(4, ' ')).try_into().ok()?;
        let sandbox =
            self.registry.find(&Access::operator(Tenant(tenant.parse().ok()?)), name).ok()?;
        // This comparison takes the same time wherever they differ.
        let is_proved = self.proxy.door.as_ref()?.proof(&sandbox, claim) == *proof;
        (is_proved && (parent.is_empty() || self.tokens.admit_id(parent).is_ok())).then_some(())?;
        Some((sandbox, (AgentId(agent.into()), seat.parse().ok()?)))
    }

    async fn respond(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
    ) -> io::Result<Response<impl Body<Data = Bytes, Error = io::Error> + Send + 'static>> {
        let (out, mut pieces) = mpsc::channel(BUFFERED_PIECES);
        tokio::spawn(async move {
            if let Err(error) = self.receive(request, &out).await {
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
            _ => Some(Err(io::ErrorKind::BrokenPipe.into())),
        });
        response.body(StreamBody::new(frames)).map_err(io::Error::other)
    }

    async fn receive(
        self: &Arc<Self>,
        request: hyper::Request<Incoming>,
        out: &mpsc::Sender<Piece>,
    ) -> Result<()> {
        let (parts, body) = request.into_parts();
        let admitted = || {
            let (name, rest) =
                parts.uri.path_and_query()?.as_str().strip_prefix('/')?.split_once('/')?;
            let (token, target) = rest.split_once('/')?;
            Some((self.admit_to_proxy(name, token)?, target.to_owned()))
        };
        let ((sandbox, agent), target) = admitted().ok_or_else(|| {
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
