//! The daemon's options for who may call it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use turnpoint_coordinator::{Doors, Offers, Tls};

use crate::units;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct AccessChoice {
    /// Its members may use the socket, which makes them as powerful as root
    #[arg(long, value_name = "NAME", value_parser = group)]
    group: Option<u32>,
    /// Serve the API, the page and the metrics here, to the holders of tokens; a port alone is on loopback
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = address)]
    listen: Option<SocketAddr>,
    /// The certificate chain, in PEM; needed beyond loopback
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The name in that certificate, for the addresses that are printed [default: the address, or the host's name]
    #[arg(long, value_name = "HOST", requires = "tls_key")]
    tls_name: Option<String>,
    /// Let anyone ask for this root tree as the image of that name; may be repeated
    #[arg(long, value_name = "NAME=DIR|TAR", value_parser = offer)]
    offer: Vec<(String, String)>,
    /// A registry that tokens' holders may pull public images from; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", default_value = "docker.io")]
    tenant_registry: Vec<String>,
}

impl AccessChoice {
    pub fn options(self) -> Result<(Doors, Offers)> {
        let tls = self
            .tls_cert
            .zip(self.tls_key)
            .map(|(chain, key)| Tls::read(&chain, &key, self.tls_name));
        let doors = Doors { group: self.group, listen: self.listen, tls: tls.transpose()? };
        Ok((
            doors,
            Offers { trees: self.offer.into_iter().collect(), registries: self.tenant_registry },
        ))
    }
}

pub fn address(text: &str) -> Result<SocketAddr> {
    let on_loopback = text.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .ok()
        .or(text.parse().ok())
        .context("use a port, or an address and a port such as 127.0.0.1:7870")
}

fn group(name: &str) -> Result<u32> {
    let found = nix::unistd::Group::from_name(name)?.map(|it| it.gid.as_raw());
    found.or(name.parse().ok()).context("there is no such group; `groupadd --system` makes one")
}

fn offer(text: &str) -> Result<(String, String)> {
    let (name, path) = units::pair(text)?;
    ensure!(!name.is_empty() && !name.starts_with('/'), "a name cannot be empty, or start with /");
    Ok((name, units::absolute(&path)?))
}
