//! OCI images that tests make, and a real registry to push them to.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Run, Running, scratch, setting, wait_until};

pub const LOGIN: &str = "ann:open-sesame";
const HTPASSWD: &str = "ann:$2b$04$fmsdIQUIuh5HXPY8p5X41uNLBpIi8XHGgnODxlNSetk6zdH8bJ30W\n";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

#[derive(Clone)]
pub struct Layer {
    pub stored: Vec<u8>,
    /// Of the archive before it was compressed.
    pub content: String,
}

#[derive(Clone)]
pub struct Image {
    pub layers: Vec<Layer>,
    pub process: Value,
    pub architecture: &'static str,
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

impl Layer {
    pub fn plain(tar: Vec<u8>) -> Self {
        Self { content: digest(&tar), stored: tar }
    }

    pub fn of_tree(root: &Path) -> Self {
        let ran = Command::new("tar").args(["--numeric-owner", "-cC"]).arg(root).arg(".").run();
        assert_eq!(ran.code, Some(0), "{}", ran.stderr);
        Self::plain(ran.stdout)
    }
}

impl Image {
    pub fn of(layers: impl IntoIterator<Item = Layer>) -> Self {
        Self { layers: layers.into_iter().collect(), process: Value::Null, architecture: "amd64" }
    }

    pub fn config(&self) -> Vec<u8> {
        let contents = Vec::from_iter(self.layers.iter().map(|layer| &layer.content));
        let root = json!({"type": "layers", "diff_ids": contents});
        let config = json!({"os": "linux", "architecture": self.architecture, "config": self.process, "rootfs": root});
        config.to_string().into()
    }

    fn manifest(&self) -> Vec<u8> {
        let config = describe("application/vnd.oci.image.config.v1+json", &self.config());
        let layers = self
            .layers
            .iter()
            .map(|it| describe("application/vnd.oci.image.layer.v1.tar", &it.stored));
        let layers = Vec::from_iter(layers);
        json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers})
            .to_string()
            .into()
    }

    /// Adds it to the OCI layout in `folder`, which is made if need be.
    pub fn lay_out(&self, folder: &Path, tag: &str) {
        let (blobs, manifest) = (folder.join("blobs/sha256"), self.manifest());
        fs::create_dir_all(&blobs).unwrap();
        for blob in self.layers.iter().map(|layer| &layer.stored).chain([&self.config(), &manifest])
        {
            fs::write(blobs.join(&digest(blob)[7..]), blob).unwrap();
        }
        let index =
            fs::read(folder.join("index.json")).map(|it| serde_json::from_slice(&it).unwrap());
        let mut index: Value = index.unwrap_or(json!({"schemaVersion": 2, "manifests": []}));
        let mut entry = describe(MANIFEST, &manifest);
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        index["manifests"].as_array_mut().unwrap().push(entry);
        fs::write(folder.join("index.json"), index.to_string()).unwrap();
    }
}

fn describe(kind: &str, blob: &[u8]) -> Value {
    json!({"mediaType": kind, "digest": digest(blob), "size": blob.len()})
}

/// Debian's `docker-registry`, on loopback.
pub struct Registry {
    pub host: String,
    scheme: &'static str,
    wrapper: Vec<String>,
    process: Running,
    folder: tempfile::TempDir,
}

impl Registry {
    /// A guarded one has TLS, and wants [`LOGIN`]. `wrapper` is a command to run it through.
    pub fn start(is_guarded: bool, wrapper: &[String]) -> Self {
        let folder = scratch();
        let at = |name| folder.path().join(name);
        let mut settings = json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": at("data")}},
            "http": {"addr": "127.0.0.1:0"},
        });
        if is_guarded {
            let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key \
                        -out certificate -subj /CN=registry -addext subjectAltName=IP:127.0.0.1 \
                        -addext basicConstraints=CA:FALSE";
            Command::new("sh").args(["-c", make]).current_dir(&folder).run().ok();
            fs::write(at("htpasswd"), HTPASSWD).unwrap();
            settings["auth"] = json!({"htpasswd": {"realm": "test", "path": at("htpasswd")}});
            settings["http"]["tls"] = json!({"certificate": at("certificate"), "key": at("key")});
        }
        fs::write(at("settings"), settings.to_string()).unwrap();
        let process =
            crate::through(wrapper, setting("REGISTRY")).arg("serve").arg(at("settings")).start();
        let address = || {
            let log = String::from_utf8_lossy(&process.said()[1]).into_owned();
            Some(log.split_once("listening on ")?.1.split([',', '"']).next()?.to_owned())
        };
        wait_until("the registry listens", || address().is_some());
        let (host, scheme) = (address().unwrap(), if is_guarded { "https" } else { "http" });
        Self { host, scheme, wrapper: wrapper.into(), process, folder }
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("certificate")
    }

    /// Returns its reference. Several images make an index.
    pub fn push(&self, name: &str, images: &[&Image]) -> String {
        let base = format!("{}://{}/v2/{name}", self.scheme, self.host);
        let put = |tag: &str, kind, body: &[u8]| {
            self.send("PUT", &format!("{base}/manifests/{tag}"), kind, body);
        };
        let mut entries = Vec::new();
        for image in images {
            for blob in image.layers.iter().map(|layer| &layer.stored).chain([&image.config()]) {
                let kind = "application/octet-stream";
                let upload = self.send("POST", &format!("{base}/blobs/uploads/"), kind, b"");
                self.send("PUT", &format!("{upload}&digest={}", digest(blob)), kind, blob);
            }
            put("latest", MANIFEST, &image.manifest());
            entries.push(describe(MANIFEST, &image.manifest()));
            entries.last_mut().unwrap()["platform"] =
                json!({"os": "linux", "architecture": image.architecture});
        }
        if images.len() > 1 {
            let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries});
            put("latest", INDEX, index.to_string().as_bytes());
        }
        format!("{}/{name}", self.host)
    }

    /// How often it has sent this blob.
    pub fn downloads(&self, blob: &[u8]) -> usize {
        let (log, end) = (self.process.said(), format!("/blobs/{} HTTP", digest(blob)));
        String::from_utf8_lossy(&log[0])
            .lines()
            .filter(|it| it.contains("\"GET ") && it.contains(&end))
            .count()
    }

    /// Where it keeps a blob.
    pub fn file_of(&self, blob: &[u8]) -> PathBuf {
        let hex = &digest(blob)[7..];
        self.folder
            .path()
            .join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// Returns the answer's `Location`.
    fn send(&self, method: &str, url: &str, kind: &str, body: &[u8]) -> String {
        let mut curl = crate::through(&self.wrapper, "curl");
        curl.args([
            "-sSfk",
            "--noproxy",
            "*",
            "-i",
            "-u",
            LOGIN,
            "-X",
            method,
            "--data-binary",
            "@-",
            url,
        ]);
        let head =
            curl.arg("-H").arg(format!("Content-Type: {kind}")).start_with(body).finish().ok();
        let location = head.lines().find(|line| line.to_lowercase().starts_with("location: "));
        location.map_or("", |line| &line[10..]).into()
    }
}
