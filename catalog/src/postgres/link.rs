//! One connection, which the calling thread drives by itself. A batch takes one round trip.

use std::{
    collections::{HashMap, hash_map::Entry},
    future::poll_fn,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures_util::{TryStreamExt, future::maybe_done};
use tokio::runtime::Runtime;
use tokio_postgres::{Client, Statement};

use super::{
    Settings,
    values::{Given, Read},
};
use crate::{
    Error, Result,
    sql::{Query, Row},
};

/// Of statements in one round trip.
const MAX_BATCH: usize = 256;
/// A host that is paused or cut off in a transaction must not keep its locks. A commit is flushed, whatever
/// the database's default.
const SET_UP: &str = "
    SELECT set_config('turnpoint.host', ?1, FALSE), set_config('idle_in_transaction_session_timeout', ?2, FALSE),
        set_config('default_transaction_isolation', 'read committed', FALSE),
        set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), FALSE)";

type Prepared = (Statement, Arc<[String]>);

pub struct Link {
    /// `None` only as it is dropped.
    runtime: Option<Runtime>,
    client: Client,
    /// By the address of their text, with their columns' names.
    statements: HashMap<(usize, usize), Prepared>,
    patience: Duration,
}

impl Link {
    pub fn open(Settings { address, host, lease, patience }: &Settings) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::Database(cause.to_string()))?;
        let connected = wait(&runtime, *patience, async {
            address.0.connect(address.connector()).await.map_err(classify)
        });
        let (client, connection) = match connected {
            Ok(both) => both,
            Err(error) => {
                // A lookup of its name may still be under way.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        runtime.spawn(connection);
        let mut link = Self {
            runtime: Some(runtime),
            client,
            statements: HashMap::new(),
            patience: *patience,
        };
        link.run(&[Query::new(SET_UP).bind(host.to_string()).bind(lease.as_millis().to_string())])?;
        Ok(link)
    }

    /// For several statements that take no values.
    pub fn run_script(&mut self, script: &str) -> Result<()> {
        let runtime = self.runtime.as_ref().expect("it is open");
        wait(runtime, Duration::MAX, async {
            self.client.batch_execute(script).await.map_err(classify)
        })
    }

    /// Returns the last one's rows, or the first failure. After `Unreachable` it is of no more use.
    pub fn run(&mut self, batch: &[Query]) -> Result<Vec<Row>> {
        let Self { runtime, client, statements, patience } = self;
        let runtime = runtime.as_ref().expect("it is open");
        let name = |query: &Query| (query.for_postgres.as_ptr().addr(), query.for_postgres.len());
        batch.chunks(MAX_BATCH).try_fold(Vec::new(), |_, batch| {
            wait(runtime, *patience, async {
                for query in batch {
                    if let Entry::Vacant(place) = statements.entry(name(query)) {
                        let sql = query.for_postgres.replace('?', "$");
                        let statement = client.prepare(&sql).await.map_err(classify)?;
                        let columns =
                            statement.columns().iter().map(|it| it.name().into()).collect();
                        place.insert((statement, columns));
                    }
                }
                let asked = batch.iter().map(|query| {
                    let (statement, columns) = &statements[&name(query)];
                    Box::pin(maybe_done(ask(client, statement, columns, query)))
                });
                // Each is sent when it is first polled, so they are polled in order.
                let mut asked = Vec::from_iter(asked);
                poll_fn(|context| {
                    let pending = asked.iter_mut().map(|it| it.as_mut().poll(context));
                    if pending.filter(Poll::is_pending).count() == 0 {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                })
                .await;
                asked
                    .iter_mut()
                    .filter_map(|it| it.as_mut().take_output())
                    .try_fold(Vec::new(), |_, rows| rows)
            })
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn ask(
    client: &Client,
    statement: &Statement,
    columns: &Arc<[String]>,
    query: &Query,
) -> Result<Vec<Row>> {
    let rows =
        client.query_raw(statement, query.values.iter().map(Given)).await.map_err(classify)?;
    let rows = rows.and_then(async |row| {
        let values = (0..row.len()).map(|at| row.try_get(at).map(|Read(value)| value));
        Ok(Row { columns: columns.clone(), values: values.collect::<std::result::Result<_, _>>()? })
    });
    query.checked(rows.try_collect().await.map_err(classify)?)
}

fn wait<T>(
    runtime: &Runtime,
    patience: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timed = runtime.block_on(async { tokio::time::timeout(patience, work).await });
    timed.unwrap_or_else(|_| Err(Error::Unreachable(format!("it did not answer in {patience:?}"))))
}

fn classify(error: tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else {
        let cause = std::error::Error::source(&error).map(|it| format!(": {it}"));
        return Error::Unreachable(format!("{error}{}", cause.unwrap_or_default()));
    };
    // The server is starting, stopping or full, has become a replica, or has ended the session.
    let is_passing = ["08", "57P", "53300", "25006", "25P03"]
        .iter()
        .any(|it| refusal.code().code().starts_with(it));
    if is_passing {
        Error::Unreachable(refusal.message().into())
    } else {
        Error::Database(refusal.message().into())
    }
}
