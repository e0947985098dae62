//! The run's own daemon.

use std::{
    cell::{Cell, RefCell},
    fs::{self, OpenOptions},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use procfs::process::Process;
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::sync::RwLock;
use turnpoint_harness::tools::Remote;
use turnpoint_proto::{Client, v1::StatusRequest};

use super::{Scratch, Tools, programs::search_path};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Daemon {
    launch: Launch,
    process: RefCell<Child>,
    client: Client,
    /// Held by calls that a kill of the daemon waits for. A later daemon would retry a checkpoint
    /// without what its caller had asked of it.
    pub calm: RwLock<()>,
    /// What the daemons that were killed had used.
    earlier: Cell<Usage>,
    names: Cell<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub peak_bytes: u64,
}

struct Launch {
    turnpoint: PathBuf,
    criu: PathBuf,
    state: PathBuf,
    log: PathBuf,
    options: Vec<String>,
}

impl Daemon {
    pub async fn start(tools: &Tools, scratch: &Scratch, options: &[&str]) -> Result<Self> {
        let (turnpoint, criu) = (tools.turnpoint.clone(), tools.criu.clone());
        let launch = Launch {
            turnpoint,
            criu,
            state: scratch.state(),
            options: options.iter().map(|&it| it.into()).collect(),
            log: scratch.path.join("daemon.log"),
        };
        let process = RefCell::new(launch.spawn()?);
        let client = launch.ready(&process).await?;
        let (calm, earlier, names) = Default::default();
        Ok(Self { launch, process, client, calm, earlier, names })
    }

    pub fn new_name(&self) -> String {
        self.names.update(|count| count + 1);
        format!("bench-{}", self.names.get())
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn remote(&self, sandbox: &str) -> Remote {
        Remote::new(self.client(), sandbox, PATIENCE)
    }

    /// Returns once the next one answers.
    pub async fn kill_and_restart(&self) -> Result<()> {
        let _alone = self.calm.write().await;
        self.earlier.set(self.usage()?);
        self.kill();
        *self.process.borrow_mut() = self.launch.spawn()?;
        self.launch.ready(&self.process).await?;
        let asked = self
            .remote("")
            .insist(async |mut client, _| client.status(StatusRequest {}).await)
            .await;
        Ok(asked.map(drop)?)
    }

    pub fn kill(&self) {
        let mut process = self.process.borrow_mut();
        let _ = process.kill().and_then(|()| process.wait());
    }

    /// Its CPU time since the run began, and its largest resident size since `forget_peak`.
    pub fn usage(&self) -> Result<Usage> {
        let process = Process::new(self.process.borrow().id() as i32)?;
        let (stat, earlier) = (process.stat()?, self.earlier.get());
        let peak_kib = process.status()?.vmhwm.with_context(|| self.launch.last_words())?;
        Ok(Usage {
            cpu_seconds: earlier.cpu_seconds
                + (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64,
            peak_bytes: earlier.peak_bytes.max(peak_kib << 10),
        })
    }

    pub fn forget_peak(&self) -> Result<()> {
        self.earlier.update(|usage| Usage { peak_bytes: 0, ..usage });
        Ok(fs::write(format!("/proc/{}/clear_refs", self.process.borrow().id()), "5")?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Launch {
    fn spawn(&self) -> Result<Child> {
        let mut serve = Command::new(&self.turnpoint);
        serve.arg("serve").arg("--state-dir").arg(&self.state).arg("--criu").arg(&self.criu);
        serve
            .args(&self.options)
            .env("PATH", search_path())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .process_group(0);
        serve.stderr(OpenOptions::new().create(true).append(true).open(&self.log)?);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { serve.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        serve.spawn().context("cannot start `turnpoint serve`")
    }

    async fn ready(&self, process: &RefCell<Child>) -> Result<Client> {
        let start = Instant::now();
        loop {
            if let Ok(client) = turnpoint_proto::connect(&self.state).await {
                return Ok(client);
            }
            ensure!(process.borrow_mut().try_wait()?.is_none(), self.last_words());
            if start.elapsed() > PATIENCE {
                process.borrow_mut().kill()?;
                bail!("the daemon did not get ready");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        format!("the daemon ended: {}", log.lines().last().unwrap_or("it did not say why"))
    }
}
