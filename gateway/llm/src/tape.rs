//! A reply, as far as it has come. Any number of readers may follow it, or start it over.
//!
//! A whole one is stored as its head in JSON, a line break, and its body, all in one zstd frame.

use serde::{Deserialize, Serialize};
use serde_json::json;

/// The others may be private, or true only once.
const STORED_HEADERS: [&str; 3] = ["content-type", "request-id", "x-request-id"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub status: u16,
    /// Each name is in lower case. None is about the connection, or the body's length.
    pub headers: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Whole,
    Broken,
}

#[derive(Debug, Default, PartialEq)]
pub struct Tape {
    pub head: Option<Head>,
    pub body: Vec<u8>,
    /// For a stream: how much of it no agent could act on.
    pub free: Option<usize>,
    /// It has an event after which a client may hang up.
    pub has_last_event: bool,
    pub end: Option<End>,
}

impl Head {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|it| it.0 == name).map(|it| it.1.trim())
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }
}

impl Tape {
    /// An error of the proxy's own, in a shape that both makers' clients read.
    pub fn refusal(status: u16, kind: &str, message: &str) -> Self {
        let error = json!({"type": kind, "code": kind, "message": format!("turnpoint: {message}")});
        let may_pass = matches!(status, 429 | 503);
        let headers =
            [("content-type", "application/json".into()), ("x-should-retry", may_pass.to_string())];
        let headers = headers.map(|(name, value)| (name.into(), value)).into();
        let body = json!({"type": "error", "error": error}).to_string().into();
        Self {
            head: Some(Head { status, headers }),
            body,
            end: Some(End::Whole),
            ..Self::default()
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut head = self.head.clone();
        head.iter_mut()
            .for_each(|it| it.headers.retain(|(name, _)| STORED_HEADERS.contains(&&**name)));
        let plain = [json!(head).to_string().as_bytes(), b"\n", &self.body].concat();
        let compress = || {
            let mut compressor = zstd::bulk::Compressor::new(1)?;
            compressor.include_checksum(true).and_then(|()| compressor.compress(&plain))
        };
        compress().expect("it is all in memory")
    }

    /// `None` if it is damaged.
    pub fn decode(stored: &[u8]) -> Option<Self> {
        let plain = zstd::decode_all(stored).ok()?;
        let (head, body) = plain.split_at(plain.iter().position(|&byte| byte == b'\n')? + 1);
        let mut head = serde_json::from_slice::<Head>(head).ok()?;
        head.headers.push(("turnpoint-replayed".into(), "true".into()));
        Some(Self { head: Some(head), body: body.into(), end: Some(End::Whole), ..Self::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_reply_keeps_its_bytes_and_no_private_header_and_shows_damage() {
        let headers = [("set-cookie", "a"), ("content-type", "b")]
            .map(|(name, value)| (name.into(), value.into()));
        let head = Some(Head { status: 200, headers: headers.into() });
        let mut stored = Tape { head, body: b"\n\xff\n".into(), ..Tape::default() }.encode();
        let Tape { head, body, .. } = Tape::decode(&stored).unwrap();
        let names = Vec::from_iter(head.unwrap().headers.into_iter().map(|it| it.0));
        assert_eq!(
            (names, &body[..]),
            (vec!["content-type".into(), "turnpoint-replayed".into()], &b"\n\xff\n"[..])
        );
        let at = stored.len() - 6;
        stored[at] ^= 1;
        assert_eq!(Tape::decode(&stored), None);
    }
}
