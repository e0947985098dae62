//! Cuts a guest's power again and again while a sandbox ends turns, with its state on a disk that lasts.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Guest, qemu};
use crate::cache;
use crate::shell::Run;

const SCRIPT: &str = include_str!("../../lab/power.sh");
const DISK_BYTES: u64 = 4 << 30;
/// Under emulation, that of a turn or two.
const SPAN: Duration = Duration::from_secs(5);

pub fn cut(guest: &Guest, turnpoint: &Path, cuts: u32) -> Result<()> {
    let (disk, armed) =
        (guest.exchange().join(qemu::LASTING_DISK), guest.exchange().join(".armed"));
    File::create(&disk)?.set_len(DISK_BYTES)?;
    Command::new("/sbin/mkfs.ext4").arg("-q").arg(&disk).read()?;
    let boot = |kind: &str| {
        let mut bash = Command::new("bash");
        bash.args(["-c", SCRIPT, "power"]).arg(turnpoint).arg(kind);
        bash
    };
    let acknowledged =
        || fs::read_to_string(guest.exchange().join("acknowledged")).map(|it| it.lines().count());
    let mut draws = fastrand::Rng::with_seed(1);
    for cut in 1..=cuts {
        cache::remove(&armed)?;
        let (delay, mut since) = (SPAN.mul_f64(draws.f64()), None);
        let is_time =
            || armed.exists() && since.get_or_insert_with(Instant::now).elapsed() >= delay;
        guest.cut_power(&mut boot("cut"), is_time).with_context(|| format!("before cut {cut}"))?;
        eprintln!("cut {cut} of {cuts}: {} turns have been acknowledged", acknowledged()?);
    }
    guest.check(&mut boot("last"))?;
    eprintln!("all {} came back", acknowledged()?);
    Ok(fs::remove_file(disk)?)
}
