//! A sandbox of the daemon's.

use std::{rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use tonic::Status;
use turnpoint_harness::tools::{Machine, Remote};
use turnpoint_proto::v1::{
    BeginTurnRequest, Comparison, CreateRequest, EndTurnRequest, ForkRequest, GetSandboxRequest,
    GetTurnRequest, KillRequest, PreviewRequest, PreviewResponse, RemoveRequest, RestoreRequest,
    RestoreResponse, Sandbox, SandboxState, SleepRequest, TurnState, Verdict, VerifyRequest,
};

use super::{Host, Look, Restored, Saved};
use crate::{results::CheckpointRecord, rig::Daemon};

pub struct Ours {
    daemon: Rc<Daemon>,
    remote: Remote,
}

impl Ours {
    pub async fn create(daemon: Rc<Daemon>, request: CreateRequest) -> Result<Self> {
        let name = daemon.new_name();
        daemon.client().create(CreateRequest { name: name.clone(), ..request }).await?;
        Ok(Self { remote: daemon.remote(&name), daemon })
    }

    /// A fork at its head.
    pub async fn copy(&self) -> Result<Self> {
        Ok(self.fork_as(None, false).await?.0)
    }

    pub async fn describe(&self) -> Result<Sandbox> {
        let asked = self.remote.insist(async |mut client, _| {
            client.get_sandbox(GetSandboxRequest { sandbox: self.name() }).await
        });
        Ok(asked.await?.into_inner())
    }

    pub async fn sleep(&self) -> Result<()> {
        self.daemon.client().sleep(SleepRequest { sandbox: self.name() }).await?;
        Ok(())
    }

    fn name(&self) -> String {
        self.remote.name.clone()
    }

    async fn fork_as(
        &self,
        turn: Option<u64>,
        files_only: bool,
    ) -> Result<(Self, RestoreResponse), Status> {
        let (_calm, name) = (self.daemon.calm.read().await, self.daemon.new_name());
        let request = ForkRequest {
            sandbox: self.name(),
            name: name.clone(),
            turn,
            files_only,
            ..Default::default()
        };
        let answer = self.daemon.client().fork(request).await?.into_inner();
        Ok((Self { daemon: self.daemon.clone(), remote: self.daemon.remote(&name) }, answer))
    }
}

#[async_trait(?Send)]
impl Host for Ours {
    fn machine(&self) -> &dyn Machine {
        &self.remote
    }

    async fn checkpoint(
        &self,
        agent_state: Option<Vec<u8>>,
        save: Option<Verdict>,
        look: Look,
        wait: Duration,
    ) -> Result<Saved> {
        let (_calm, mut client) = (self.daemon.calm.read().await, self.daemon.client());
        let save = save.unwrap_or_default().into();
        let request = EndTurnRequest {
            sandbox: self.name(),
            agent_state,
            save,
            fingerprint: look == Look::Fingerprint,
            glance: look == Look::Glance,
            ..Default::default()
        };
        let id = client.end_turn(request).await?.into_inner().turn;
        let get = async |patient| {
            let request = GetTurnRequest {
                sandbox: self.name(),
                turn: id,
                wait: true,
                patient,
                remote: false,
            };
            client.clone().get_turn(request).await
        };
        let answered = async {
            tokio::time::sleep(wait).await;
            get(false).await
        };
        let turn =
            tokio::select! { turn = get(true) => turn, turn = answered => turn }?.into_inner();
        ensure!(turn.state() == TurnState::Durable, "its checkpoint failed: {}", turn.reason);
        let record = CheckpointRecord {
            id,
            verdict: crate::job::verdict_name(turn.verdict()).into(),
            frozen_ms: (turn.frozen_ms - turn.oracle_frozen_ms).max(0.0),
            queued_ms: turn.queued_ms,
            file_bytes: turn.file_bytes,
            process_bytes: turn.process_bytes,
            ..CheckpointRecord::default()
        };
        Ok(Saved { record, oracle: Duration::from_secs_f64(turn.oracle_ms / 1e3) })
    }

    async fn gate(&self) -> Result<()> {
        let request = BeginTurnRequest { sandbox: self.name(), ..Default::default() };
        self.remote.insist(async |mut client, _| client.begin_turn(request.clone()).await).await?;
        Ok(())
    }

    async fn preview(&self) -> Result<PreviewResponse> {
        let asked = self.remote.insist(async |mut client, _| {
            client.preview(PreviewRequest { sandbox: self.name() }).await
        });
        Ok(asked.await?.into_inner())
    }

    async fn kill(&self) -> Result<()> {
        self.remote
            .insist(async |mut client, request_id| {
                client.kill(KillRequest { sandbox: self.name(), request_id }).await
            })
            .await?;
        Ok(())
    }

    async fn is_running(&self) -> Result<bool> {
        Ok(self.describe().await?.state() == SandboxState::Running)
    }

    async fn restore(&self, turn: Option<u64>) -> Result<Restored> {
        let _calm = self.daemon.calm.read().await;
        let restore = async |files_only| {
            let request =
                RestoreRequest { sandbox: self.name(), turn, files_only, ..Default::default() };
            Ok(((), self.daemon.client().restore(request).await?.into_inner()))
        };
        Ok(at_best(restore).await?.1)
    }

    async fn fork(&self, from: u64) -> Result<(Rc<dyn Host>, Restored)> {
        let (fork, restored) =
            at_best(async |files_only| self.fork_as(Some(from), files_only).await).await?;
        Ok((Rc::new(fork), restored))
    }

    async fn compare(&self, id: u64) -> Result<Vec<String>> {
        let (_calm, request) = (
            self.daemon.calm.read().await,
            VerifyRequest { sandbox: self.name(), turn: Some(id), running: true },
        );
        Ok(self
            .daemon
            .client()
            .verify(request)
            .await?
            .into_inner()
            .comparison
            .unwrap_or_default()
            .differences)
    }

    async fn remove(&self) -> Result<()> {
        self.daemon
            .client()
            .remove(RemoveRequest { sandbox: self.name(), ..Default::default() })
            .await?;
        Ok(())
    }
}

/// If the processes do not come back, goes on with the files alone, and counts that as inexact.
async fn at_best<T>(
    restore: impl AsyncFn(bool) -> Result<(T, RestoreResponse), Status>,
) -> Result<(T, Restored)> {
    let ((made, answer), refusal) = match restore(false).await {
        Ok(restored) => (restored, None),
        Err(refusal) => (restore(true).await?, Some(vec![refusal.message().to_owned()])),
    };
    let comparison = answer.sandbox.and_then(|sandbox| sandbox.comparison);
    let restored = Restored {
        id: answer.turn.unwrap_or_default().turn,
        agent_state: answer.agent_state,
        oracle: Duration::from_secs_f64(comparison.as_ref().map_or(0.0, |it| it.oracle_ms) / 1e3),
        differences: refusal.or(comparison.map(|Comparison { differences, .. }| differences)),
    };
    Ok((made, restored))
}
