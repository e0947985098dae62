//! Each host has one lease, for all of its sandboxes.

use std::collections::HashMap;

use turnpoint_model::{Host, Name, Parts, SandboxId, Tenure, Traits};

use super::Fleet;
use crate::{
    Error, Result,
    sql::{
        Query, Row,
        rows::{self, json, parsed, to_json},
    },
};

/// The columns of a [`Host`], of the table `h`.
macro_rules! host_columns {
    () => {
        "h.host, h.name AS host_name, secret, url, traits, drained,
         (extract(epoch FROM expires - clock_timestamp()) * 1000)::BIGINT AS lease_left_ms,
         (extract(epoch FROM clock_timestamp() - renewed) * 1000)::BIGINT AS renewed_ms_ago,
         (extract(epoch FROM renewed - since) * 1000)::BIGINT AS steady_ms"
    };
}
pub(super) use host_columns;

pub struct Renewal {
    /// No other host can take these before the new lease lapses.
    pub held: HashMap<SandboxId, Tenure>,
    /// It changes whenever the tokens do.
    pub tokens: String,
}

impl Fleet {
    /// For a daemon that is starting. Any earlier one of this host's can then neither renew nor commit.
    pub async fn join(
        &self,
        name: &Name,
        secret: &str,
        traits: &Traits,
        keys: &[String],
    ) -> Result<()> {
        let taken = name.clone();
        let namesake = self
            .own("SELECT 1 FROM hosts WHERE host <> ?1 AND name = ?2 AND expires > clock_timestamp()")
            .bind(name.to_string())
            .checked_by(move |rows| {
                rows.is_empty().then_some(()).ok_or_else(|| {
                    Error::Refused(format!(
                        "another host is called {taken}; choose a name with `--host-name`, or wait for its lease to lapse"
                    ))
                })
            });
        let insert = self.own(
            "INSERT INTO hosts VALUES (?1, ?2, ?3, '', ?4, FALSE, now(), now(), now() + ?5 * INTERVAL '1 second', ?6)
             ON CONFLICT (host) DO UPDATE SET name = ?2, secret = ?3, url = '', traits = ?4, drained = FALSE,
                 keys = ?6, since = now(), renewed = now(), expires = greatest(hosts.expires, excluded.expires)",
        );
        let insert = insert.bind(name.to_string()).bind(secret.to_owned()).bind(to_json(traits));
        let alone = Query::new("SELECT pg_advisory_xact_lock(hashtext('turnpoint'))");
        let fence =
            self.own("UPDATE sandboxes SET tenure = tenure + 1 WHERE host = ?1 AND host IN (SELECT host FROM hosts)");
        let insert = insert.bind(self.lease.as_secs_f64()).bind(keys.join(" "));
        let batch = vec![alone, namesake, fence, insert];
        self.database.transact(|session| session.commit(batch)).await
    }

    /// The lease then lasts for its length from some moment of this call. Fails with `Refused` if another daemon
    /// has joined as this host.
    pub async fn renew(&self, secret: &str, url: &str, is_drained: bool) -> Result<Renewal> {
        // A late renewal counts as a lapse: whatever held it up may have cost other hosts their leases.
        let update = self
            .own(
                "UPDATE hosts SET url = ?3, drained = ?4, renewed = clock_timestamp(),
                     since = CASE WHEN expires < clock_timestamp() + ?5 * INTERVAL '0.5 second'
                         THEN clock_timestamp() ELSE since END,
                     expires = greatest(expires, clock_timestamp() + ?5 * INTERVAL '1 second')
                 WHERE host = ?1 AND secret = ?2 RETURNING 1",
            )
            .bind(secret.to_owned())
            .bind(url.to_owned())
            .bind(is_drained)
            .bind(self.lease.as_secs_f64())
            .checked_by(|rows| {
                let why = "another daemon has joined the fleet with a copy of this state directory";
                rows.first().map(drop).ok_or_else(|| Error::Refused(why.into()))
            });
        // A takeover shares the lock of the host's row, so this either sees it or comes before it.
        let held = self.own("SELECT sandbox, tenure FROM sandboxes WHERE host = ?1");
        let renewed = self.renewals.transact(|session| {
            let held = session.run(vec![update, held])?;
            let held =
                held.iter().map(|it| Ok((parsed(it, "sandbox")?, Tenure(it.get("tenure")?))));
            let tokens = session
                .run(vec![Query::new("SELECT value FROM settings WHERE name = 'tokens'")])?;
            let renewal =
                Renewal { held: held.collect::<Result<_>>()?, tokens: tokens[0].first()? };
            session.commit(Vec::new()).map(|()| renewal)
        });
        renewed.await
    }

    /// With how many sandboxes each has. One whose lease has lapsed is listed only if it has any.
    pub async fn hosts(&self) -> Result<Vec<(Host, u64)>> {
        let query = Query::new(concat!(
            "SELECT * FROM (SELECT ",
            host_columns!(),
            ", (SELECT count(*) FROM sandboxes WHERE host = h.host) AS sandboxes FROM hosts AS h) AS all_hosts
             WHERE lease_left_ms > 0 OR sandboxes > 0 ORDER BY host_name, lease_left_ms DESC"
        ));
        let rows = self.database.read(query).await?;
        rows.iter().map(|row| Ok((host(row)?, row.get("sandboxes")?))).collect()
    }

    /// The names of those that hold a lease, and lack the store's key of that name.
    pub async fn hosts_without(&self, key: &str) -> Result<Vec<String>> {
        let query = Query::new(
            "SELECT name FROM hosts WHERE expires > now() AND ?1 <> ALL (string_to_array(keys, ' ')) ORDER BY name",
        );
        self.database.read(query.bind(key.to_owned())).await?.iter().map(Row::first).collect()
    }

    /// The parts here of sandboxes that have left. Each is returned once.
    pub async fn take_leftovers(&self) -> Result<Parts> {
        let delete = self.own("DELETE FROM leftovers WHERE host = ?1 RETURNING snapshot, image");
        rows::parts(&self.database.write(delete).await?)
    }

    /// Those that have had no lease for a month, and have no sandbox.
    pub async fn forget_gone_hosts(&self) -> Result<()> {
        let delete = Query::new(
            "WITH gone AS (
                 DELETE FROM hosts WHERE expires < now() - INTERVAL '30 days'
                 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE host = hosts.host) RETURNING host
             ) DELETE FROM marks WHERE host IN (SELECT host FROM gone)",
        );
        self.database.write(delete).await.map(drop)
    }
}

pub fn host(row: &Row) -> Result<Host> {
    Ok(Host {
        id: parsed(row, "host")?,
        name: parsed(row, "host_name")?,
        url: row.get("url")?,
        secret: row.get("secret")?,
        traits: json(row, "traits")?,
        is_drained: row.get("drained")?,
        lease_left_ms: row.get("lease_left_ms")?,
        renewed_ms_ago: row.get("renewed_ms_ago")?,
        steady_ms: row.get("steady_ms")?,
    })
}
