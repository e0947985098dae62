//! Starting states. Each is made once, in a sandbox that its jobs are then copied from.

use std::{collections::HashMap, path::PathBuf, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use turnpoint_harness::tools::{Outcome, Tools};
use turnpoint_proto::v1::{CreateRequest, ExecRequest, Limits, Policy, Runtime};

use super::Daemon;
use crate::{
    hosts::{Host, Look, Ours, StockTemplate, Yard, own_command},
    workload::{Origin, RuntimeKind, Settings, Start, Task},
};

const SETUP_TIMEOUT_MS: u64 = 3_600_000;

/// With the limit on memory, in MiB.
type Kind = (RuntimeKind, u64);
/// With the agent's directory.
type Key = (Start, String, Kind);

pub struct Templates {
    daemon: Rc<Daemon>,
    origins: HashMap<(Origin, Kind), Ours>,
    /// With whether its setup left a process.
    ready: HashMap<Key, (Ours, bool)>,
    stock: HashMap<Key, Rc<StockTemplate>>,
    yard: Option<Rc<Yard>>,
    yard_folder: PathBuf,
    criu: PathBuf,
}

impl Templates {
    pub fn new(daemon: Rc<Daemon>, yard_folder: PathBuf, criu: PathBuf) -> Self {
        let (origins, ready, stock) = Default::default();
        Self { daemon, origins, ready, stock, yard: None, yard_folder, criu }
    }

    /// A new sandbox, in which `task` can begin.
    pub async fn host(
        &mut self,
        task: &Task,
        settings: &Settings,
        is_stock: bool,
    ) -> Result<Rc<dyn Host>> {
        let kind @ (_, memory_mib) = (settings.runtime, settings.memory_mib);
        let key = (task.start.clone(), task.recording.trace.home.clone(), kind);
        if !self.ready.contains_key(&key) {
            let made = self.make(task, kind).await?;
            self.ready.insert(key.clone(), made);
        }
        let (template, has_processes) = &self.ready[&key];
        if !is_stock {
            return Ok(Rc::new(template.copy().await?));
        }
        if !self.stock.contains_key(&key) {
            ensure!(
                !has_processes,
                "its `setup` leaves a process running, which runc's containers cannot start with"
            );
            let yard = match self.yard.take() {
                Some(yard) => yard,
                None => Rc::new(Yard::make(&self.yard_folder, &self.criu).await?),
            };
            let made =
                StockTemplate::copy(self.yard.insert(yard).clone(), template, memory_mib).await?;
            self.stock.insert(key.clone(), Rc::new(made));
        }
        self.stock[&key].clone().start().await
    }

    async fn make(&mut self, task: &Task, kind: Kind) -> Result<(Ours, bool)> {
        let key = (task.start.origin.clone(), kind);
        if !self.origins.contains_key(&key) {
            let created = Ours::create(self.daemon.clone(), request(&key.0, kind)).await?;
            self.origins.insert(key.clone(), created);
        }
        let template = self.origins[&key].copy().await?;
        Tools { machine: template.machine(), trace: &task.recording.trace }.prepare().await?;
        if !task.start.setup.is_empty() {
            let argv = ["bash", "-ec", &task.start.setup].map(String::from).into();
            let directory = task.recording.trace.home.clone();
            let request = ExecRequest {
                argv,
                directory,
                timeout_ms: SETUP_TIMEOUT_MS,
                ..ExecRequest::default()
            };
            let outcome = Outcome::from(own_command(&template, request).await?);
            ensure!(outcome.is_ok(), "its `setup` failed: {}", outcome.why);
        }
        let saved = template
            .checkpoint(None, None, Look::None, Duration::ZERO)
            .await
            .context("cannot save its starting state")?;
        Ok((template, saved.record.process_bytes > 0))
    }
}

fn request(origin: &Origin, (runtime, memory_mib): Kind) -> CreateRequest {
    let (rootfs, image) = match origin.clone() {
        Origin::Rootfs(rootfs) => (rootfs, String::new()),
        Origin::Image(image) => (String::new(), image),
    };
    CreateRequest {
        rootfs,
        image,
        runtime: match runtime {
            RuntimeKind::Container => Runtime::Container.into(),
            RuntimeKind::Microvm => Runtime::Microvm.into(),
        },
        limits: Some(Limits { memory_bytes: Some(memory_mib << 20), ..Limits::default() }),
        policy: Some(Policy { manual_recovery: true, accept_inexact: true, ..Policy::default() }),
        ..CreateRequest::default()
    }
}
