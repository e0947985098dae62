//! What machine this is, and how busy.

use std::time::Instant;

use anyhow::Result;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo};
use serde::{Deserialize, Serialize};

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

pub struct Meter<'a> {
    daemon: &'a Daemon,
    start: Instant,
    host_cpu_seconds: f64,
    daemon_cpu_seconds: f64,
}

impl<'a> Meter<'a> {
    pub fn start(daemon: &'a Daemon) -> Result<Self> {
        let daemon_cpu_seconds = daemon.usage()?.cpu_seconds;
        daemon.forget_peak()?;
        Ok(Self {
            daemon,
            start: Instant::now(),
            host_cpu_seconds: busy_seconds()?,
            daemon_cpu_seconds,
        })
    }

    pub fn stop(self) -> Result<Load> {
        let usage = self.daemon.usage()?;
        Ok(Load {
            seconds: self.start.elapsed().as_secs_f64(),
            host_cpu_seconds: busy_seconds()? - self.host_cpu_seconds,
            daemon_cpu_seconds: usage.cpu_seconds - self.daemon_cpu_seconds,
            daemon_peak_bytes: usage.peak_bytes,
        })
    }
}

fn busy_seconds() -> Result<f64> {
    let cpu = KernelStats::current()?.total;
    let ticks = cpu.user + cpu.nice + cpu.system + cpu.irq.unwrap_or(0) + cpu.softirq.unwrap_or(0);
    Ok(ticks as f64 / procfs::ticks_per_second() as f64)
}
