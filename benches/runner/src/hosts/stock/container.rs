//! One of runc's containers, from its start or restore until its removal.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use super::{StockTemplate, yard::snapshot};
use crate::rig::programs::run;

const FLAGS: [&str; 2] = ["--tcp-established", "--file-locks"];

pub struct Container {
    template: Rc<StockTemplate>,
    bundle: PathBuf,
}

impl Container {
    /// On a clone of `tree`, with the processes of `image` if there is one.
    pub async fn start(
        template: Rc<StockTemplate>,
        tree: &Path,
        image: Option<&Path>,
    ) -> Result<Self> {
        let container = Self { bundle: template.yard.new_folder()?, template };
        snapshot(tree, &container.root()).await?;
        fs::write(container.bundle.join("config.json"), container.template.spec.to_string())?;
        let mut start = container.runc();
        start.args(["--log", "runc.log"]);
        match image {
            Some(image) => start
                .arg("restore")
                .args(FLAGS)
                .arg("--image-path")
                .arg(image)
                .arg("--work-path")
                .arg(&container.bundle),
            None => start.arg("run"),
        };
        // The container inherits these streams, and a pipe to the host would fail its dump.
        let status = start
            .arg("--detach")
            .arg(container.id())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .await?;
        ensure!(
            status.success(),
            "runc cannot start a container: {}",
            container.errors(&["restore.log", "runc.log"])
        );
        Ok(container)
    }

    pub fn id(&self) -> &OsStr {
        self.bundle.file_name().unwrap_or_default()
    }

    pub fn root(&self) -> PathBuf {
        self.bundle.join("root")
    }

    pub fn runc(&self) -> Command {
        let mut runc = self.template.yard.runc();
        runc.current_dir(&self.bundle);
        runc
    }

    /// For a verb of runc's that takes only the id.
    pub async fn tell(&self, verb: &[&str]) -> Result<String> {
        run(self.runc().args(verb).arg(self.id())).await
    }

    pub async fn dump(&self, image: &Path) -> Result<()> {
        let mut dump = self.runc();
        dump.args(["checkpoint", "--leave-running"])
            .args(FLAGS)
            .arg("--image-path")
            .arg(image)
            .arg("--work-path")
            .arg(&self.bundle);
        run(dump.arg(self.id())).await.map(drop).with_context(|| self.errors(&["dump.log"]))
    }

    pub async fn kill(&self) -> Result<()> {
        run(self.runc().arg("kill").arg(self.id()).arg("KILL")).await.map(drop)
    }

    pub async fn is_running(&self) -> Result<bool> {
        Ok(serde_json::from_str::<Value>(&self.tell(&["state"]).await?)?["status"] != "stopped")
    }

    /// Each one's pid inside, and its name.
    pub async fn processes(&self) -> Result<Vec<String>> {
        let pids: Vec<i32> = serde_json::from_str(&self.tell(&["ps", "--format", "json"]).await?)?;
        let describe = |pid| {
            let status = procfs::process::Process::new(pid).ok()?.status().ok()?;
            Some(format!("process {} ({})", status.nspid?.last()?, status.name))
        };
        Ok(pids.into_iter().filter_map(describe).collect())
    }

    /// The logs go with the scratch folder, so what they say must be in the error.
    fn errors(&self, logs: &[&str]) -> String {
        let text = String::from_iter(
            logs.iter().filter_map(|log| fs::read_to_string(self.bundle.join(log)).ok()),
        );
        Vec::from_iter(text.lines().filter(|line| line.to_lowercase().contains("error")).take(5))
            .join("; ")
    }
}
