//! Sends a call to its provider, and writes the reply to a tape.

use std::{
    error::Error,
    path::PathBuf,
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use reqwest::{
    Client, Method, RequestBuilder, Response, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use tokio::sync::watch;

use crate::{Call, End, Head, Tape, call::Maker, events::Reading, retry};

const MAX_REPLY_BYTES: usize = 64 << 20;
const BYTES_A_TOKEN: usize = 4;
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
/// Between any two pieces of a reply. A model may think for long before the first.
const READ_PATIENCE: Duration = Duration::from_secs(1800);
/// These are about one connection, or one encoding of the body.
const NOT_PASSED: [&str; 12] = [
    "accept-encoding",
    "alt-svc",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "set-cookie",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub struct Provider {
    /// What its own client would be given as a base URL.
    pub url: Url,
    /// It is read for each call, so that the key can be changed.
    pub key_file: Option<PathBuf>,
}

pub struct Upstream {
    openai: Provider,
    anthropic: Provider,
    /// Making it reads the host's certificates, which a daemon with no agents need not have.
    client: OnceLock<Result<Client, String>>,
}

#[derive(Default)]
pub struct Outcome {
    pub retries: u32,
    pub tokens: u64,
    /// What the model said, if the reply is whole and no error.
    pub text: Option<String>,
}

impl Provider {
    fn key(&self) -> Result<Option<String>, String> {
        let Some(path) = &self.key_file else { return Ok(None) };
        let text = std::fs::read_to_string(path)
            .map_err(|cause| format!("cannot read the key in {}: {cause}", path.display()))?;
        let key = text.trim_start_matches('\u{feff}').trim();
        match !key.is_empty() && key.bytes().all(|c| c.is_ascii_graphic()) {
            true => Ok(Some(key.into())),
            false => Err(format!("{} must hold a key, and nothing else", path.display())),
        }
    }
}

impl Upstream {
    pub fn new(openai: Provider, anthropic: Provider) -> Result<Self, String> {
        openai.key().and(anthropic.key())?;
        Ok(Self { openai, anthropic, client: OnceLock::new() })
    }

    /// The variables that point both makers' clients at a proxy. A client will not start with no key.
    pub fn variables(&self, base: &str) -> Vec<(String, String)> {
        let (openai, anthropic) = (format!("{base}/openai/v1"), format!("{base}/anthropic"));
        let keys = [("OPENAI_API_KEY", &self.openai), ("ANTHROPIC_API_KEY", &self.anthropic)];
        let keys = keys.into_iter().filter(|it| it.1.key_file.is_some());
        [("OPENAI_BASE_URL", &*openai), ("ANTHROPIC_BASE_URL", &anthropic)]
            .into_iter()
            .chain(keys.map(|(name, _)| (name, "kept-by-turnpoint")))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// The tape has its end when this returns.
    pub async fn send(&self, call: &Call, tape: &watch::Sender<Tape>) -> Outcome {
        let mut retries = 0;
        let refuse = |why: &str| drop(tape.send_replace(Tape::refusal(502, "UPSTREAM", why)));
        loop {
            let sent = match self.request(call) {
                Ok(request) => request.send().await.map(|response| (head_of(&response), response)),
                Err(why) => break refuse(&why),
            };
            let head = sent.as_ref().ok().map(|it| &it.0);
            if let Some(wait) = retry::wait(head, retries, fastrand::f64(), SystemTime::now()) {
                drop(sent);
                tokio::time::sleep(wait).await;
                retries += 1;
                continue;
            }
            match sent {
                Ok((head, response)) => {
                    return Outcome { retries, ..record(call, head, response, tape).await };
                }
                Err(error) => {
                    break refuse(&format!("cannot reach the provider: {}", cause(error)));
                }
            }
        }
        Outcome { retries, ..Outcome::default() }
    }

    /// Posts some JSON, once.
    pub async fn post(&self, url: &Url, json: String) -> Result<(), String> {
        let request = self.client()?.post(url.clone()).header("content-type", "application/json");
        let status =
            request.body(json).timeout(CONNECT_PATIENCE).send().await.map_err(cause)?.status();
        if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
    }

    fn request(&self, call: &Call) -> Result<RequestBuilder, String> {
        let (provider, key_name, scheme) = match call.maker {
            Maker::OpenAi => (&self.openai, "authorization", "Bearer "),
            Maker::Anthropic => (&self.anthropic, "x-api-key", ""),
        };
        let passed = call.request.headers.iter().filter(|(name, _)| is_passed(name));
        let mut headers = HeaderMap::from_iter(passed.filter_map(|(name, value)| {
            HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(value).ok())
        }));
        if call.may_use_hosts_key
            && let Some(key) = provider.key()?
        {
            let key =
                HeaderValue::try_from(format!("{scheme}{key}")).map_err(|it| it.to_string())?;
            headers.remove("authorization");
            headers.remove("x-api-key");
            headers.insert(key_name, key);
        }
        let method =
            Method::from_bytes(call.request.method.as_bytes()).map_err(|it| it.to_string())?;
        let url = format!("{}/{}", provider.url.as_str().trim_end_matches('/'), call.rest);
        Ok(self.client()?.request(method, url).headers(headers).body(call.request.body.clone()))
    }

    fn client(&self) -> Result<&Client, String> {
        let make = || {
            #[allow(deprecated, reason = "the other provider takes minutes to compile")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            // A redirect would take the key elsewhere.
            let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
            builder
                .connect_timeout(CONNECT_PATIENCE)
                .read_timeout(READ_PATIENCE)
                .build()
                .map_err(cause)
        };
        self.client.get_or_init(make).as_ref().map_err(Clone::clone)
    }
}

async fn record(
    call: &Call,
    head: Head,
    mut response: Response,
    tape: &watch::Sender<Tape>,
) -> Outcome {
    let (is_success, mut reading) = (head.is_success(), Reading::default());
    let is_stream = is_success
        && head.text("content-type").is_some_and(|it| it.starts_with("text/event-stream"));
    tape.send_modify(|tape| (tape.head, tape.free) = (Some(head), is_stream.then_some(0)));
    let end = loop {
        match response.chunk().await {
            Ok(Some(piece)) if tape.borrow().body.len() + piece.len() <= MAX_REPLY_BYTES => {
                tape.send_modify(|tape| {
                    tape.body.extend(piece);
                    tape.free = is_stream.then(|| reading.advance(&tape.body));
                    tape.has_last_event = reading.has_ended;
                });
            }
            Ok(None) => break End::Whole,
            _ => break End::Broken,
        }
    };
    tape.send_modify(|tape| tape.end = Some(end));
    if !is_stream {
        reading.take_whole(&tape.borrow().body);
    }
    let is_answer = is_success && end == End::Whole && !reading.has_error;
    // A stream reports its cost only if its request asks.
    let tokens = match reading.tokens() {
        0 if is_success && call.is_chat => {
            (call.bytes() + reading.text.len()).div_ceil(BYTES_A_TOKEN) as u64
        }
        reported => reported,
    };
    Outcome { retries: 0, tokens, text: is_answer.then_some(reading.text) }
}

fn is_passed(name: &str) -> bool {
    !NOT_PASSED.contains(&name) && !name.starts_with("turnpoint-")
}

fn head_of(response: &Response) -> Head {
    let passed = response.headers().iter().filter(|(name, _)| is_passed(name.as_str()));
    let headers =
        passed.filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.into())));
    Head { status: response.status().as_u16(), headers: headers.collect() }
}

/// A URL may hold a key.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
