//! The daemon's options for a fleet, and the verb that brings a single host into one.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::{builder::TypedValueParser, error::ErrorKind};
use serde_json::json;
use turnpoint_catalog::Address;
use turnpoint_coordinator::{FleetOptions, move_catalog};
use turnpoint_engine::StateDir;
use turnpoint_model::Name;
use turnpoint_remote::{Bucket, Keys};

use super::{proxy::web_address, require_root};
use crate::{output, units};

#[derive(clap::Args)]
#[command(next_help_heading = "Fleet")]
pub struct FleetChoice {
    /// Keep the catalog in this PostgreSQL database, along with every other host that does; its password may be in PGPASSWORD
    #[arg(long, value_name = "URL", env = "TURNPOINT_CATALOG", hide_env_values = true, value_parser = Unshown)]
    catalog: Option<Address>,
    /// The most connections that it makes to that, besides one for its lease
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=256))]
    catalog_connections: u16,
    /// What this host is called there [default: the machine's name]
    #[arg(long, value_name = "NAME", env = "TURNPOINT_HOST_NAME")]
    host_name: Option<Name>,
    /// How long it may be out of touch before others take its sandboxes over; use the same on every host
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = lease)]
    lease: Duration,
    /// Upload checkpoints here; keys and the region come from the usual AWS_ variables
    #[arg(long, value_name = "s3://BUCKET[/PATH]")]
    store: Option<String>,
    /// The address of an S3 server other than Amazon's
    #[arg(long, value_name = "URL", value_parser = web_address)]
    store_endpoint: Option<turnpoint_llm::Url>,
    /// Encrypt uploads with the first key in this file, and read them with any
    #[arg(long, value_name = "FILE")]
    store_key_file: Option<PathBuf>,
    /// The most that it uploads in a second [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    upload_bandwidth: Option<u64>,
    /// Hold a sandbox's gate while it has an older checkpoint than this that is not uploaded
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = units::duration_ms)]
    max_lag: u64,
}

/// With the daemon stopped, move a single host's catalog into PostgreSQL; its sandboxes keep running
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint move-catalog --catalog postgres://turnpoint@db.internal/turnpoint

From then on the daemon needs the same --catalog. With --store too, it uploads every checkpoint that it has.")]
pub struct MoveCatalog {
    /// The fleet's database
    #[arg(long, value_name = "URL", env = "TURNPOINT_CATALOG", hide_env_values = true, value_parser = Unshown)]
    catalog: Address,
}

/// A URL may hold a password, which the usual complaint would repeat.
#[derive(Clone)]
struct Unshown;

impl TypedValueParser for Unshown {
    type Value = Address;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Address, clap::Error> {
        text.to_string_lossy()
            .trim()
            .parse()
            .map_err(|why| clap::Error::raw(ErrorKind::ValueValidation, format!("{why}\n")))
    }
}

fn lease(text: &str) -> Result<Duration> {
    let ms = units::duration_ms(text)?;
    ensure!((500..=3_600_000).contains(&ms), "a lease is from 500ms to an hour");
    Ok(Duration::from_millis(ms))
}

impl FleetChoice {
    pub fn options(self) -> Result<Option<FleetOptions>> {
        let has_store_options = self.store_endpoint.is_some()
            || self.store_key_file.is_some()
            || self.upload_bandwidth.is_some();
        ensure!(
            self.store.is_some() || !has_store_options,
            "`store-endpoint`, `store-key-file` and `upload-bandwidth` need `store`"
        );
        ensure!(
            self.catalog.is_some() || self.store.is_none(),
            "`store` needs `catalog`, since only that says what the store has"
        );
        let Some(catalog) = self.catalog else { return Ok(None) };
        let own = || rustix::system::uname().nodename().to_string_lossy().parse();
        let name =
            self.host_name.map_or_else(own, Ok).context("choose a name with `--host-name`")?;
        let keys = self.store_key_file.as_deref().map(read_keys).transpose()?.unwrap_or_default();
        let endpoint = self.store_endpoint.map(|it| it.as_str().trim_end_matches('/').into());
        let open = |url: String| {
            let options = turnpoint_remote::Options {
                url: url.clone(),
                endpoint,
                keys,
                upload_bytes_per_second: self.upload_bandwidth,
            };
            Bucket::open(options).map(|bucket| (url, bucket))
        };
        let (store, max_lag) =
            (self.store.map(open).transpose()?, Duration::from_millis(self.max_lag));
        Ok(Some(FleetOptions {
            catalog,
            connections: self.catalog_connections,
            name,
            lease: self.lease,
            store,
            max_lag,
        }))
    }
}

fn read_keys(path: &Path) -> Result<Keys> {
    let read = || anyhow::Ok(std::fs::read_to_string(path)?.parse()?);
    read().with_context(|| format!("cannot use the keys in {}", path.display()))
}

impl MoveCatalog {
    pub fn run(self, state_dir: &Path, json: bool) -> Result<()> {
        require_root("move-catalog")?;
        ensure!(state_dir.exists(), "there is no state directory at {}", state_dir.display());
        let (state, runtime) =
            (StateDir::lock(state_dir)?, tokio::runtime::Runtime::new().context("cannot start")?);
        let sandboxes = runtime.block_on(move_catalog(&state, self.catalog))?;
        match json {
            true => output::json(&json!({"sandboxes": sandboxes})),
            false => output::line(&format!(
                "sandboxes moved: {sandboxes}; start the daemon with the same `--catalog`"
            )),
        }
    }
}
