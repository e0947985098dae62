//! How a piece is stored.
//!
//! ```text
//! plain       0, a zstd frame
//! encrypted   1, 8 bytes that name the key, a nonce of 12, the frame under AES-256-GCM, its tag
//! ```
//!
//! Each piece has a key of its own, derived from the fleet's and its path, so it opens at no other path.

use std::str::FromStr;

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    rand::{SystemRandom, generate},
};

use crate::{Error, PIECE_BYTES, Result};

const PLAIN: u8 = 0;
const ENCRYPTED: u8 = 1;
const NAME_BYTES: usize = 8;
const LEVEL: i32 = 1;

/// The first encrypts, and any of them decrypts. With none, pieces are plain.
#[derive(Clone, Default)]
pub struct Keys(Vec<[u8; 32]>);

impl FromStr for Keys {
    type Err = Error;

    /// One on each line, in hexadecimal.
    fn from_str(text: &str) -> Result<Self> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let keys =
            lines.filter(|(_, it)| !it.is_empty() && !it.starts_with('#')).map(|(number, line)| {
                let key = blake3::Hash::from_hex(line).map(|it| *it.as_bytes());
                key.map_err(|_| {
                    Error::Invalid(format!(
                        "line {number} is no key; `openssl rand -hex 32` makes one"
                    ))
                })
            });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        (!keys.is_empty())
            .then_some(Self(keys))
            .ok_or_else(|| Error::Invalid("it has no key; `openssl rand -hex 32` makes one".into()))
    }
}

impl Keys {
    pub(crate) fn names(&self) -> Vec<String> {
        self.0.iter().map(|it| format!("{:016x}", u64::from_be_bytes(name_of(it)))).collect()
    }

    pub(crate) fn seal(&self, path: &str, data: &[u8]) -> Result<Vec<u8>> {
        let failed =
            |why: &dyn ToString| Error::Invalid(format!("cannot pack {path}: {}", why.to_string()));
        let mut frame = zstd::bulk::compress(data, LEVEL).map_err(|it| failed(&it))?;
        let Some(key) = self.0.first() else { return Ok([&[PLAIN], &frame[..]].concat()) };
        let nonce: [u8; NONCE_LEN] =
            generate(&SystemRandom::new()).map_err(|it| failed(&it))?.expose();
        let sealed = own_key(key, path).seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut frame,
        );
        sealed
            .map(|()| [&[ENCRYPTED], &name_of(key)[..], &nonce, &frame].concat())
            .map_err(|it| failed(&it))
    }

    pub(crate) fn open(&self, path: &str, mut stored: Vec<u8>) -> Result<Vec<u8>> {
        let damaged = || Error::Damaged(path.into(), "is damaged");
        let frame = match stored.split_first_mut().ok_or_else(damaged)? {
            (&mut PLAIN, frame) => frame,
            (&mut ENCRYPTED, rest) => {
                let (name, rest) =
                    rest.split_first_chunk_mut::<NAME_BYTES>().ok_or_else(damaged)?;
                let (nonce, sealed) =
                    rest.split_first_chunk_mut::<NONCE_LEN>().ok_or_else(damaged)?;
                let key = self
                    .0
                    .iter()
                    .find(|it| name_of(it) == *name)
                    .ok_or_else(|| Error::NoKey(path.into()))?;
                let nonce = Nonce::assume_unique_for_key(*nonce);
                own_key(key, path)
                    .open_in_place(nonce, Aad::empty(), sealed)
                    .map_err(|_| damaged())?
            }
            _ => return Err(Error::Newer(path.into())),
        };
        zstd::bulk::decompress(frame, PIECE_BYTES as usize).map_err(|_| damaged())
    }
}

fn name_of(key: &[u8; 32]) -> [u8; NAME_BYTES] {
    blake3::derive_key("turnpoint store key name 1", key).as_chunks().0[0]
}

fn own_key(key: &[u8; 32], path: &str) -> LessSafeKey {
    let own = blake3::derive_key("turnpoint store piece 1", &[key, path.as_bytes()].concat());
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &own).expect("it has the cipher's length"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_keys_reads_as_it_was_saved() {
        let keys: Keys =
            format!("\u{feff}# New\r\n{}\r\n\r\n {} ", "aB".repeat(32), "01".repeat(32))
                .parse()
                .unwrap();
        assert_eq!(keys.0, [[0xab; 32], [1; 32]]);
        for (text, cause) in [("\n", "no key"), ("\nhunter2", "line 2 is no key")] {
            let said = text.parse::<Keys>().err().unwrap().to_string();
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        }
    }
}
