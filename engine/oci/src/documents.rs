//! The parts of an image's JSON that a sandbox needs, in OCI's spelling and in Docker's. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use turnpoint_model::{Defaults, excerpt};

use crate::{Error, Result, blob::Sha256};

pub const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_LAYERS: usize = 512;
const MAX_NESTED_INDEXES: usize = 4;
const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Sha256,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn platform(&self) -> Option<String> {
        self.platform.as_ref().map(|it| format!("{}/{}", it.os, it.architecture))
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

/// An index, or a manifest.
#[derive(Deserialize)]
pub struct Listing {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub struct Config {
    /// Each layer's digest once it is decompressed.
    pub contents: Vec<Sha256>,
    pub defaults: Defaults,
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(Error::Bad(format!("its {what} is over {} MiB", MAX_DOCUMENT_BYTES >> 20)));
    }
    serde_json::from_slice(without_bom(bytes)).map_err(|cause| {
        Error::Bad(format!(
            "its {what} is malformed: {}",
            excerpt(cause.to_string().as_bytes(), 200)
        ))
    })
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

impl Listing {
    /// Follows indexes to this platform's manifest. `read` gives a document by its digest.
    pub fn resolve(mut self, read: impl Fn(&Descriptor) -> Result<Vec<u8>>) -> Result<Manifest> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let entries = match self {
                Self { config: Some(config), layers: Some(layers), .. } => {
                    return Ok(Manifest { config, layers });
                }
                Self { manifests: Some(entries), .. } => entries,
                _ => break,
            };
            let fits = |entry: &&Descriptor| entry.platform.as_ref().is_none_or(Platform::fits);
            let Some(entry) = entries.iter().find(fits) else {
                return Err(Platform::unfit(entries.iter().flat_map(|entry| &entry.platform)));
            };
            let bytes = read(entry)?;
            entry.digest.must_be(Sha256::of(&bytes), "its manifest")?;
            self = parse(&bytes, "manifest")?;
        }
        Err(Error::Bad(
            "its manifest is not that of an OCI image, or of Docker's second format".into(),
        ))
    }
}

impl Platform {
    fn fits(&self) -> bool {
        matches!((&*self.os, &*self.architecture), ("linux" | "", "amd64" | ""))
    }

    fn unfit<'a>(found: impl Iterator<Item = &'a Self>) -> Error {
        let names = Vec::from_iter(found.map(|it| format!("{}/{}", it.os, it.architecture)));
        let names = excerpt(names.join(", ").as_bytes(), 300);
        Error::Bad(format!("it is not built for linux/amd64, only for: {names}"))
    }
}

impl Config {
    pub fn parse(bytes: &[u8], layers: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct Whole {
            #[serde(flatten)]
            platform: Platform,
            config: Option<Process>,
            rootfs: Root,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Process {
            env: Option<Vec<String>>,
            user: Option<String>,
            working_dir: Option<String>,
        }
        #[derive(Deserialize)]
        struct Root {
            diff_ids: Vec<Sha256>,
        }

        let Whole { platform, config, rootfs } = parse(bytes, "configuration")?;
        if !platform.fits() {
            return Err(Platform::unfit([&platform].into_iter()));
        }
        if layers > MAX_LAYERS {
            return Err(Error::Bad(format!(
                "it has {layers} layers, and may have up to {MAX_LAYERS}"
            )));
        }
        if rootfs.diff_ids.len() != layers {
            let listed = rootfs.diff_ids.len();
            return Err(Error::Bad(format!(
                "it has {layers} layers, but its configuration lists {listed}"
            )));
        }
        let Process { env, user, working_dir } = config.unwrap_or_default();
        let texts = || env.iter().flatten().chain(&user).chain(&working_dir);
        if texts().any(|text| text.contains('\0'))
            || texts().map(String::len).sum::<usize>() > MAX_ENVIRONMENT_BYTES
        {
            return Err(Error::Bad("its environment holds a zero byte, or is over 1 MiB".into()));
        }
        let variables = env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let variables = variables.filter(|(name, _)| !name.is_empty());
        let directory = working_dir.filter(|it| !it.is_empty());
        let defaults = Defaults {
            environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            user: user.filter(|user| !user.is_empty()),
            directory: directory.map(|it| format!("/{}", it.trim_start_matches('/'))),
        };
        Ok(Self { contents: rootfs.diff_ids, defaults })
    }
}
