//! Removes all that a state directory has on ZFS, and nothing that anyone else has put there.

use std::{path::Path, time::Duration};

use turnpoint_zfs::Request;

use super::{Pool, collector::Collector, home::Home, mounts::Mounts};
use crate::{Error, Result, bases::Shelf};

/// For shims that are still ending.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn purge(state_dir: &Path) -> Result<()> {
    let home = Home::existing(state_dir)?;
    Mounts::of(state_dir).purge()?;
    if let Some(home) = home {
        let pool = Pool::read(state_dir, home)?;
        let imports = pool.index.lock().imports.clone();
        imports.into_iter().try_for_each(|(digest, _)| pool.destroy(digest))?;
        pool.index.change(|state| {
            let lineage = &mut state.lineage;
            Vec::from_iter(lineage.snapshots()).into_iter().for_each(|it| lineage.doom(it));
            Vec::from_iter(lineage.datasets().map(|it| it.0))
                .into_iter()
                .for_each(|it| lineage.retire(it));
        });
        let mut obstacles = Collector::default().drain(&pool, PATIENCE);
        pool.remove_empty_groups();
        let dataset = &pool.home.dataset;
        if let Err(cause) = pool.home.helpers.run(Request::Destroy(dataset.clone())) {
            obstacles.push(format!("{dataset}: {cause}"));
            return Err(Error::Unfit(format!(
                "cannot destroy {}; Turnpoint leaves alone the datasets, snapshots, clones and holds \
                 that it did not make, so remove those (`zfs list -r -t all {dataset}`), and purge \
                 again",
                obstacles[0]
            )));
        }
    }
    Home::forget(state_dir)
}
