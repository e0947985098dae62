//! Where a sandbox may connect, and which names it may look up. No I/O.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    str::FromStr,
};

use ipnet::Ipv4Net;
use turnpoint_model::excerpt;

pub(crate) const MAX_RULES: usize = 10_000;
const MAX_NAME_BYTES: usize = 253;

/// Closed unless an address rule that lies inside the range opens them.
const GUARDED: [(Ipv4Net, &str); 12] = [
    (range([0, 0, 0, 0], 8), "reserved"),
    (range([10, 0, 0, 0], 8), "private"),
    (range([100, 64, 0, 0], 10), "private"),
    (range([127, 0, 0, 0], 8), "loopback"),
    (range([168, 63, 129, 16], 32), "cloud metadata"),
    (range([169, 254, 0, 0], 16), "link-local"),
    (range([172, 16, 0, 0], 12), "private"),
    (range([192, 0, 0, 0], 24), "reserved"),
    (range([192, 168, 0, 0], 16), "private"),
    (range([198, 18, 0, 0], 15), "private"),
    (range([224, 0, 0, 0], 4), "multicast"),
    (range([240, 0, 0, 0], 4), "reserved"),
];

const fn range([a, b, c, d]: [u8; 4], bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), bits)
}

pub struct Rules {
    outbound: bool,
    allow: Vec<Rule>,
    deny: Vec<Rule>,
}

pub(crate) struct Rule {
    pub text: String,
    place: Place,
    pub port: Option<u16>,
}

enum Place {
    Anywhere,
    Name(String),
    /// A suffix, with its first dot.
    Below(String),
    Range(Ipv4Net),
}

#[derive(Debug, thiserror::Error)]
pub enum BadRule {
    #[error(
        "\"{0}\" is not a network rule: use a name, *.name, an IPv4 address or range, or *, each \
         with an optional :port"
    )]
    Malformed(String),
    #[error("a sandbox may have up to {MAX_RULES} network rules")]
    TooMany,
    #[error(
        "\"{0}\" is no endpoint to guard: use http:// or https://, a host, and any :port and /path"
    )]
    Guard(String),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error("the sandbox was created without `--network`")]
    NoWayOut,
    #[error("the rule `--deny {0}` forbids it")]
    Denied(String),
    #[error("it is the host itself; only `--allow` with that one address opens it")]
    Host,
    #[error("it is a {0} address; only `--allow` with the address, or its range, opens it")]
    Guarded(&'static str),
    #[error("no `--allow` rule covers it")]
    NotListed,
}

impl Rules {
    pub fn new(outbound: bool, allow: &[String], deny: &[String]) -> Result<Self, BadRule> {
        if allow.len() + deny.len() > MAX_RULES {
            return Err(BadRule::TooMany);
        }
        let parse =
            |rules: &[String]| rules.iter().map(|rule| rule.parse()).collect::<Result<_, _>>();
        Ok(Self { outbound, allow: parse(allow)?, deny: parse(deny)? })
    }

    /// `name` is in lower case, with no final dot.
    pub(crate) fn may_look_up(&self, name: &str) -> Result<(), Denial> {
        self.unless_denied(|rule| rule.port.is_none() && rule.has_name(name))?;
        self.if_listed(|rule| rule.has_name(name))
    }

    /// `names` are those whose lookup gave this address.
    pub(crate) fn may_connect(
        &self,
        to: SocketAddrV4,
        names: &[String],
        is_host: bool,
    ) -> Result<(), Denial> {
        self.unless_denied(|rule| rule.covers(to, names))?;
        let guarded = GUARDED.iter().find(|(range, _)| range.contains(to.ip()));
        let (bounds, denial) = match guarded {
            _ if is_host => (Ipv4Net::from(*to.ip()), Denial::Host),
            Some(&(range, kind)) => (range, Denial::Guarded(kind)),
            None => return self.if_listed(|rule| rule.covers(to, names)),
        };
        // A name cannot open these, since whoever runs its zone chooses where it points.
        let opens = |rule: &Rule| matches!(&rule.place, Place::Range(own) if bounds.contains(own));
        self.allow
            .iter()
            .any(|rule| opens(rule) && rule.covers(to, &[]))
            .then_some(())
            .ok_or(denial)
    }

    /// Only such a rule can open the host or a private range.
    pub fn allow_an_address(&self) -> bool {
        self.allow.iter().any(|rule| matches!(rule.place, Place::Range(_)))
    }

    pub(crate) fn allowed_names(&self) -> impl Iterator<Item = &str> {
        self.allow.iter().filter_map(Rule::name)
    }

    fn unless_denied(&self, applies: impl Fn(&Rule) -> bool) -> Result<(), Denial> {
        match self.deny.iter().find(|rule| applies(rule)) {
            _ if !self.outbound => Err(Denial::NoWayOut),
            Some(rule) => Err(Denial::Denied(rule.text.clone())),
            None => Ok(()),
        }
    }

    fn if_listed(&self, applies: impl Fn(&Rule) -> bool) -> Result<(), Denial> {
        (self.allow.is_empty() || self.allow.iter().any(applies))
            .then_some(())
            .ok_or(Denial::NotListed)
    }
}

impl Rule {
    pub fn name(&self) -> Option<&str> {
        if let Place::Name(name) = &self.place { Some(name) } else { None }
    }

    fn has_name(&self, name: &str) -> bool {
        match &self.place {
            Place::Anywhere => true,
            Place::Name(own) => own == name,
            Place::Below(suffix) => name.ends_with(suffix),
            Place::Range(_) => false,
        }
    }

