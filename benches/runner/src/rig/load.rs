//! What machine this is, and how busy.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Result;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Daemon;
use crate::results::Load;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    pub turnpoint: String,
}

impl Machine {
    pub fn this() -> Result<Self> {
        let cpus = CpuInfo::current()?;
        let build = if cfg!(debug_assertions) { " (debug build)" } else { "" };
        Ok(Self {
            cpu: cpus.model_name(0).unwrap_or_default().into(),
            cores: cpus.num_cores(),
            memory_bytes: Meminfo::current()?.mem_total,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            turnpoint: format!("{}{build}", env!("CARGO_PKG_VERSION")),
        })
    }
}

/// A mean over a wave would hide that the cores were full while all of its jobs ran.
const PEAK_SECONDS: usize = 30;

pub async fn load_during(daemon: &Daemon, work: impl Future) -> Result<Load> {
    let daemon_cpu_seconds = daemon.usage()?.cpu_seconds;
    daemon.forget_peak()?;
    let (mut work, mut samples) = (pin!(work), vec![(Instant::now(), busy_seconds()?)]);
    let mut is_done = false;
    while !is_done {
        is_done = timeout(Duration::from_secs(1), &mut work).await.is_ok();
        samples.push((Instant::now(), busy_seconds()?));
    }
    let span = |samples: &[(Instant, f64)]| {
        let (first, last) = (samples[0], samples[samples.len() - 1]);
        (last.1 - first.1, (last.0 - first.0).as_secs_f64())
    };
    let windows = samples.windows(samples.len().min(PEAK_SECONDS + 1)).map(span);
    let (usage, (host_cpu_seconds, seconds)) = (daemon.usage()?, span(&samples));
    Ok(Load {
        seconds,
        host_cpu_seconds,
        host_peak_cores: windows.map(|(busy, seconds)| busy / seconds).fold(0.0, f64::max),
        daemon_cpu_seconds: usage.cpu_seconds - daemon_cpu_seconds,
        daemon_peak_bytes: usage.peak_bytes,
    })
}

fn busy_seconds() -> Result<f64> {
    let cpu = KernelStats::current()?.total;
    let ticks = cpu.user + cpu.nice + cpu.system + cpu.irq.unwrap_or(0) + cpu.softirq.unwrap_or(0);
    Ok(ticks as f64 / procfs::ticks_per_second() as f64)
}
