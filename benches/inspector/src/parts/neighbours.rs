//! A read-only turn's verdict beside sandboxes that write and compile, against the same with them
//! idle.

use std::{thread::sleep, time::Duration};

use anyhow::Result;

use super::{Part, flush};
use crate::{
    Options,
    daemon::Daemon,
    report::Report,
    sandbox::{SLEEP, Sandbox},
    work::{self, Work},
};

/// For the neighbours to get going.
const RUN_UP: Duration = Duration::from_millis(500);

pub fn run(options: &Options, daemon: &Daemon, report: &mut Report) -> Result<()> {
    let archives = daemon.scratch.join("neighbours");
    work::generate(options, &archives)?;
    let mut neighbours = Vec::new();
    for (index, work) in Work::ALL.into_iter().cycle().take(options.neighbours).enumerate() {
        let neighbour = Sandbox::create(daemon, &format!("neighbour{index}"), &options.rootfs)?;
        work::install(&archives, &neighbour)?;
        let script = format!("while :; do rm -rf /tmp/out; {}; done", work.script("out"));
        neighbours.push((neighbour, script));
    }
    let sandbox = Sandbox::at_rest(daemon, "reader", &options.rootfs, SLEEP)?;

    let (mut quiet_ms, mut busy_ms) = (vec![], vec![]);
    for _ in 0..options.rounds {
        flush(&daemon.scratch)?;
        quiet_ms.extend(sandbox.verdicts_ms(options)?);

        let jobs = neighbours.iter().map(|(one, script)| one.start(&["sh", "-ec", script]));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        sleep(RUN_UP);
        busy_ms.extend(sandbox.verdicts_ms(options)?);

        neighbours.iter().zip(jobs).try_for_each(|((one, _), job)| one.stop(job))?;
        // This flushes the pool, so that the next quiet turns do not pay for what they wrote.
        neighbours.iter().try_for_each(|(one, _)| one.turn().map(drop))?;
    }
    let case = format!("{} busy against idle", options.neighbours);
    report.add(Part::Neighbours, &case, &busy_ms, &quiet_ms, None);
    Ok(())
}
