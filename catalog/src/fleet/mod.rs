//! What only a catalog with many hosts has: their leases, which of them has each sandbox, and what is in the
//! remote store. All times are on the database's clock.

mod enrolment;
mod hosts;
mod owners;
mod parts;

use std::{collections::BTreeMap, time::Duration};

pub use hosts::Renewal;
pub use owners::{Placed, Refuge, Title};
pub use parts::{Holder, Unsent};
use turnpoint_model::HostId;

use crate::{
    Address, Database, Result,
    postgres::{Postgres, Settings},
    sql::Query,
};

const LEAST_PATIENCE: Duration = Duration::from_secs(10);

pub struct Fleet {
    pub host: HostId,
    pub lease: Duration,
    database: Database,
    /// A connection of its own, so that a busy host does not lose its lease.
    renewals: Database,
}

impl Fleet {
    /// Brings the schema up to date. It needs a runtime with several threads.
    pub fn connect(
        address: Address,
        host: HostId,
        lease: Duration,
        connections: u16,
    ) -> Result<Self> {
        let settings = Settings { address, host, lease, patience: lease.max(LEAST_PATIENCE) };
        let last = i64::from(connections);
        Postgres::prepare(&settings, last)?;
        let open =
            |settings, slots| Database::postgres(Postgres::new(settings, slots), host.to_string());
        let renewals = open(Settings { patience: lease / 2, ..settings.clone() }, 0..1);
        Ok(Self { host, lease, renewals, database: open(settings, 1..last + 1) })
    }

    /// For this host's own sandboxes.
    pub fn catalog(&self) -> Database {
        self.database.clone()
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let query = Query::new("SELECT value FROM settings WHERE name = ?1").bind(name.to_owned());
        self.database.read_one(query).await?.map(|row| row.first()).transpose()
    }

    /// Those whose names begin so.
    pub async fn settings(&self, prefix: &str) -> Result<BTreeMap<String, String>> {
        let query = Query::new("SELECT name, value FROM settings WHERE starts_with(name, ?1)");
        let rows = self.database.read(query.bind(prefix.to_owned())).await?;
        rows.iter().map(|row| Ok((row.get("name")?, row.get("value")?))).collect()
    }

    /// The first host to propose a value decides it.
    pub async fn agree_on(&self, name: &str, proposal: String) -> Result<String> {
        let insert = Query::new(
            "INSERT INTO settings VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = settings.value RETURNING value",
        );
        self.database.write(insert.bind(name.to_owned()).bind(proposal)).await?[0].first()
    }

    /// A statement in which `?1` is this host.
    fn own(&self, sql: &'static str) -> Query {
        Query::new(sql).bind(self.host.to_string())
    }
}
