//! Which endpoints are guarded, and which hosts' HTTPS is intercepted. No I/O.

use std::net::SocketAddrV4;

use percent_encoding::percent_decode_str;
use turnpoint_model::excerpt;

use crate::rules::{BadRule, MAX_RULES, Rule};

pub struct Guards {
    guards: Vec<Guard>,
    intercepted: Vec<Rule>,
}

struct Guard {
    host: Rule,
    is_secure: bool,
    path: Vec<String>,
}

impl Guards {
    pub fn new(guard: &[String], intercept: &[String]) -> Result<Self, BadRule> {
        if guard.len() + intercept.len() > MAX_RULES {
            return Err(BadRule::TooMany);
        }
        let guards = guard
            .iter()
            .map(|text| parse(text).ok_or_else(|| BadRule::Guard(excerpt(text.as_bytes(), 80))));
        let intercepted = intercept.iter().map(|rule| rule.parse()).collect::<Result<_, _>>()?;
        Ok(Self { guards: guards.collect::<Result<_, _>>()?, intercepted })
    }

    pub fn need_a_signer(&self) -> bool {
        !self.intercepted.is_empty() || self.guards.iter().any(|it| it.is_secure)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.guards.iter().filter_map(|it| it.host.name())
    }

    pub(crate) fn watches(&self, port: u16) -> bool {
        self.guards.iter().any(|it| it.host.port == Some(port))
    }

    /// Whether any path there is guarded.
    pub(crate) fn covers(&self, to: SocketAddrV4, names: &[String]) -> bool {
        self.guards.iter().any(|it| it.host.covers(to, names))
    }

    pub(crate) fn intercepts(&self, to: SocketAddrV4, names: &[String]) -> bool {
        self.covers(to, names) || self.intercepted.iter().any(|it| it.covers(to, names))
    }

    /// The host and port of the first guard that covers a request.
    pub(crate) fn endpoint(&self, to: SocketAddrV4, names: &[String], path: &str) -> Option<&str> {
        let mut there = self.guards.iter().filter(|it| it.host.covers(to, names));
        there.find(|it| segments(path).starts_with(&it.path)).map(|it| &*it.host.text)
    }
}

fn parse(text: &str) -> Option<Guard> {
    let text = text.trim().to_ascii_lowercase();
    let (scheme, rest) = text.split_once("://").filter(|_| !text.contains(['?', '#', ' ']))?;
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let port = [("http", 80), ("https", 443)].into_iter().find(|it| it.0 == scheme)?.1;
    let host = if host.contains(':') { host.into() } else { format!("{host}:{port}") };
    let mut path = segments(path);
    path.pop_if(|last| last == "*");
    let is_plain = !path.iter().any(|it| it.contains('*'));
    Some(Guard {
        host: host.parse().ok().filter(|_| is_plain)?,
        is_secure: scheme == "https",
        path,
    })
}

/// As the most lenient server would read a path.
fn segments(path: &str) -> Vec<String> {
    let mut segments = Vec::new();
    for segment in percent_decode_str(path).decode_utf8_lossy().to_lowercase().split('/') {
        match segment.split(';').next().unwrap_or_default() {
            "" | "." => {}
            ".." => drop(segments.pop()),
            name => segments.push(name.to_owned()),
        }
    }
    segments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_covers_its_path_however_that_is_spelled() {
        let guard = ["https://Pay.test/v1/charges/", "http://*.shop.test:81/*", "http://10.0.0.7"];
        let guards = Guards::new(&guard.map(String::from), &[]).unwrap();
        for (to, name, path, expected) in [
            ("8.8.8.8:443", "pay.test", "/v1/charges", Some("pay.test:443")),
            ("8.8.8.8:443", "pay.test", "//V1/x/../%63harges;a/7", Some("pay.test:443")),
            ("8.8.8.8:443", "pay.test", "/v1/charges2", None),
            ("8.8.8.8:80", "pay.test", "/v1/charges", None),
            ("8.8.8.8:81", "a.shop.test", "", Some("*.shop.test:81")),
            ("10.0.0.7:80", "any.test", "/a", Some("10.0.0.7:80")),
        ] {
            assert_eq!(
                guards.endpoint(to.parse().unwrap(), &[name.into()], path),
                expected,
                "{to}{path}"
            );
        }
    }

    #[test]
    fn a_guard_that_could_never_match_is_refused() {
        for text in [
            "",
            "pay.test",
            "ftp://a.test",
            "http://",
            "http://a.test/x?y",
            "http://a.test/*/x",
            "http://u@a.test",
        ] {
            assert!(parse(text).is_none(), "{text}");
        }
    }
}
