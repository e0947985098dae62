//! Sends a guarded request on a connection of its own, once.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, StatusCode, client::conn::http1};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};

use super::{
    MAX_BODY_BYTES, Plea,
    plea::{HOP_HEADERS, is_secret},
};
use crate::{CONNECT_PATIENCE, tls};

const RESPONSE_PATIENCE: Duration = Duration::from_secs(300);

pub struct Response {
    pub status: u16,
    headers: Vec<(String, Vec<u8>)>,
    body: Bytes,
}

pub enum Failure {
    /// No byte of the request left.
    NotSent(String),
    NoAnswer(String),
}

impl Response {
    /// One that the gateway makes up.
    pub fn refusal(status: u16, why: &str) -> Self {
        let headers = vec![
            ("content-type".into(), "text/plain".into()),
            ("turnpoint-guard".into(), "refused".into()),
        ];
        Self { status, headers, body: format!("turnpoint: {why}\n").into() }
    }

    /// For an effect that a person says has happened.
    pub fn vouched(body: Vec<u8>) -> Self {
        let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(&body).is_ok();
        let kind = if is_json { "application/json" } else { "text/plain" };
        Self { status: 200, headers: vec![("content-type".into(), kind.into())], body: body.into() }
    }

    pub fn whole(&self) -> Vec<u8> {
        self.render(self.headers.iter())
    }

    /// As it is stored, and given to a repeat.
    pub fn for_the_record(&self) -> Vec<u8> {
        let mark = ("turnpoint-guard".into(), "replayed".into());
        self.render(self.headers.iter().filter(|it| !is_secret(&it.0)).chain([&mark]))
    }

    fn render<'a>(&self, headers: impl Iterator<Item = &'a (String, Vec<u8>)>) -> Vec<u8> {
        let reason = StatusCode::from_u16(self.status).ok().and_then(|it| it.canonical_reason());
        let mut bytes =
            format!("HTTP/1.1 {} {}\r\n", self.status, reason.unwrap_or_default()).into_bytes();
        for (name, value) in headers {
            bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
        }
        bytes.extend(
            format!("content-length: {}\r\nconnection: close\r\n\r\n", self.body.len()).bytes(),
        );
        [&bytes[..], &self.body].concat()
    }
}

impl Failure {
    pub fn response(&self) -> Response {
        match self {
            Self::NotSent(why) => {
                Response::refusal(502, &format!("the request was not sent: {why}"))
            }
            Self::NoAnswer(why) => {
                Response::refusal(502, &format!("the request got no answer: {why}"))
            }
        }
    }
}

impl Plea {
    /// `is_leased` is asked at the last moment at which nothing has left.
    pub async fn send(&self, is_leased: impl Fn() -> bool) -> Result<Response, Failure> {
        let not_sent = |cause: &dyn Error| Failure::NotSent(cause.to_string());
        let mut request = Request::builder().method(&*self.method).uri(&*self.target);
        for (name, value) in &self.headers {
            request = request.header(name, &value[..]);
        }
        let request = request.header("content-length", self.body.len());
        let request = request
            .body(Full::new(Bytes::copy_from_slice(&self.body)))
            .map_err(|it| not_sent(&it))?;
        let stream = timeout(CONNECT_PATIENCE, TcpStream::connect(self.to)).await;
        let stream = stream.map_err(|it| not_sent(&it))?.map_err(|it| not_sent(&it))?;
        let _ = stream.set_nodelay(true);
        let Some(name) = &self.tls_name else { return exchange(stream, request, is_leased).await };
        let stream = timeout(CONNECT_PATIENCE, tls::connect(stream, name)).await;
        exchange(
            stream.map_err(|it| not_sent(&it))?.map_err(|it| not_sent(&it))?,
            request,
            is_leased,
        )
        .await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
    is_leased: impl Fn() -> bool,
) -> Result<Response, Failure> {
    if !is_leased() {
        return Err(Failure::NotSent("the host's lease has lapsed".into()));
    }
    let no_answer = |cause: &dyn Error| Failure::NoAnswer(cause.to_string());
    let shaken =
        http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await;
    let (mut sender, connection) = shaken.map_err(|it| no_answer(&it))?;
    let answered = async {
        let (head, body) =
            sender.send_request(request).await.map_err(|it| no_answer(&it))?.into_parts();
        let body = Limited::new(body, MAX_BODY_BYTES)
            .collect()
            .await
            .map_err(|it| Failure::NoAnswer(it.to_string()))?;
        let passed = head.headers.iter().filter(|it| !HOP_HEADERS.contains(&it.0.as_str()));
        let headers =
            passed.map(|(name, value)| (name.to_string(), value.as_bytes().into())).collect();
        Ok(Response { status: head.status.as_u16(), headers, body: body.to_bytes() })
    };
    let driven = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        answered = timeout(RESPONSE_PATIENCE, answered) => answered.map_err(|it| no_answer(&it))?,
        never = driven => never,
    }
}
