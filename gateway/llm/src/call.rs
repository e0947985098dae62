//! What an agent has asked for.

use serde_json::Value;
use turnpoint_model::{Digest, Message, excerpt};

use crate::messages;

/// Posts that a host's key may pay for, though they end no turn.
const SIDE_CALLS: [&str; 6] = [
    "completions",
    "embeddings",
    "messages/count_tokens",
    "moderations",
    "responses/compact",
    "responses/input_tokens",
];
/// These change what a provider answers, as the body does.
const TELLING_HEADERS: [&str; 3] = ["anthropic-beta", "anthropic-version", "openai-beta"];

pub struct Request {
    pub method: String,
    /// From the provider's name on, with any query: `openai/v1/responses`.
    pub target: String,
    /// Each name is in lower case.
    pub headers: Vec<(String, Vec<u8>)>,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Maker {
    OpenAi,
    Anthropic,
}

pub struct Call {
    pub(crate) request: Request,
    pub(crate) maker: Maker,
    /// What follows the provider's address.
    pub(crate) rest: String,
    pub(crate) may_use_hosts_key: bool,
    /// It asks a model for the next message of a conversation.
    pub is_chat: bool,
    /// Safe to print.
    pub model: String,
    /// Equal for requests that ask the same. It leaves the caller's key out.
    pub digest: Digest,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.iter().find(|it| it.0 == name).map(|it| &it.1[..])
    }
}

impl Call {
    /// A body that makes no sense is for the provider to refuse.
    pub fn read(request: Request) -> Result<Self, String> {
        #[derive(Default, serde::Deserialize)]
        struct Outline {
            model: String,
        }

        let shown = || excerpt(request.target.split('?').next().unwrap_or_default().as_bytes(), 80);
        let (maker, rest) = match request.target.split_once('/') {
            // Anthropic's clients add the version to their base URL, and OpenAI's have it in theirs.
            Some(("anthropic", rest)) if rest.starts_with("v1/") => (Maker::Anthropic, rest),
            Some(("openai", rest)) if rest.starts_with("v1/") => (Maker::OpenAi, &rest[3..]),
            _ => {
                return Err(format!("\"{}\" is under neither openai/v1 nor anthropic/v1", shown()));
            }
        };
        let path = rest.split('?').next().unwrap_or_default();
        let is_plain = |part: &str| {
            let part = part.to_ascii_lowercase().replace("%2e", ".");
            !part.contains("..")
                && !part.contains(['\\', '#'])
                && part.bytes().all(|c| c.is_ascii_graphic())
        };
        if !is_plain(path) {
            return Err(format!("\"{}\" is not a plain path", shown()));
        }
        let path = if maker == Maker::Anthropic { &path[3..] } else { path }.trim_end_matches('/');
        let is_post = request.method == "POST";
        let is_chat = is_post && matches!(path, "chat/completions" | "responses" | "messages");
        let may_use_hosts_key = is_chat
            || is_post && SIDE_CALLS.contains(&path)
            || request.method == "GET" && path.split('/').next() == Some("models");

        let mut hasher = blake3::Hasher::new();
        let headers = TELLING_HEADERS.map(|name| request.header(name).unwrap_or_default());
        for part in [request.target.as_bytes(), &request.body].into_iter().chain(headers) {
            hasher.update(&part.len().to_le_bytes()).update(part);
        }
        let outline = serde_json::from_slice::<Outline>(&request.body).unwrap_or_default();
        Ok(Self {
            maker,
            rest: rest.into(),
            may_use_hosts_key,
            is_chat,
            model: excerpt(outline.model.as_bytes(), 200),
            digest: (*hasher.finalize().as_bytes()).into(),
            request,
        })
    }

    pub fn bytes(&self) -> usize {
        self.request.body.len()
    }

    /// A pattern's `*` stands for any text.
    pub fn is_for_a_helper(&self, patterns: &[String]) -> bool {
        self.request.header("turnpoint-helper").is_some()
            || patterns.iter().any(|pattern| fits(pattern, &self.model))
    }

    /// Whether it refuses a reply that was given before.
    pub fn wants_a_fresh_reply(&self) -> bool {
        self.request.header("turnpoint-fresh").is_some()
    }

    /// The conversation so far, and then the reply.
    pub fn messages(&self, reply: String) -> Vec<Message> {
        messages::of(
            &serde_json::from_slice::<Value>(&self.request.body).unwrap_or_default(),
            reply,
        )
    }
}

fn fits(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|it| it.strip_suffix(last));
    let after = |left, part| str::split_once(left, part).map(|it| it.1);
    between.and_then(|it| middle.split('*').try_fold(it, after)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str, body: &str, key: &str) -> Result<Call, String> {
        let (method, target) = line.split_once(' ').unwrap();
        let headers = vec![("authorization".into(), key.into())];
        Call::read(Request {
            method: method.into(),
            target: target.into(),
            headers,
            body: body.into(),
        })
    }

    #[test]
    fn only_a_conversation_is_a_chat_and_only_inference_gets_the_hosts_key() {
        for (line, expected) in [
            ("POST openai/v1/chat/completions", (true, true)),
            ("POST openai/v1/responses/", (true, true)),
            ("POST anthropic/v1/messages?beta=true", (true, true)),
            ("POST anthropic/v1/messages/count_tokens", (false, true)),
            ("GET openai/v1/models/x", (false, true)),
            ("GET openai/v1/chat/completions", (false, false)),
            ("DELETE openai/v1/models/x", (false, false)),
            ("POST anthropic/v1/messages/batches", (false, false)),
            ("GET openai/v1/files", (false, false)),
        ] {
            let call = read(line, "", "").unwrap();
            assert_eq!((call.is_chat, call.may_use_hosts_key), expected, "{line}");
        }
        for rest in ["models/../files", "models/%2E%2e/files", "models/.\t./files", "models\\x"] {
            assert!(read(&format!("GET openai/v1/{rest}"), "", "").is_err(), "{rest}");
        }
        assert!(read("POST v1/messages", "", "").is_err());
    }

    #[test]
    fn a_digest_follows_the_body_and_not_the_key() {
        let digest = |body, key| read("POST openai/v1/responses", body, key).unwrap().digest;
        assert_eq!(digest("a", "one"), digest("a", "other"));
        assert_ne!(digest("a", "one"), digest("b", "one"));
    }

    #[test]
    fn a_star_stands_for_any_text() {
        let model = "claude-haiku-4";
        assert!(["*", model, "*haiku*", "c*h*4", "claude*"].iter().all(|it| fits(it, model)));
        assert!(!["", "haiku", "*4*h*", "claude-haiku-4*4"].iter().any(|it| fits(it, model)));
    }
}
