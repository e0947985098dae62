//! Every request passes here. Its caller is known before any of its body is read.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{HeaderMap, Request, Response, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tokio::sync::watch;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;
use tracing::{Instrument, field::Empty};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use turnpoint_model::{Digest, Reach, Tenant};
use turnpoint_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, REASON_KEY, TENANT_KEY,
    v1::{
        effects_server::EffectsServer, exports_server::ExportsServer, fleet_server::FleetServer,
        oversight_server::OversightServer, tokens_server::TokensServer,
        turnpoint_server::TurnpointServer,
    },
};

use super::{page, service::Service};
use crate::{
    Coordinator, Error, Result, TRACES, access::Access, fleet::Hop, listener::Stream,
    proxy::PATH_AMONG_PEERS,
};

/// A connection on which no token has been good by then is closed.
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
const MAX_STREAMS: u32 = 1024;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Socket,
    Tcp,
}

pub struct Router {
    coordinator: Arc<Coordinator>,
    url: Arc<str>,
    /// Health and reflection.
    standard: Routes,
}

impl Router {
    pub async fn new(coordinator: Arc<Coordinator>, url: &str) -> Result<Arc<Self>> {
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<TurnpointServer<Service>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let failed = |cause| Error::Failed(format!("cannot describe the API: {cause}"));
        let standard = Routes::new(health)
            .add_service(reflection().build_v1().map_err(failed)?)
            .add_service(reflection().build_v1alpha().map_err(failed)?);
        Ok(Arc::new(Self { coordinator, url: url.into(), standard }))
    }

    pub async fn serve(self: Arc<Self>, stream: impl Stream + 'static, door: Door) {
        let (known, mut is_known) = watch::channel(door == Door::Socket);
        let service = service_fn(move |request: Request<Incoming>| {
            let (this, known) = (self.clone(), known.clone());
            async move { Ok::<_, Infallible>(this.answer(request.map(Body::new), door, &known).await) }
        });
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http1().timer(TokioTimer::new());
        server.http2().max_concurrent_streams((door == Door::Tcp).then_some(MAX_STREAMS));
        let stranger = async {
            if tokio::time::timeout(STRANGER_PATIENCE, is_known.wait_for(|it| *it)).await.is_ok() {
                std::future::pending().await
            }
        };
        tokio::select! {
            _ = server.serve_connection(TokioIo::new(stream), service) => {}
            () = stranger => {}
        }
    }

    async fn answer(
        &self,
        mut request: Request<Body>,
        door: Door,
        known: &watch::Sender<bool>,
    ) -> Response<Body> {
        let path = request.uri().path().to_owned();
        let in_page = path.strip_prefix("/page/").and_then(|it| it.split_once('/'));
        let hop = Hop::of(request.headers());
        let access = match in_page {
            _ if hop.is_from_a_peer => self.coordinator.admit_peer(request.headers_mut()).await,
            Some((secret, _)) => self.coordinator.admit_token(Digest::of(secret.as_bytes())).await,
            None => self.identify(request.headers(), door).await,
        };
        let service =
            access.map(|access| Service(self.coordinator.clone(), access, self.url.clone(), hop));
        known.send_if_modified(|known| service.is_ok() && !std::mem::replace(known, true));
        let is_grpc = request
            .headers()
            .get("content-type")
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        if is_grpc && in_page.is_none() {
            let called = async { self.call(service?, &path, request).await };
            let response = called.await.unwrap_or_else(|error| Status::from(error).into_http());
            self.coordinator.metrics.answered(outcome(&response));
            return response;
        }
        let answered = async {
            match (service?, in_page) {
                (service, Some((_, rest))) => page::answer(service, rest, request).await,
                (Service(coordinator, _, _, hop), None)
                    if hop.is_from_a_peer && path.starts_with(PATH_AMONG_PEERS) =>
                {
                    let whole = request.uri().path_and_query().map_or("", |it| it.as_str());
                    *request.uri_mut() =
                        whole[PATH_AMONG_PEERS.len()..].parse().unwrap_or_default();
                    coordinator
                        .respond(request, false)
                        .await
                        .map_err(|it| Error::Unavailable(it.to_string()))
                }
                (Service(coordinator, access, ..), None) if path == "/metrics" => {
                    access.only_if(
                        matches!(access.reach(), None | Some(Reach::Metrics)),
                        "read the metrics",
                    )?;
                    Ok(page::response(200, OPEN_METRICS, coordinator.exposition()))
                }
                _ => Err(Error::NotFound(
                    "there is nothing here; `turnpoint page` prints the page's address".into(),
                )),
            }
        };
        answered.await.unwrap_or_else(|error| {
            page::response(error.http_status(), page::TEXT, error.to_string())
        })
    }

    async fn identify(&self, headers: &HeaderMap, door: Door) -> Result<Access> {
        let named = headers
            .get(TENANT_KEY)
            .map(|it| String::from_utf8_lossy(it.as_bytes()).parse().map(Tenant));
        let Some(given) = headers.get("authorization") else {
            return match door {
                Door::Socket => Ok(Access::operator(named.transpose()?.unwrap_or_default())),
                Door::Tcp => Err(Error::Unauthenticated),
            };
        };
        let parts = given.as_bytes().split_at_checked("bearer ".len());
        let (_, secret) = parts
            .filter(|it| it.0.eq_ignore_ascii_case(b"bearer "))
            .ok_or(Error::Unauthenticated)?;
        let access = self.coordinator.admit_token(Digest::of(secret.trim_ascii())).await?;
        access
            .only_if(
                named.transpose()?.is_none_or(|it| it == access.tenant),
                "act for another tenant",
            )
            .map(|()| access)
    }

    async fn call(
        &self,
        service: Service,
        path: &str,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let Some((name, method)) =
            path.strip_prefix("/turnpoint.v1.").and_then(|it| it.split_once('/'))
        else {
            let Ok(response) = self.standard.clone().oneshot(request).await;
            return Ok(response);
        };
        service.1.may_call(method)?;
        let tenant = &service.1.tenant.0;
        let span = tracing::info_span!(target: TRACES, "call", otel.name = &path[1..], otel.kind = "server", %tenant, outcome = Empty);
        if !span.is_disabled() {
            let _ =
                span.set_parent(TraceContextPropagator::new().extract(&Headers(request.headers())));
        }
        let serve = async |request| {
            macro_rules! ask {
                ($server:ident) => {
                    $server::new(service.clone())
                        .max_decoding_message_size(MAX_MESSAGE_BYTES)
                        .oneshot(request)
                        .await
                };
            }
            let Ok(response) = match name {
                "Turnpoint" => ask!(TurnpointServer),
                "Oversight" => ask!(OversightServer),
                "Effects" => ask!(EffectsServer),
                "Fleet" => ask!(FleetServer),
                "Exports" => ask!(ExportsServer),
                "Tokens" => ask!(TokensServer),
                _ => Ok(Status::unimplemented("").into_http()),
            };
            Ok(response)
        };
        let response = service.route_call(method, request, serve).instrument(span.clone()).await?;
        span.record("outcome", outcome(&response));
        Ok(response)
    }
}

/// An error that comes before any message is in the headers.
fn outcome(response: &Response<Body>) -> &str {
    let header = |name| response.headers().get(name)?.to_str().ok();
    header(REASON_KEY).or(header("grpc-status").map(|_| "INVALID")).unwrap_or("OK")
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|it| it.as_str()).collect()
    }
}
