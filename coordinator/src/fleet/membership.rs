//! Ties a state directory to one catalog. Any other would know of none of its sandboxes, and have them removed.

use std::{sync::Arc, time::Duration};

use turnpoint_catalog::{Address, Catalog, Database, Fleet, unix_ms};
use turnpoint_engine::{Engine, Membership, StateDir, random};
use turnpoint_model::Digest;

use super::{FETCHES_AT_ONCE, Member, Options};
use crate::{Error, Result, remote::Remote};

/// For the one transaction of a move.
const MOVING_PATIENCE: Duration = Duration::from_secs(60);

impl Member {
    /// With no options, the catalog is the state directory's own.
    pub async fn join(
        engine: &Engine,
        options: Option<Options>,
    ) -> Result<(Box<dyn Catalog>, Option<Self>, Option<Remote>)> {
        let state = &engine.store.state;
        let refuse = |why: &str| Err(Error::Refused(format!("{} {why}", state.path().display())));
        let Some(Options { catalog, connections, name, lease, store, max_lag }) = options else {
            return match state.membership()? {
                Some(_) => refuse("belongs to a fleet; give its `--catalog`"),
                None => Ok((Box::new(Database::sqlite(&state.catalog())?), None, None)),
            };
        };
        if state.has_catalog() {
            return refuse(
                "has a catalog of its own; `turnpoint move-catalog` moves that into the fleet's",
            );
        }
        let (catalog, membership) = connect(state, catalog, lease, connections).await?;
        let (url, bucket) = store.unzip();
        let agreed = match &url {
            Some(url) => Some(catalog.agree_on("store", url.trim_end_matches('/').into()).await?),
            None => catalog.setting("store").await?,
        };
        if let Some(agreed) =
            agreed.filter(|it| url.as_ref().is_none_or(|url| url.trim_end_matches('/') != it))
        {
            return Err(Error::Refused(format!(
                "the fleet's checkpoints are in {agreed}; give that as `--store`"
            )));
        }
        let (catalog, secret) = (Arc::new(catalog), Digest::from(random()).to_string());
        let keys = bucket.as_ref().map(|it| it.key_names()).unwrap_or_default();
        catalog.join(&name, &secret, &engine.traits(), &keys).await?;
        state.set_membership(Some(&membership))?;
        // The start's sweep finds them.
        catalog.take_leftovers().await?;
        let remote =
            bucket.map(|it| Remote::new(it, catalog.clone(), max_lag, membership.joined_unix_ms));
        let member = Self {
            catalog,
            name,
            secret,
            url: Default::default(),
            lease_end: tokio::sync::watch::Sender::new(Ok(Duration::ZERO)),
            peers: Default::default(),
            at_hand: Default::default(),
            arriving: Default::default(),
            fetches: tokio::sync::Semaphore::new(FETCHES_AT_ONCE),
        };
        Ok((Box::new(member.catalog.catalog()), Some(member), remote))
    }
}

/// Moves a single host's catalog into a fleet's, and returns the number of its sandboxes. After a failure
/// the directory is as it was, or else is served by no daemon until this has been run again.
pub async fn move_catalog(state: &StateDir, address: Address) -> Result<u64> {
    let was_a_member = state.membership()?.is_some();
    if !state.has_catalog() {
        let why =
            if was_a_member { "belongs to a fleet already" } else { "has no catalog to move" };
        return Err(Error::Refused(format!("{} {why}", state.path().display())));
    }
    let (catalog, membership) = connect(state, address, MOVING_PATIENCE, 1).await?;
    state.set_membership(Some(&membership))?;
    match catalog.enrol(&state.catalog()).await {
        Ok(sandboxes) => Ok(state.retire_catalog().map(|()| sandboxes)?),
        Err(error) if was_a_member => Err(error.into()),
        Err(error) => state.set_membership(None).map_err(Error::from).and(Err(error.into())),
    }
}

async fn connect(
    state: &StateDir,
    address: Address,
    lease: Duration,
    connections: u16,
) -> Result<(Fleet, Membership)> {
    let known = state.membership()?;
    let host = known.as_ref().map_or_else(|| random().into(), |it| it.host);
    let catalog = Fleet::connect(address, host, lease, connections)?;
    let fleet = catalog.agree_on("fleet", Digest::from(random()).to_string()).await?;
    match known {
        Some(known) if known.fleet != fleet => Err(Error::Refused(format!(
            "{} belongs to another fleet than that catalog's; give the right `--catalog`, or use a new state directory",
            state.path().display()
        ))),
        known => {
            Ok((catalog, known.unwrap_or(Membership { host, fleet, joined_unix_ms: unix_ms() })))
        }
    }
}
