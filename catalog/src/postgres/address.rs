//! Which PostgreSQL to use, and how to trust it.

use std::{error::Error as _, net::IpAddr, str::FromStr, sync::Arc, time::Duration};

use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Error, Result};

/// A `postgres://` URL. It may hold a password, so it is never shown.
#[derive(Clone)]
pub struct Address(pub(super) Config);

impl FromStr for Address {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let unfit = |why: &dyn ToString| {
            Error::Refused(format!("the catalog's URL cannot be used: {}", why.to_string()))
        };
        if !["postgres://", "postgresql://"].iter().any(|it| url.starts_with(it)) {
            return Err(unfit(&"it must start with postgres://"));
        }
        // A certificate is always verified, so these are one mode.
        let url = ["verify-full", "verify-ca"].iter().fold(url.to_owned(), |url, mode| {
            url.replace(&format!("sslmode={mode}"), "sslmode=require")
        });
        let mut config = Config::from_str(&url).map_err(|error| {
            unfit(&error.source().map_or(error.to_string(), ToString::to_string))
        })?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(unfit(&"it names no host"));
        }
        if config.get_ssl_mode() == SslMode::Prefer {
            let is_near = |host: &Host| match host {
                Host::Tcp(name) => {
                    name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
                }
                Host::Unix(_) => true,
            };
            let is_near =
                config.get_hostaddrs().is_empty() && config.get_hosts().iter().all(is_near);
            config.ssl_mode(if is_near { SslMode::Disable } else { SslMode::Require });
        }
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(2));
        }
        // Of several hosts, it finds the primary.
        config.target_session_attrs(TargetSessionAttrs::ReadWrite).application_name("turnpoint");
        Ok(Self(config))
    }
}

impl Address {
    pub(super) fn connector(&self) -> MakeRustlsConnect {
        let mut roots = rustls::RootCertStore::empty();
        if self.0.get_ssl_mode() != SslMode::Disable {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        #[allow(deprecated, reason = "the other provider takes minutes to compile")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring has the usual versions");
        MakeRustlsConnect::new(config.with_root_certificates(roots).with_no_client_auth())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_required_beyond_this_machine_unless_it_is_turned_off() {
        for (url, expected) in [
            ("postgres://db.example/fleet", SslMode::Require),
            ("postgres://localhost,db.example/fleet", SslMode::Require),
            ("postgres://db.example/fleet?sslmode=disable", SslMode::Disable),
            ("postgresql://127.0.0.1/fleet", SslMode::Disable),
            ("postgres:///fleet?host=/run/postgresql", SslMode::Disable),
            ("postgres://localhost/fleet?sslmode=verify-full", SslMode::Require),
        ] {
            assert_eq!(url.parse::<Address>().unwrap().0.get_ssl_mode(), expected, "{url}");
        }
    }

    #[test]
    fn a_refusal_names_the_cause_and_not_the_password() {
        for (url, cause) in [
            ("mysql://me:hunter2@db/fleet", "postgres://"),
            ("postgres://me:hunter2@db:port/fleet", "port"),
            ("postgres://me:hunter2@db/fleet?colour=red", "colour"),
            ("postgres://me:hunter2@/fleet", "no host"),
        ] {
            let said = url.parse::<Address>().err().unwrap().to_string();
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        }
    }
}
