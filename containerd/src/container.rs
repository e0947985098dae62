//! A container's life. Its sandbox outlasts it, and the next container of that name takes it up at its head.

use std::{
    fs::File,
    io::Write,
    os::unix::{fs::MetadataExt, process::ExitStatusExt},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use containerd_shim::{protos::types::mount::Mount, util::mount_rootfs};
use rustix::mount::{UnmountFlags, unmount};
use tokio::{
    process::Child,
    sync::{Mutex, watch},
    time::sleep,
};
use tonic::Status;
use turnpoint_model::{Action, Word};
use turnpoint_proto::{
    is_away, reason,
    v1::{self, SandboxState},
};

use crate::{
    berth,
    bundle::Bundle,
    daemon::{Daemon, RETRY_PERIOD, new_id},
    process::{KILLED, Process},
};

/// Its value is the bundle's likeness.
const LABEL: &str = "turnpoint/container";
const SIGKILL: u32 = 9;
/// SIGINT, SIGQUIT and SIGTERM.
const STOP_SIGNALS: [u32; 3] = [2, 3, 15];

pub struct Container {
    pub daemon: Daemon,
    pub bundle: Bundle,
    pub main: Arc<Process>,
    pub pid: u32,
    /// The code that it is to end with, if it is to end now.
    stopping: watch::Sender<Option<u32>>,
    berth: Mutex<Option<File>>,
    holder: Mutex<Child>,
}

/// How far the entry point's output has been passed on, and in which instance.
#[derive(Default)]
pub struct Place {
    instance: (u64, u32),
    offset: u64,
}

impl Container {
    pub async fn create(id: &str, rootfs: &[Mount], streams: [String; 3]) -> Result<Arc<Self>> {
        let bundle = Bundle::read()?;
        bundle.check()?;
        let (daemon, main) =
            (Daemon::of(&bundle, id).await?, Process::new(bundle.process.clone(), streams)?);
        let mut berth = berth::reserve(&daemon.berth).await?;
        daemon.claim().await?;
        let found = daemon.find().await?;
        if let Some(sandbox) = &found {
            ensure!(
                daemon.is_berthed(sandbox)
                    && sandbox.labels.get(LABEL) == Some(&bundle.likeness()?),
                "the sandbox {0} was made with another image, command, user or mounts; choose a new name, or give it up with `turnpoint rm {0} --tenant {1}`",
                sandbox.name,
                sandbox.tenant
            );
            daemon.stop().await?;
        }
        let holder = berth::start_holder(bundle.network())?;
        let pid = holder.id().unwrap_or_default();
        berth.write_all(&serde_json::to_vec(
            &bundle.berth(format!("/proc/{pid}/ns/net").into())?,
        )?)?;
        if found.is_none() {
            let made = make_sandbox(&daemon, &bundle, rootfs).await;
            while !rootfs.is_empty() && unmount(&bundle.root.path, UnmountFlags::DETACH).is_ok() {}
            made?;
        }
        let (stopping, berth, holder) =
            (watch::Sender::new(None), Some(berth).into(), holder.into());
        Ok(Arc::new(Self { daemon, bundle, main, pid, stopping, berth, holder }))
    }

    pub async fn start(&self) -> Result<Place> {
        let (daemon, turn) = (&self.daemon, self.bundle.turn()?);
        let restore = async |files_only| {
            let ((sandbox, agent), effects) = (daemon.who(), v1::EffectRoute::Replay.into());
            call!(
                daemon,
                restore,
                v1::RestoreRequest {
                    sandbox,
                    agent,
                    turn,
                    files_only,
                    effects,
                    request_id: new_id(),
                    ..Default::default()
                }
            )
        };
        if (turn.is_some() || self.jobs().await.is_err())
            && let Err(refusal) = restore(false).await
        {
            let why = refusal.message();
            ensure!(
                self.bundle.accepts_files_only(),
                "{why} (here, use the annotation turnpoint/files-only or turnpoint/turn)"
            );
            restore(true).await?;
        }
        let mut place = Place::default();
        self.find_entry_point(&mut place).await?;
        Ok(place)
    }

    /// Until the container ends. Returns its exit code, once nothing of it runs.
    pub async fn run(&self, started: impl Future<Output = Option<Place>>) -> u32 {
        let (mut stopping, mut holder) = (self.stopping.subscribe(), self.holder.lock().await);
        let _open = holder.stdin.take();
        let following = async {
            let Some(place) = started.await else { return KILLED };
            tokio::select! {
                code = self.follow(place) => code,
                never = self.main.feed(&self.daemon) => never,
            }
        };
        let code = tokio::select! {
            code = following => code,
            code = async { stopping.wait_for(Option::is_some).await.ok().and_then(|it| *it) } => code.unwrap_or(KILLED),
            ended = holder.wait() => ended.ok().and_then(|it| it.signal()).map_or(KILLED, |it| 128 + it as u32),
        };
        let mut berth = self.berth.lock().await;
        let _ = berth.as_ref().map(|it| it.set_len(0));
        while self.daemon.stop().await.is_err_and(|it| is_away(&it)) {}
        *berth = None;
        let _ = holder.kill().await;
        code
    }

    pub async fn signal(&self, signal: u32) -> Result<(), Status> {
        // An agent's exit would be saved as its last turn, and the next container would start it afresh.
        let is_final =
            signal == SIGKILL || self.bundle.is_an_agent() && STOP_SIGNALS.contains(&signal);
        let sent = match is_final || self.main.command.load(Relaxed) == 0 {
            true => Err(Status::cancelled("")),
            false => self.main.signal(&self.daemon, signal).await,
        };
        if sent.is_err() && (signal == SIGKILL || STOP_SIGNALS.contains(&signal)) {
            self.stopping.send_replace(Some(128 + signal));
            return Ok(());
        }
        sent
    }

    async fn follow(&self, mut place: Place) -> u32 {
        loop {
            let followed = async {
                self.find_entry_point(&mut place).await?;
                let events = self.main.rejoin(&self.daemon, place.offset).await?;
                let code = self.main.relay(events, &mut place.offset).await?;
                if self.bundle.is_an_agent() {
                    self.daemon.save().await?;
                }
                Ok::<_, Status>(code)
            };
            if let Ok(code) = followed.await {
                return code;
            }
            sleep(RETRY_PERIOD).await;
            let is_lost = |it: v1::Sandbox| {
                it.state() == SandboxState::Crashed
                    && !it.not_recovered.is_empty()
                    && it.escalation.is_none()
            };
            if self.daemon.find().await.is_ok_and(|it| it.is_none_or(is_lost)) {
                return KILLED;
            }
        }
    }

    /// This wakes it.
    async fn jobs(&self) -> Result<Vec<v1::Job>, Status> {
        Ok(call!(
            self.daemon,
            list_jobs,
            v1::ListJobsRequest { sandbox: self.daemon.name.clone() }
        )?
        .jobs)
    }

    /// In a new instance, it is the one that the checkpoint has running, or else is started.
    async fn find_entry_point(&self, place: &mut Place) -> Result<(), Status> {
        let daemon = &self.daemon;
        let instance = async || {
            Ok::<_, Status>(daemon.find().await?.map_or((0, 0), |it| (it.epoch, it.init_pid)))
        };
        self.jobs().await?;
        let (now, jobs) = (instance().await?, self.jobs().await?);
        if now == place.instance {
            return Ok(());
        }
        let (summary, known) =
            (summary_of(&self.main.program.args), self.main.command.load(Relaxed));
        let is_it = |job: &&v1::Job| {
            {
                // A restore that leaves processes out shows them as killed.
                let counts =
                    job.exit.is_none_or(|it| job.command == known && it.code != KILLED as i32);
                job.background && job.summary == summary && counts
            }
        };
        for (path, source, content) in
            self.bundle.files(&daemon.name).map_err(|it| Status::internal(it.to_string()))?
        {
            daemon.write(path, source.metadata()?.mode() & 0o777, content).await?;
        }
        match jobs.iter().find(is_it) {
            Some(job) => {
                self.main.command.store(job.command, Relaxed);
                place.offset = job.restored_bytes;
            }
            None => {
                let request = self.main.request(daemon, &self.bundle.process);
                let request = v1::ExecRequest {
                    background: true,
                    is_agent: self.bundle.is_an_agent(),
                    ..request
                };
                // A restore from here on refuses the command, since the list would be out of date.
                daemon.acknowledge(false).await?;
                if instance().await? != now {
                    return Err(Status::aborted("the sandbox was restored as it started"));
                }
                self.main
                    .begin(&mut daemon.client.clone().exec(request).await?.into_inner())
                    .await?;
                place.offset = 0;
            }
        }
        place.instance = now;
        Ok(())
    }

    /// A restore ends it.
    pub async fn follow_exec(
        &self,
        process: &Process,
        events: tonic::Streaming<v1::CommandEvent>,
    ) -> u32 {
        let (mut events, mut offset) = (Ok(events), 0);
        let following = async {
            loop {
                match async { process.relay(events?, &mut offset).await }.await {
                    Ok(code) => return code,
                    Err(status) if is_away(&status) || reason(&status) == "DRAINED" => {
                        sleep(RETRY_PERIOD).await
                    }
                    Err(_) => return KILLED,
                }
                events = process.rejoin(&self.daemon, offset).await;
            }
        };
        tokio::select! {
            code = following => code,
            never = process.feed(&self.daemon) => never,
            _ = self.main.ended() => KILLED,
        }
    }
}

/// The daemon copies the root, so any snapshotter that gives mounts will do.
async fn make_sandbox(daemon: &Daemon, bundle: &Bundle, rootfs: &[Mount]) -> Result<()> {
    let root = std::path::absolute(&bundle.root.path)?;
    for mount in rootfs {
        mount_rootfs(mount, &root).await?;
    }
    let request = v1::CreateRequest {
        name: daemon.name.clone(),
        rootfs: root.to_string_lossy().into(),
        berth: daemon.berth.to_string_lossy().into(),
        limits: Some(bundle.limits()),
        mounts: bundle.folders()?,
        network: Some(v1::Network { outbound: true, ..Default::default() }),
        policy: Some(v1::Policy {
            accept_files_only: bundle.accepts_files_only(),
            ..Default::default()
        }),
        labels: [(LABEL.into(), bundle.likeness()?)].into(),
        request_id: new_id(),
        ..Default::default()
    };
    Ok(call!(daemon, create, request).map(drop)?)
}

fn summary_of(arguments: &[String]) -> String {
    Action::summary_of(&Vec::from_iter(arguments.iter().cloned().map(Word::Text)))
}
