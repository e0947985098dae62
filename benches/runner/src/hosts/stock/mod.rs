//! The stock baseline: `runc pause`, `runc checkpoint`, a btrfs snapshot, `runc resume` and a sync.

mod commands;
mod container;
mod template;
mod yard;

use std::{
    cell::RefCell,
    fs::{self, File},
    path::PathBuf,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use container::Container;
pub use template::StockTemplate;
use tokio::task::spawn_blocking;
use turnpoint_harness::{tools::Machine, trace::excerpt};
use turnpoint_oracle::Facts;
use turnpoint_proto::v1::Verdict;
pub use yard::Yard;

use super::{Host, Look, Restored, Saved};
use crate::{
    results::CheckpointRecord,
    rig::programs::{command, run},
};

const MAX_LISTED_DIFFERENCES: usize = 20;

struct Stock {
    template: Rc<StockTemplate>,
    container: RefCell<Option<Rc<Container>>>,
    /// The first has the number 1.
    checkpoints: RefCell<Vec<Rc<Checkpoint>>>,
    head: RefCell<u64>,
    /// The trees of its earlier containers.
    spent: RefCell<Vec<PathBuf>>,
    /// How many of the checkpoints belong to the container that this one was forked from.
    inherited: usize,
}

struct Checkpoint {
    folder: PathBuf,
    parent: u64,
    sight: Option<Sight>,
}

/// runc lets a container run as soon as it is restored, so processes' memory cannot be compared.
struct Sight {
    files: Facts,
    processes: Vec<String>,
}

impl Stock {
    fn new(template: Rc<StockTemplate>, checkpoints: Vec<Rc<Checkpoint>>) -> Self {
        let (container, head, spent) = Default::default();
        Self {
            template,
            container,
            head,
            spent,
            inherited: checkpoints.len(),
            checkpoints: checkpoints.into(),
        }
    }

    fn container(&self) -> Result<Rc<Container>> {
        self.container.borrow().clone().context("it has no container")
    }

    fn find(&self, id: u64) -> Option<Rc<Checkpoint>> {
        self.checkpoints.borrow().get(id.checked_sub(1)? as usize).cloned()
    }

    fn tree(&self, id: u64) -> PathBuf {
        self.find(id).map_or_else(|| self.template.tree.clone(), |it| it.folder.join("root"))
    }

    /// The container must be paused.
    async fn look(&self, container: &Container) -> Result<Sight> {
        let (root, id_base) = (container.root(), self.template.id_base);
        let files = spawn_blocking(move || turnpoint_oracle::files(&root, id_base)).await??;
        Ok(Sight { files, processes: container.processes().await? })
    }
}

impl Sight {
    fn differences(&self, now: &Self) -> Vec<String> {
        let files = self.files.differences(&now.files).map(|difference| difference.to_string());
        let gone = self
            .processes
            .iter()
            .filter(|it| !now.processes.contains(it))
            .map(|it| format!("{it} is gone"));
        let new = now
            .processes
            .iter()
            .filter(|it| !self.processes.contains(it))
            .map(|it| format!("{it} is new"));
        files
            .chain(gone)
            .chain(new)
            .take(MAX_LISTED_DIFFERENCES)
            .map(|line| excerpt(&line, 600))
            .collect()
    }
}

#[async_trait(?Send)]
impl Host for Stock {
    fn machine(&self) -> &dyn Machine {
        self
    }

    async fn checkpoint(
        &self,
        agent_state: Option<Vec<u8>>,
        _: Option<Verdict>,
        look: Look,
        _: Duration,
    ) -> Result<Saved> {
        let (container, folder) = (self.container()?, self.template.yard.new_folder()?);
        let (image, mut oracle, mut sight) = (folder.join("image"), Duration::ZERO, None);
        yard::open_folder(&image)?;
        container.tell(&["pause"]).await?;
        let paused = Instant::now();
        if look == Look::Fingerprint {
            (sight, oracle) = (Some(self.look(&container).await?), paused.elapsed());
        }
        container.dump(&image).await?;
        yard::snapshot(&container.root(), &folder.join("root")).await?;
        let frozen = paused.elapsed() - oracle;
        container.tell(&["resume"]).await?;

        fs::write(folder.join("agent"), agent_state.unwrap_or_default())?;
        let pool = File::open(&folder)?;
        spawn_blocking(move || rustix::fs::syncfs(pool)).await??;
        let process_bytes =
            fs::read_dir(image)?.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum();
        let mut checkpoints = self.checkpoints.borrow_mut();
        let id = checkpoints.len() as u64 + 1;
        checkpoints.push(Rc::new(Checkpoint { folder, parent: self.head.replace(id), sight }));
        let record = CheckpointRecord {
            id,
            verdict: "full".into(),
            frozen_ms: frozen.as_secs_f64() * 1e3,
            process_bytes,
            ..Default::default()
        };
        Ok(Saved { record, oracle })
    }

    async fn kill(&self) -> Result<()> {
        self.container()?.kill().await
    }

    async fn is_running(&self) -> Result<bool> {
        self.container()?.is_running().await
    }

    async fn restore(&self, to: Option<u64>) -> Result<Restored> {
        let id = to.unwrap_or(*self.head.borrow());
        let checkpoint = self.find(id);
        let image = checkpoint.as_ref().map(|it| it.folder.join("image"));
        let container = Rc::new(
            Container::start(self.template.clone(), &self.tree(id), image.as_deref()).await?,
        );
        self.head.replace(id);
        let mut restored = Restored { id, ..Restored::default() };
        if let Some(checkpoint) = checkpoint {
            restored.agent_state = Some(fs::read(checkpoint.folder.join("agent"))?);
            if let Some(then) = &checkpoint.sight {
                let start = Instant::now();
                container.tell(&["pause"]).await?;
                restored.differences = Some(then.differences(&self.look(&container).await?));
                container.tell(&["resume"]).await?;
                restored.oracle = start.elapsed();
            }
        }
        if let Some(old) = self.container.replace(Some(container)) {
            old.tell(&["delete", "--force"]).await?;
            self.spent.borrow_mut().push(old.root());
        }
        Ok(restored)
    }

    async fn fork(&self, from: u64) -> Result<(Rc<dyn Host>, Restored)> {
        let fork = Self::new(self.template.clone(), self.checkpoints.borrow().clone());
        let restored = fork.restore(Some(from)).await?;
        Ok((Rc::new(fork), restored))
    }

    async fn complete(&self, record: &mut CheckpointRecord) -> Result<()> {
        let parent = self.find(record.id).context("a checkpoint is missing")?.parent;
        record.file_bytes = yard::new_bytes(&self.tree(parent), &self.tree(record.id)).await?;
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        let (container, own) =
            (self.container()?, self.checkpoints.take().split_off(self.inherited));
        container.tell(&["delete", "--force"]).await?;
        let snapshots = own.iter().map(|checkpoint| checkpoint.folder.join("root"));
        for some in
            Vec::from_iter(snapshots.chain(self.spent.take()).chain([container.root()])).chunks(100)
        {
            run(command("btrfs").args(["subvolume", "delete"]).args(some)).await?;
        }
        Ok(own.iter().try_for_each(|checkpoint| fs::remove_dir_all(&checkpoint.folder))?)
    }
}
