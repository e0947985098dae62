//! What the gateway and the daemon say of a guarded request, and how much of it is kept.

use std::{collections::BTreeSet, net::SocketAddrV4};

use serde::{Deserialize, Serialize};
use turnpoint_model::{AgentId, Digest, EffectId, EffectKind, Intent};
use turnpoint_wire::{ByteBuf, frame::Message};

use super::Response;
use crate::{carry::Course, http::Head};

const KEPT_BYTES: usize = 1024;
/// A header with one of these in its name may be a credential.
const SECRET_WORDS: [&str; 10] = [
    "auth",
    "cookie",
    "credential",
    "key",
    "jwt",
    "passw",
    "secret",
    "session",
    "signature",
    "token",
];
/// These may differ between two tries of one request. Any other that does makes it a different one.
const PASSING_HEADERS: [&str; 20] = [
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "api-key",
    "authorization",
    "baggage",
    "cookie",
    "date",
    "private-token",
    "proxy-authorization",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "user-agent",
    "x-amz-date",
    "x-amz-security-token",
    "x-amzn-trace-id",
    "x-api-key",
    "x-goog-api-key",
    "x-stainless-retry-count",
    "x-stripe-client-telemetry",
];
/// These are about one connection.
pub(super) const HOP_HEADERS: [&str; 10] = [
    "connection",
    "content-length",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Serialize, Deserialize)]
pub struct Plea {
    pub(super) to: SocketAddrV4,
    pub(super) tls_name: Option<String>,
    endpoint: String,
    url: String,
    pub(super) method: String,
    pub(super) target: String,
    pub(super) headers: Vec<(String, Vec<u8>)>,
    pub(super) body: ByteBuf,
    /// As the gateway knows it, for a daemon that has just started.
    pub on_the_way: BTreeSet<EffectId>,
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    /// As the client is to get it.
    pub response: ByteBuf,
    /// The effect that this is the result of.
    pub effect: Option<EffectId>,
}

impl Message for Plea {}
impl Message for Verdict {}

impl Verdict {
    pub fn of(response: &Response, effect: Option<EffectId>) -> Self {
        Self { response: response.whole().into(), effect }
    }
}

impl Plea {
    pub(super) fn new(course: &Course, head: Head, endpoint: String, body: Vec<u8>) -> Self {
        let (url, Head { method, target, mut headers, .. }) = (course.url(&head), head);
        headers.retain(|it| !HOP_HEADERS.contains(&&*it.0));
        Self {
            to: course.to,
            tls_name: course.tls_name.clone(),
            endpoint,
            url,
            method,
            target,
            headers,
            body: body.into(),
            on_the_way: BTreeSet::new(),
        }
    }

    /// Of the headers it has only an idempotency key.
    pub fn intent(&self) -> Intent {
        let mut telling =
            Vec::from_iter(self.headers.iter().filter(|it| !PASSING_HEADERS.contains(&&*it.0)));
        telling.sort();
        let mut hasher = blake3::Hasher::new();
        let headers = telling.iter().flat_map(|(name, value)| [name.as_bytes(), value]);
        for part in
            [self.method.as_bytes(), self.target.as_bytes(), &self.body].into_iter().chain(headers)
        {
            hasher.update(&part.len().to_le_bytes()).update(part);
        }
        let shown = |bytes: &[u8]| {
            String::from_utf8_lossy(&bytes[..bytes.len().min(KEPT_BYTES)]).into_owned()
        };
        let keys = telling.iter().filter(|it| is_idempotency_key(&it.0)).take(1);
        let keys = String::from_iter(keys.map(|(_, value)| format!(" [{:.100}]", shown(value))));
        Intent {
            kind: EffectKind::Guarded,
            group: self.endpoint.clone(),
            key: format!("{:.20} {}{keys}", self.method, self.url),
            arguments: shown(&self.body),
            fingerprint: Digest::from(*hasher.finalize().as_bytes()),
            agent: AgentId::default(),
            compensation: None,
            approval: None,
            request_id: String::new(),
        }
    }
}

pub(super) fn is_secret(name: &str) -> bool {
    !is_idempotency_key(name) && SECRET_WORDS.iter().any(|it| name.contains(it))
}

fn is_idempotency_key(name: &str) -> bool {
    name.contains("idempoten")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intent(header: &str, value: &str) -> Intent {
        let (to, headers) = ("8.8.8.8:80".parse().unwrap(), vec![(header.into(), value.into())]);
        let [endpoint, url, method, target] = ["e", "u", "POST", "/"].map(String::from);
        Plea {
            to,
            tls_name: None,
            endpoint,
            url,
            method,
            target,
            headers,
            body: ByteBuf::new(),
            on_the_way: BTreeSet::new(),
        }
        .intent()
    }

    #[test]
    fn a_retry_may_have_new_credentials_but_no_new_meaning() {
        for header in [
            "authorization",
            "cookie",
            "x-api-key",
            "x-amz-security-token",
            "x-amz-date",
            "traceparent",
            "x-stainless-retry-count",
        ] {
            assert_eq!(intent(header, "one"), intent(header, "other"), "{header}");
        }
        for header in [
            "idempotency-key",
            "stripe-account",
            "x-amz-target",
            "paypal-request-id",
            "x-client-token",
            "host",
        ] {
            assert_ne!(
                intent(header, "one").fingerprint,
                intent(header, "other").fingerprint,
                "{header}"
            );
        }
    }
}
