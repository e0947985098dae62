//! `commit_rate URL HOSTS SECONDS` prints how many turns a second that many hosts end and commit between them,
//! each for one sandbox on one connection. `benches/fleet/run.py` runs it beside `pgbench`.

use std::{
    error::Error,
    time::{Duration, Instant},
};

use turnpoint_catalog::{Birth, Catalog, Checkpoint, Fleet, Key, Lease, Result, SandboxRecord};
use turnpoint_model::{
    AgentId, Changes, Digest, Entry, Epoch, JournalPosition, MANIFEST_FORMAT, Manifest, PathChange,
    PathChangeKind, Rule, SavedState, Spec, Tenant, Tenure, TurnNumber,
};

fn id() -> [u8; 12] {
    std::array::from_fn(|_| fastrand::u8(..))
}

/// Of a turn that changed one file, and its agent's state.
fn checkpoint(turn: TurnNumber, state: Digest) -> Checkpoint {
    let manifest = Manifest {
        format: MANIFEST_FORMAT,
        turn,
        parent: turn.0.checked_sub(1).map(TurnNumber),
        state: SavedState::of_files(id().into()),
        agents: [(AgentId::default(), state)].into(),
        journal_position: JournalPosition(2 * turn.0),
        rule: Rule::FilesChanged,
    };
    let paths =
        vec![PathChange { kind: PathChangeKind::Modified, path: b"/app/src/main.py".into() }];
    Checkpoint {
        manifest,
        changes: Changes { paths, ..Changes::default() },
        checkpoint_ms: 9.0,
        frozen_ms: 1.0,
        cost: Default::default(),
    }
}

async fn play(fleet: Fleet, time: Duration) -> Result<u64> {
    let (catalog, state) = (fleet.catalog(), Digest::of(b"state"));
    let lease = Lease {
        key: Key { tenant: Tenant::default(), id: id().into(), tenure: Tenure(0) },
        epoch: Epoch(1),
    };
    let sandbox = SandboxRecord {
        key: lease.key.clone(),
        name: lease.key.id.to_string().parse().expect("an id is a name"),
        spec: Spec::default(),
        created_unix_ms: 0,
        epoch: lease.epoch,
        head: TurnNumber(0),
        instance: id().into(),
        running: true,
        asleep: false,
    };
    let (first, entry) = (checkpoint(TurnNumber(0), state), Entry::Created { rootfs: "/".into() });
    catalog
        .create_sandbox(
            Birth { sandbox, checkpoint: first, entry, resumed: Vec::new(), legacy: None },
            None,
        )
        .await?;
    let (start, mut turns) = (Instant::now(), 0);
    while start.elapsed() < time {
        let turn = catalog.end_turn(&lease, &AgentId::default(), Some(state), None).await?;
        catalog.commit_turn(&lease, &checkpoint(turn.number, state)).await?;
        turns += 1;
    }
    Ok(turns)
}

#[tokio::main]
async fn main() -> std::result::Result<(), Box<dyn Error>> {
    let Ok([url, hosts, seconds]) = <[_; 3]>::try_from(Vec::from_iter(std::env::args().skip(1)))
    else {
        return Err("give a database's URL, a number of hosts, and a number of seconds".into());
    };
    let connect = |_| Fleet::connect(url.parse()?, id().into(), Duration::from_secs(60), 1);
    let (fleets, time) = (
        (0..hosts.parse::<u32>()?).map(connect).collect::<Result<Vec<_>>>()?,
        Duration::from_secs(seconds.parse()?),
    );
    let mut turns = 0;
    for played in Vec::from_iter(fleets.into_iter().map(|it| tokio::spawn(play(it, time)))) {
        turns += played.await??;
    }
    println!("{:.1}", turns as f64 / time.as_secs_f64());
    Ok(())
}
