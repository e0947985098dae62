//! A read-only turn's verdict in a large tree, against the same in a small one.

use anyhow::Result;

use super::{Part, flush};
use crate::{
    Options, archives,
    daemon::Daemon,
    report::Report,
    sandbox::{SLEEP, Sandbox},
};

/// "No longer", with room for noise: two equal figures would miss a bound of 1 every other run.
const TARGET: f64 = 1.1;

pub fn run(options: &Options, daemon: &Daemon, report: &mut Report) -> Result<()> {
    let create = |name: &str, files| {
        let archive = daemon.scratch.join(format!("{name}.tar"));
        archives::tree(&archive, &options.rootfs, files)?;
        let sandbox = Sandbox::at_rest(daemon, name, &archive, SLEEP)?;
        std::fs::remove_file(archive)?;
        anyhow::Ok(sandbox)
    };
    let small = create("small", options.small_tree)?;
    let large = create("large", options.large_tree)?;
    flush(&daemon.scratch)?;

    let (mut small_ms, mut large_ms) = (vec![], vec![]);
    for _ in 0..options.rounds * options.turns {
        small_ms.push(small.verdict_ms(options)?);
        large_ms.push(large.verdict_ms(options)?);
    }
    let case = format!("{} files against {}", options.large_tree, options.small_tree);
    report.add(Part::Tree, &case, &large_ms, &small_ms, Some(TARGET));
    Ok(())
}