    pub fn covers(&self, to: SocketAddrV4, names: &[String]) -> bool {
        self.port.is_none_or(|port| port == to.port())
            && match &self.place {
                Place::Anywhere => true,
                Place::Range(range) => range.contains(to.ip()),
                _ => names.iter().any(|name| self.has_name(name)),
            }
    }
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let malformed = || BadRule::Malformed(excerpt(text.as_bytes(), 80));
        let lower = text.trim().to_ascii_lowercase();
        let (place, port) = lower.split_once(':').map_or((&*lower, None), |(a, b)| (a, Some(b)));
        let port =
            port.map(|port| port.parse().ok().filter(|&port| port > 0).ok_or_else(malformed));
        let place = match place.strip_suffix('.').unwrap_or(place) {
            "*" => Place::Anywhere,
            one if let Ok(address) = one.parse::<Ipv4Addr>() => Place::Range(address.into()),
            many if let Ok(range) = many.parse::<Ipv4Net>() => Place::Range(range.trunc()),
            below if below.strip_prefix("*.").is_some_and(is_name) => {
                Place::Below(below[1..].into())
            }
            name if is_name(name) => Place::Name(name.into()),
            _ => return Err(malformed()),
        };
        Ok(Self { text: text.trim().into(), place, port: port.transpose()? })
    }
}

/// One that ends in a number is a mistyped address.
fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_BYTES
        && text.split('.').all(|label| is_label(label.as_bytes()))
        && text.rsplit('.').next().is_some_and(|last| !last.bytes().all(|c| c.is_ascii_digit()))
}

pub(crate) fn is_label(label: &[u8]) -> bool {
    (1..=63).contains(&label.len())
        && label.iter().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(c))
}

#[cfg(test)]
mod tests {
    use super::{Denial::*, *};

    fn rules(allow: &str, deny: &str) -> Rules {
        let words = |text: &str| Vec::from_iter(text.split_whitespace().map(str::to_owned));
        Rules::new(true, &words(allow), &words(deny)).unwrap()
    }

    fn connect(rules: &Rules, to: &str, name: &str) -> Result<(), Denial> {
        rules.may_connect(to.parse().unwrap(), &[name.into()], false)
    }

    #[test]
    fn by_default_only_public_addresses_are_open() {
        let closed = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.100.100.200 \
                      100.127.255.255 127.0.0.1 127.255.255.255 168.63.129.16 169.254.0.0 \
                      169.254.169.254 172.16.0.0 172.31.255.255 192.0.0.1 192.0.0.192 192.168.0.0 \
                      192.168.255.255 198.18.0.0 198.19.255.255 224.0.0.1 255.255.255.255";
        let open = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 \
                    128.0.0.0 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.0 \
                    192.167.255.255 192.169.0.0 198.17.255.255 198.20.0.0 223.255.255.255";
        // Neither a wildcard nor a name opens them.
        for rules in [rules("", ""), rules("* 0.0.0.0/0 a.test *.test", "")] {
            let judge = |address| connect(&rules, &format!("{address}:80"), "a.test");
            for address in closed.split(' ') {
                assert!(matches!(judge(address), Err(Guarded(_))), "{address}");
            }
            open.split(' ').for_each(|address| assert_eq!(judge(address), Ok(()), "{address}"));
        }
    }

    #[test]
    fn the_host_opens_only_to_its_own_address() {
        for (allow, expected) in [
            ("", Err(Host)),
            ("* 10.0.0.0/8 a.test", Err(Host)),
            ("10.0.0.7:81", Err(Host)),
            ("10.0.0.7", Ok(())),
        ] {
            let to = "10.0.0.7:80".parse().unwrap();
            assert_eq!(
                rules(allow, "").may_connect(to, &["a.test".into()], true),
                expected,
                "{allow}"
            );
        }
        assert_eq!(rules("", "").may_connect("8.8.8.8:80".parse().unwrap(), &[], true), Err(Host));
    }

    #[test]
    fn an_allow_list_closes_the_rest_and_a_deny_rule_wins() {
        let rules = rules("A.test. *.b.test:443 10.1.0.0/16", "x.b.test 10.1.2.3 *:25");
        for (to, name, expected) in [
            ("8.8.8.8:80", "a.test", Ok(())),
            ("8.8.8.8:80", "not-a.test", Err(NotListed)),
            ("8.8.8.8:443", "deep.in.b.test", Ok(())),
            ("8.8.8.8:80", "in.b.test", Err(NotListed)),
            ("8.8.8.8:443", "b.test", Err(NotListed)),
            ("8.8.8.8:443", "x.b.test", Err(Denied("x.b.test".into()))),
            ("8.8.8.8:25", "a.test", Err(Denied("*:25".into()))),
            ("10.1.9.9:80", "", Ok(())),
            ("10.1.2.3:80", "", Err(Denied("10.1.2.3".into()))),
            ("10.2.0.0:80", "a.test", Err(Guarded("private"))),
        ] {
            assert_eq!(connect(&rules, to, name), expected, "{to} {name}");
        }
        let looked_up =
            ["a.test", "y.b.test", "x.b.test", "c.test"].map(|it| rules.may_look_up(it));
        assert_eq!(looked_up, [Ok(()), Ok(()), Err(Denied("x.b.test".into())), Err(NotListed)]);
    }

    #[test]
    fn published_ports_alone_open_no_way_out() {
        let rules = Rules::new(false, &[], &[]).unwrap();
        assert_eq!(rules.may_look_up("a.test"), Err(NoWayOut));
        assert_eq!(connect(&rules, "8.8.8.8:80", ""), Err(NoWayOut));
    }

    #[test]
    fn a_rule_that_could_never_match_is_refused() {
        let typos = ["", "10.0.0", "10.0.0.256", "10.0.0.0/33", "::1", "a.test:0", "a.test:http"];
        for text in
            typos.into_iter().chain(["https://a.test", "a.test/x", "a*.test", "a..test", "a,b"])
        {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
