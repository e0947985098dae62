//! Reads the values of `create`'s options.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use turnpoint_proto::v1::{Copy, Mount, Port};

use crate::units::absolute;

/// How skopeo and Podman say that an image is in a file.
const TRANSPORTS: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_ENDINGS: [&str; 5] = [".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.zst"];

/// A folder that happens to be called `python` does not stand in for that image.
pub fn image(text: &str) -> Result<String> {
    if let Some(path) = TRANSPORTS.iter().find_map(|transport| text.strip_prefix(transport)) {
        return absolute(path);
    }
    let first = text.split(':').next().unwrap_or(text);
    let is_archive = ARCHIVE_ENDINGS.iter().any(|ending| first.ends_with(ending));
    if text.starts_with(['/', '.']) || is_archive && Path::new(first).is_file() {
        return absolute(text);
    }
    Ok(text.strip_prefix("docker://").unwrap_or(text).into())
}

pub fn docker_config() -> Option<String> {
    let chosen = env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(PathBuf::from);
    let folder = chosen.or_else(|| Some(env::home_dir()?.join(".docker")))?;
    absolute(folder.join("config.json").to_str()?).ok()
}

pub fn copy(text: &str) -> Result<Copy> {
    let (host, path) = text.rsplit_once(":/").context("use HOST:PATH, where PATH is absolute")?;
    ensure!(!host.is_empty(), "the host's path is missing");
    Ok(Copy { host: absolute(host)?, path: format!("/{path}") })
}

pub fn mount(text: &str) -> Result<Mount> {
    let Copy { host, path } = copy(text)?;
    let (path, mode) = path.split_once(':').unwrap_or((&path, "rw"));
    // A misspelt `ro` must not leave the folder writable.
    ensure!(matches!(mode, "ro" | "rw"), "only :ro or :rw may follow PATH");
    Ok(Mount { host, path: path.into(), read_only: mode == "ro" })
}

pub fn port(text: &str) -> Result<Port> {
    let mut parts = text.strip_suffix("/tcp").unwrap_or(text).rsplitn(3, ':');
    let mut number = || match parts.next().unwrap_or_default() {
        "" => Ok(0),
        digits => {
            digits.parse::<u16>().map(u32::from).ok().context("use a TCP port, from 1 to 65535")
        }
    };
    let (port, host_port) = (number()?, number()?);
    let host_address = parts.next().unwrap_or_default().trim_matches(['[', ']']).into();
    Ok(Port { port, host_address, host_port })
}

pub fn label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    Ok((key.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_writable_only_if_nothing_says_otherwise() {
        let read = |text| mount(text).map(|it| (it.host, it.path, it.read_only)).ok();
        assert_eq!(read("/a:b:/c:ro"), Some(("/a:b".into(), "/c".into(), true)));
        assert_eq!(read("/a:/c"), Some(("/a".into(), "/c".into(), false)));
        assert_eq!(
            ["/a:/c:RO", "/a:/c:readonly", "/a:c", "/a", ":/c"].map(read),
            [const { None }; 5]
        );
    }

    #[test]
    fn a_port_is_written_as_for_docker() {
        let read = |text| port(text).map(|it| (it.host_address, it.host_port, it.port)).ok();
        assert_eq!(read("80"), Some(("".into(), 0, 80)));
        assert_eq!(read("[::1]:81:80/tcp"), Some(("::1".into(), 81, 80)));
        assert_eq!(read("0.0.0.0::80"), Some(("0.0.0.0".into(), 0, 80)));
        assert_eq!(["53/udp", "70000", "1-9"].map(read), [const { None }; 3]);
    }

    #[test]
    fn an_image_is_a_file_only_if_it_looks_like_one() {
        assert_eq!(image("src").unwrap(), "src");
        assert_eq!(image("docker://a.io/b:1").unwrap(), "a.io/b:1");
        assert_eq!(image("oci:/layout:v1").unwrap(), "/layout:v1");
        assert!(image("./src").unwrap().starts_with('/'));
    }
}
