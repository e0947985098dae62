//! Parses an entry's pax records, each `LENGTH KEY=VALUE\n`, where the length counts all of it.
//!
//! The `tar` crate splits them at newlines instead, and so loses any name or binary attribute that
//! has one.

use std::str::{self, FromStr};

use rustix::fs::Timespec;

#[derive(Debug, Default, PartialEq)]
pub struct Pax {
    pub path: Option<Vec<u8>>,
    pub link_target: Option<Vec<u8>>,
    pub size_bytes: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub mtime: Option<Timespec>,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The entry's data is a map of holes and the parts between them, not the file's content.
    pub sparse: bool,
}

/// `None` if the records are malformed.
pub fn parse(mut records: &[u8]) -> Option<Pax> {
    let mut pax = Pax::default();
    while records.first().is_some_and(|byte| *byte != 0) {
        let (length, _) = split_at_byte(records, b' ')?;
        let record = records.split_off(..number::<usize>(length)?)?;
        let (_, pair) = split_at_byte(record.strip_suffix(b"\n")?, b' ')?;
        let (key, value) = split_at_byte(pair, b'=')?;
        match key {
            b"path" => pax.path = Some(value.to_vec()),
            b"linkpath" => pax.link_target = Some(value.to_vec()),
            b"size" => pax.size_bytes = Some(number(value)?),
            b"uid" => pax.uid = Some(number(value)?),
            b"gid" => pax.gid = Some(number(value)?),
            b"mtime" => pax.mtime = Some(time(value)?),
            _ if key.starts_with(b"GNU.sparse.") => pax.sparse = true,
            _ => pax.xattrs.extend(
                key.strip_prefix(b"SCHILY.xattr.").map(|name| (name.to_vec(), value.to_vec())),
            ),
        }
    }
    Some(pax)
}

/// Decimal seconds, perhaps negative, perhaps with a fraction.
fn time(text: &[u8]) -> Option<Timespec> {
    let (whole, fraction) = split_at_byte(text, b'.').unwrap_or((text, b""));
    let digits: Vec<u8> = fraction.iter().copied().chain([b'0'; 9]).take(9).collect();
    let whole_time = Timespec { tv_sec: number(whole)?, tv_nsec: 0 };
    let fraction = Timespec { tv_sec: 0, tv_nsec: number::<u32>(&digits)?.into() };
    if whole.starts_with(b"-") {
        whole_time.checked_sub(fraction)
    } else {
        whole_time.checked_add(fraction)
    }
}

fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn split_at_byte(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = bytes.iter().position(|byte| *byte == separator)?;
    Some((&bytes[..index], &bytes[index + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_may_hold_newlines() {
        let pax = parse(b"12 path=a\nb\n27 SCHILY.xattr.user.k=\n=\n\n10 uid=70\n").unwrap();
        assert_eq!(pax.path.unwrap(), b"a\nb");
        assert_eq!(pax.xattrs, [(b"user.k".to_vec(), b"\n=\n".to_vec())]);
        assert_eq!(pax.uid, Some(70));
    }

    #[test]
    fn times_keep_their_fraction() {
        for (text, tv_sec, tv_nsec) in [
            ("7", 7, 0),
            ("7.25", 7, 250_000_000),
            ("7.0000000019", 7, 1),
            ("-0.25", -1, 750_000_000),
        ] {
            assert_eq!(time(text.as_bytes()), Some(Timespec { tv_sec, tv_nsec }), "{text}");
        }
    }

    #[test]
    fn malformed_records_are_refused() {
        for records in ["0 a=b\n", "99 a=b\n", "6 a=bc", "6 abc\n", "x a=b\n", "9 uid=-1\n", "path"]
        {
            assert_eq!(parse(records.as_bytes()), None, "{records:?}");
        }
    }
}
