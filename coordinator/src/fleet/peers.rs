//! Finds the host that has a sandbox, and calls it on behalf of someone who called this one.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use futures_util::{StreamExt, future::ready};
use http_body_util::{BodyStream, StreamBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Body as _, Frame},
    header::HeaderValue,
};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Status, body::Body, transport::Channel};
use tower::ServiceExt;
use turnpoint_catalog::Placed;
use turnpoint_model::{Digest, Host, Name, Tenant};
use turnpoint_proto::{LOCAL_KEY, Link, TENANT_KEY, is_away, is_disconnect};

use super::Member;
use crate::{Coordinator, Error, Result, access::Access, locks::lock};

/// It has the secret of the host that is called.
const PEER_KEY: &str = "turnpoint-peer";
/// It has the digest of the token that the call came with, or else `OPERATOR`. Its absence gives no right.
const TOKEN_KEY: &str = "turnpoint-token";
const OPERATOR: &str = "operator";
const PROXY_KEY: &str = "turnpoint-proxy";
/// For how many leases a call waits for a takeover.
const LEASES_OF_PATIENCE: u32 = 4;
/// After this many, one is unlikely to come.
const LEASES_OF_HOPE: i64 = 40;
const LEAST_SILENCE: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_millis(20);

/// By URL.
#[derive(Default)]
pub struct Peers(Mutex<HashMap<String, Channel>>);

/// How a call came to this host.
#[derive(Clone, Default)]
pub struct Hop {
    /// It may be passed on.
    pub is_first: bool,
    pub is_from_a_peer: bool,
    /// That of the LLM proxy of the host that passed it on.
    pub proxy_url: Option<String>,
}

pub enum Place {
    /// Or nowhere.
    Here,
    There(Box<Host>),
}

impl Member {
    fn channel(&self, host: &Host) -> Result<Channel> {
        if host.url.is_empty() {
            return Err(Error::Refused(format!(
                "other hosts cannot call {}, which has no `--listen`",
                host.name
            )));
        }
        let mut channels = lock(&self.peers.0);
        if !channels.contains_key(&host.url) {
            let endpoint =
                turnpoint_proto::endpoint(&host.url, LEAST_SILENCE.max(self.catalog.lease / 3));
            channels.insert(
                host.url.clone(),
                endpoint.map_err(|it| Error::Failed(it.to_string()))?.connect_lazy(),
            );
        }
        Ok(channels[&host.url].clone())
    }

    pub fn link(&self, host: &Host, access: &Access) -> Result<Link> {
        turnpoint_proto::link(self.channel(host)?, headers(host, access))
            .map_err(|it| Error::Failed(it.to_string()))
    }

    /// `None` if no connection was made, so that nothing was sent.
    pub async fn pass_on(
        &self,
        host: &Host,
        access: &Access,
        proxy_url: Option<&str>,
        mut request: Request<Body>,
    ) -> Result<Option<Response<Body>>> {
        // The client would drop every header that `connection` names.
        for name in ["connection", "host", PEER_KEY, TOKEN_KEY, PROXY_KEY] {
            request.headers_mut().remove(name);
        }
        for (name, value) in
            headers(host, access).into_iter().chain(proxy_url.map(|it| (PROXY_KEY, it.into())))
        {
            request.headers_mut().insert(
                name,
                HeaderValue::try_from(value).map_err(|it| Error::Failed(it.to_string()))?,
            );
        }
        *request.version_mut() = hyper::Version::HTTP_2;
        let error = match self.channel(host)?.oneshot(request).await {
            Ok(response) => return Ok(Some(end_if_lost(host, response))),
            Err(error) => error,
        };
        let mut causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        if causes.any(|it| it.is::<tonic::ConnectError>()) {
            tracing::debug!(host = %host.name, ?error, "cannot connect to another host");
            return Ok(None);
        }
        Err(lost(host))
    }

    /// Whether a call to it is likely to be answered.
    pub fn is_responsive(&self, host: &Host) -> bool {
        host.is_live() && host.renewed_ms_ago < (self.catalog.lease / 2).as_millis() as i64
    }

    pub fn patience(&self) -> Instant {
        Instant::now() + self.catalog.lease * LEASES_OF_PATIENCE
    }
}

fn headers(host: &Host, access: &Access) -> Vec<(&'static str, String)> {
    let token = access.token.as_ref().map_or(OPERATOR.into(), |it| it.digest.to_string());
    vec![
        (PEER_KEY, host.secret.clone()),
        (TENANT_KEY, access.tenant.0.to_string()),
        (TOKEN_KEY, token),
    ]
}

fn lost(host: &Host) -> Error {
    Error::Unavailable(format!("{} does not answer at {}; try again", host.name, host.url))
}

/// A gRPC stream that breaks off ends with a status that clients try again after. A reset is not one.
fn end_if_lost(host: &Host, response: Response<Body>) -> Response<Body> {
    let kind = response.headers().get("content-type");
    if !kind.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
        || response.body().is_end_stream()
    {
        return response;
    }
    let mut trailers = HeaderMap::new();
    // With none, the stream still ends as a failure.
    let _ = Status::from(lost(host)).add_header(&mut trailers);
    response.map(|body| {
        let frames = BodyStream::new(body).scan(Some(trailers), |trailers, frame| {
            ready(match frame {
                Ok(frame) => trailers.is_some().then_some(frame),
                Err(_) => trailers.take().map(Frame::trailers),
            })
        });
        Body::new(StreamBody::new(frames.map(Ok::<_, Status>)))
    })
}

