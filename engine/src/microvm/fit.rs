//! What a host must have to restore a microVM's image. It is a JSON file in the image, and in the
//! directory of each instance.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub const NAME: &str = "fit.json";
const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Version(pub [u32; 3]);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    /// Of the whole image.
    format: u32,
    pub firecracker: Version,
    /// Of Firecracker's own format.
    pub snapshots: Version,
    /// The guest has seen these since it booted, and may use any of them.
    vendor: String,
    features: Vec<String>,
}

impl Fit {
    pub fn of_this_host(firecracker: Version, snapshots: Version) -> Self {
        let (vendor, features) = crate::traits::processor();
        Self { format: FORMAT, firecracker, snapshots, vendor, features }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let fit = serde_json::from_slice::<serde_json::Value>(bytes).unwrap_or_default();
        if fit["format"].as_u64() > Some(FORMAT.into()) {
            return Err(Error::Newer(
                "the microVM's image is from a newer Turnpoint; upgrade to use it".into(),
            ));
        }
        serde_json::from_value(fit)
            .map_err(|cause| Error::Corrupt(format!("the microVM's image is damaged: {cause}")))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it has no map")
    }

    /// What the snapshots of a guest will need, once this image of it is restored on that host.
    pub fn restored_on(self, host: &Self) -> Result<Self> {
        let ([major, minor, _], [host_major, host_minor, _]) = (self.snapshots.0, host.snapshots.0);
        let lacking =
            Vec::from_iter(self.features.iter().filter(|it| !host.features.contains(it)).cloned());
        let why = if major != host_major || minor > host_minor {
            format!(
                "it was saved by Firecracker {}, whose snapshots {} cannot load; name that one with `serve --firecracker`",
                self.firecracker, host.firecracker
            )
        } else if self.vendor != host.vendor {
            format!(
                "it was saved on an {} processor, and this is an {}; use a host like that",
                self.vendor, host.vendor
            )
        } else if !lacking.is_empty() {
            format!(
                "this processor lacks {}, which its guest may use; use a host that has them",
                lacking.join(", ")
            )
        } else {
            return Ok(Self { vendor: self.vendor, features: self.features, ..host.clone() });
        };
        Err(Error::Unfit(format!(
            "cannot restore the microVM's memory: {why}, or restore with `--files-only`"
        )))
    }
}

impl Version {
    /// The first word such as `v1.2.3`.
    pub fn find_in(text: &str) -> Option<Self> {
        text.split_whitespace().find_map(|word| {
            let numbers =
                word.strip_prefix('v')?.split(['.', '-']).take(3).map(|it| it.parse().ok());
            numbers.collect::<Option<Vec<_>>>()?.try_into().ok().map(Self)
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(out, "{major}.{minor}.{patch}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, spelled out: a change that breaks this test needs a new format and a migration.
    const STORED: &str = r#"{"format":1,"firecracker":[1,16,1],"snapshots":[10,1,0],"vendor":"AuthenticAMD","features":["aes","avx2"]}"#;

    fn restore_on_a_host_with(from: &str, to: &str) -> Result<Fit> {
        let host = Fit::decode(STORED.replace(from, to).as_bytes())?;
        Fit::decode(STORED.as_bytes())?.restored_on(&host)
    }

    #[test]
    fn a_host_that_does_not_fit_is_refused_with_the_reason() {
        for (from, to, reason) in [
            ("[10,1,0]", "[11,1,0]", "saved by Firecracker 1.16.1"),
            ("[10,1,0]", "[10,0,9]", "saved by Firecracker 1.16.1"),
            ("AuthenticAMD", "GenuineIntel", "saved on an AuthenticAMD processor"),
            (r#","avx2""#, "", "lacks avx2,"),
            (r#""format":1"#, r#""format":2"#, "from a newer Turnpoint"),
        ] {
            let refusal = restore_on_a_host_with(from, to).unwrap_err().to_string();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }

    #[test]
    fn a_guest_needs_no_more_for_having_run_on_a_better_host() {
        let fit = restore_on_a_host_with(r#""aes""#, r#""aes","sha""#).unwrap();
        assert_eq!(fit.encode(), STORED.as_bytes());
        assert_eq!(
            restore_on_a_host_with("[10,1,0]", "[10,2,0]").unwrap().snapshots,
            Version([10, 2, 0])
        );
    }

    #[test]
    fn a_version_is_found_among_other_words() {
        let found = ["Firecracker v1.17.0-dev\n", "very v9.0.0", "v1.2", ""].map(Version::find_in);
        assert_eq!(found, [Some(Version([1, 17, 0])), Some(Version([9, 0, 0])), None, None]);
    }
}
