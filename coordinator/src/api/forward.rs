//! Has each call about a sandbox served by the host that has it, so that a client may call any.

use std::time::Duration;

use futures_util::StreamExt;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::{
    Request, Response,
    body::{Bytes, Frame},
};
use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::body::Body;
use turnpoint_model::{Host, Name};
use turnpoint_proto::{MAX_MESSAGE_BYTES, REASON_KEY};

use super::service::Service;
use crate::{Error, Result, fleet::Place};

/// In any other request, the first field is the sandbox's name.
const ABOUT_NO_SANDBOX: [&str; 10] = [
    "Status",
    "ListSandboxes",
    "Observe",
    "Drain",
    "ListTokens",
    "RevokeToken",
    "ListHosts",
    "Migrate",
    "Receive",
    "Import",
];
/// Part of one of these may have been done when it fails.
const NOT_REPEATED: [&str; 2] = ["Upload", "WriteInput"];
const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// Of a gRPC message: a flag, and its length.
const PREFIX_BYTES: usize = 5;

#[derive(prost::Message, serde::Deserialize)]
struct Named {
    #[prost(string, tag = "1")]
    sandbox: String,
}

/// A request that has been read to its end, or else to the end of its first message.
pub struct Parcel {
    head: hyper::http::request::Parts,
    start: Bytes,
    rest: Option<Body>,
}

impl Parcel {
    async fn read(request: Request<Body>, is_a_stream: bool) -> Result<Self> {
        let ((head, mut body), mut start) = (request.into_parts(), Vec::new());
        let unfit = || Error::Invalid("the request is too large, or was cut short".into());
        while !(is_a_stream && first_message(&start).is_some()) {
            let Some(frame) = body.frame().await else {
                return Ok(Self { head, start: start.into(), rest: None });
            };
            start.extend(frame.map_err(|_| unfit())?.into_data().unwrap_or_default());
            if start.len() > 2 * MAX_MESSAGE_BYTES {
                return Err(unfit());
            }
        }
        Ok(Self { head, start: start.into(), rest: Some(body) })
    }

    pub fn whole(head: hyper::http::request::Parts, content: Bytes) -> Self {
        Self { head, start: content, rest: None }
    }

    fn request(&mut self) -> Request<Body> {
        let start = self.start.clone();
        let body = match self.rest.take() {
            Some(rest) => Body::new(StreamBody::new(
                tokio_stream::once(Ok(Frame::data(start))).chain(BodyStream::new(rest)),
            )),
            None => Body::new(Full::new(start)),
        };
        Request::from_parts(self.head.clone(), body)
    }
}

fn first_message(bytes: &[u8]) -> Option<&[u8]> {
    let (&[_, a, b, c, d], rest) = bytes.split_first_chunk::<PREFIX_BYTES>()?;
    rest.get(..u32::from_be_bytes([a, b, c, d]) as usize)
}

impl Service {
    /// `serve` does that on this host.
    pub(super) async fn route_call<F: Future<Output = Result<Response<Body>>>>(
        &self,
        method: &str,
        request: Request<Body>,
        serve: impl Fn(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        if self.0.fleet.is_none() || ABOUT_NO_SANDBOX.contains(&method) {
            return serve(request).await;
        }
        let parcel = Parcel::read(request, method == "Upload").await?;
        let named = first_message(&parcel.start).and_then(|it| Named::decode(it).ok());
        self.route_parcel(method, named.map(|it| it.sandbox), parcel, serve).await
    }

    /// The same for one of the page's.
    pub(super) async fn route_json<F: Future<Output = Result<Response<Body>>>>(
        &self,
        method: &str,
        parcel: Parcel,
        serve: impl Fn(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        let named = serde_json::from_slice::<Named>(&parcel.start).ok();
        let named = named.filter(|_| !ABOUT_NO_SANDBOX.contains(&method));
        self.route_parcel(method, named.map(|it| it.sandbox), parcel, serve).await
    }

    async fn route_parcel<F: Future<Output = Result<Response<Body>>>>(
        &self,
        method: &str,
        name: Option<String>,
        mut parcel: Parcel,
        serve: impl Fn(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        let Self(coordinator, access, _, hop) = self;
        let name =
            name.filter(|it| self.observed(it).is_none() && (hop.is_first || hop.is_from_a_peer));
        let Some((member, name)) =
            coordinator.fleet.as_ref().zip(name.and_then(|it| it.parse::<Name>().ok()))
        else {
            return serve(parcel.request()).await;
        };
        let will_do_here: fn(&Host) -> bool = match method {
            "GetSandbox" | "Create" => |_| true,
            "Remove" => |host| !host.is_live(),
            _ => |_| false,
        };
        let mut deadline = member.patience();
        loop {
            let response = match coordinator.place_of(access, &name, deadline, will_do_here).await?
            {
                Place::Here => Some(serve(parcel.request()).await?),
                Place::There(_) if !hop.is_first => return Err(Error::Moved),
                Place::There(host) => {
                    let mut request = parcel.request();
                    request.headers_mut().remove("authorization");
                    let response =
                        member.pass_on(&host, access, coordinator.proxy.url(), request).await?;
                    if response.is_none() && (method == "Upload" || Instant::now() > deadline) {
                        return Err(Error::Unavailable(format!(
                            "{name} is on {}, which cannot be reached at {}",
                            host.name, host.url
                        )));
                    }
                    response
                }
            };
            if let Some(response) = response {
                let has_moved = response.headers().get(REASON_KEY).is_some_and(|it| it == "MOVED");
                if !has_moved || NOT_REPEATED.contains(&method) || !hop.is_first {
                    return Ok(response);
                }
                // It may have waited long for an answer.
                deadline = member.patience();
                coordinator.registry.recount.notify_one();
            }
            sleep(RETRY_PERIOD).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_that_is_routed_starts_with_its_sandbox() {
        let definition = include_str!("../../../proto/turnpoint/v1/turnpoint.proto");
        let calls = Vec::from_iter(
            definition.lines().filter_map(|it| it.trim().strip_prefix("rpc ")?.split_once('(')),
        );
        assert!(calls.len() > 50);
        for (method, rest) in calls.into_iter().filter(|it| !ABOUT_NO_SANDBOX.contains(&it.0)) {
            let request = rest.split(')').next().unwrap().trim_start_matches("stream ");
            let fields = definition.split(&format!("message {request} {{")).nth(1).unwrap();
            let first = fields.lines().find(|it| it.ends_with(" = 1;")).unwrap().trim();
            assert_eq!(
                first,
                if method == "Create" { "string name = 1;" } else { "string sandbox = 1;" },
                "{method}"
            );
        }
    }
}