/// Another host's answer, as this one's.
pub fn refusal_of(host: &Host, status: &Status) -> Error {
    let words = format!("{}: {}", host.name, status.message());
    match status {
        _ if is_disconnect(status) => lost(host),
        _ if is_away(status) => Error::Unavailable(words),
        _ => Error::Refused(words),
    }
}

impl Hop {
    pub fn of(headers: &HeaderMap) -> Self {
        let is_from_a_peer = headers.contains_key(PEER_KEY);
        let proxy_url = headers
            .get(PROXY_KEY)
            .filter(|_| is_from_a_peer)
            .and_then(|it| Some(it.to_str().ok()?.into()));
        Self {
            is_first: !is_from_a_peer && !headers.contains_key(LOCAL_KEY),
            is_from_a_peer,
            proxy_url,
        }
    }
}

impl Coordinator {
    /// For a call from another host, which has checked its caller. It takes that host's headers off.
    pub(crate) async fn admit_peer(&self, headers: &mut HeaderMap) -> Result<Access> {
        let [secret, token, tenant, _] = [PEER_KEY, TOKEN_KEY, TENANT_KEY, PROXY_KEY].map(|name| {
            headers.remove(name).map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())
        });
        // This comparison takes the same time wherever they differ.
        let is_ours = |(member, secret): (&Member, String)| {
            blake3::hash(member.secret.as_bytes()) == blake3::hash(secret.as_bytes())
        };
        match (self.fleet.as_ref().zip(secret).is_some_and(is_ours), token) {
            // The caller will find the new secret of a daemon that has just started.
            (false, _) => Err(Error::Unavailable(
                "the host that was called has another secret; try again".into(),
            )),
            (true, Some(token)) if token == OPERATOR => {
                Ok(Access::operator(Tenant(tenant.unwrap_or_default().parse()?)))
            }
            (true, Some(token)) => {
                self.admit_token(token.parse::<Digest>().map_err(|_| Error::Unauthenticated)?).await
            }
            (true, None) => Err(Error::Unauthenticated),
        }
    }

    /// A sandbox that this caller may reach, wherever it is.
    pub(crate) async fn locate(&self, access: &Access, name: &Name) -> Result<Option<Placed>> {
        let Some(member) = &self.fleet else { return Ok(None) };
        let placed = member.catalog.locate(&access.tenant, name).await?;
        Ok(placed.filter(|it| access.reaches_one(it.record.key.id, &it.record.spec)))
    }

    /// Those that this caller may reach on other hosts.
    pub(crate) async fn elsewhere(
        &self,
        access: &Access,
        all_tenants: bool,
    ) -> Result<Vec<Placed>> {
        let Some(member) = &self.fleet else { return Ok(Vec::new()) };
        let mut placed =
            member.catalog.elsewhere(Some(&access.tenant).filter(|_| !all_tenants)).await?;
        placed.retain(|it| access.reaches_one(it.record.key.id, &it.record.spec));
        Ok(placed)
    }

    /// Where a call about a sandbox is to be served. It waits for a move or a takeover, unless `will_do_here`
    /// says that this host can answer for one whose own is silent.
    pub(crate) async fn place_of(
        &self,
        access: &Access,
        name: &Name,
        deadline: Instant,
        will_do_here: fn(&Host) -> bool,
    ) -> Result<Place> {
        let Some(member) = &self.fleet else { return Ok(Place::Here) };
        let mut wait = RETRY_PERIOD;
        loop {
            if let Ok(slot) = self.registry.slot(access, name) {
                let crate::registry::Slot::Ready(sandbox) = slot else { return Ok(Place::Here) };
                drop(sandbox.tenancy.moving.read().await);
                match timeout_at(
                    deadline.min(Instant::now() + member.catalog.lease),
                    sandbox.tenancy.settled(),
                )
                .await
                {
                    Ok(Ok(())) => return Ok(Place::Here),
                    Ok(Err(_)) => {}
                    Err(_) => {
                        return Err(Error::Unavailable(format!(
                            "{} cannot renew its lease in the catalog; try again",
                            member.name
                        )));
                    }
                }
            }
            let Some(Placed { host, .. }) = self.locate(access, name).await? else {
                return Ok(Place::Here);
            };
            let is_starting =
                host.url.is_empty() && host.steady_ms < member.catalog.lease.as_millis() as i64;
            let is_elsewhere = host.id != member.catalog.host;
            if is_elsewhere && member.is_responsive(&host) && !is_starting {
                return Ok(Place::There(host.into()));
            }
            if is_elsewhere && will_do_here(&host) {
                return Ok(Place::Here);
            }
            if Instant::now() > deadline
                || -host.lease_left_ms > LEASES_OF_HOPE * member.catalog.lease.as_millis() as i64
            {
                return Err(Error::Unavailable(match host.is_live() {
                    true => format!("{name} is on {}, which is not ready; try again", host.name),
                    false => format!(
                        "{name} is on {}, whose lease has lapsed, and no host has taken it over; `turnpoint migrate {name}` tries to, or says why not",
                        host.name
                    ),
                }));
            }
            sleep(wait).await;
            wait = (member.period() / 2).min(wait + RETRY_PERIOD);
        }
    }
}
