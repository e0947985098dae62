//! Calls about one sandbox, which ride out its recoveries and the daemon's restarts.

use std::{
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Result;
use tonic::{Response, Status};
use turnpoint_proto::{Address, Client, Mover, is_away, reason, v1};

use crate::bundle::Bundle;

/// It has a gate of its own, and acknowledges restores for nobody else.
const AGENT: &str = "containerd";
pub const RETRY_PERIOD: Duration = Duration::from_millis(100);
const RETRIES: usize = 300;

#[derive(Clone)]
pub struct Daemon {
    pub client: Client,
    mover: Mover,
    pub name: String,
    pub berth: PathBuf,
}

pub fn new_id() -> String {
    format!("{}-{}", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos())
}

impl Daemon {
    /// The state directory comes from containerd's environment, since a pod's author writes the annotations.
    pub async fn of(bundle: &Bundle, id: &str) -> Result<Self> {
        let (tenant, name) = bundle.tenant_and_name(id)?;
        let state_dir = PathBuf::from(
            std::env::var_os("TURNPOINT_STATE_DIR").unwrap_or("/var/lib/turnpoint".into()),
        );
        let berth = state_dir.join(format!("berths/{tenant}/{name}"));
        // Once another host has the sandbox, it is another container's.
        let address = Address {
            state_dir,
            tenant: Some(tenant.to_string()),
            is_local: true,
            ..Address::default()
        };
        Ok(Self {
            client: address.client().await?,
            mover: address.mover().await?,
            name: name.to_string(),
            berth,
        })
    }

    /// The sandbox and the agent, for a request.
    pub fn who(&self) -> (String, String) {
        (self.name.clone(), AGENT.into())
    }

    /// `call` must be safe to repeat.
    pub async fn insist<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        for _ in 0..RETRIES {
            match call(self.client.clone()).await {
                Err(status) if is_away(&status) => tokio::time::sleep(RETRY_PERIOD).await,
                Err(status) if reason(&status) == "REWOUND" => drop(self.acknowledge(false).await),
                other => return other.map(Response::into_inner),
            }
        }
        call(self.client.clone()).await.map(Response::into_inner)
    }

    /// It waits for any restore or waking that is under way.
    pub async fn acknowledge(&self, dry_run: bool) -> Result<(), Status> {
        let (sandbox, agent) = self.who();
        let request = v1::AcknowledgeRequest { sandbox, agent, dry_run, ..Default::default() };
        self.client.clone().acknowledge(request).await.map(drop)
    }

    /// A fork is not, though it has the same labels.
    pub fn is_berthed(&self, sandbox: &v1::Sandbox) -> bool {
        self.berth.as_os_str() == &*sandbox.berth
    }

    /// Brings it from any other host of a fleet that has it.
    pub async fn claim(&self) -> Result<(), Status> {
        let request = v1::MigrateRequest {
            sandbox: self.name.clone(),
            for_container: true,
            ..Default::default()
        };
        let migrate = |_| {
            let (mut mover, request) = (self.mover.clone(), request.clone());
            async move { mover.migrate(request).await }
        };
        match self.insist(migrate).await {
            Err(status) if reason(&status) == "NOT_FOUND" => Ok(()),
            other => other.map(drop),
        }
    }

    pub async fn find(&self) -> Result<Option<v1::Sandbox>, Status> {
        match call!(self, get_sandbox, v1::GetSandboxRequest { sandbox: self.name.clone() }) {
            Err(status) if reason(&status) == "NOT_FOUND" => Ok(None),
            other => other.map(Some),
        }
    }

    /// With its berth vacant, it stays down. One that a drain has put to sleep is left so.
    pub async fn stop(&self) -> Result<(), Status> {
        use v1::SandboxState::{Recovering, Running};

        let _ = self.acknowledge(true).await;
        while let Some(state @ (Running | Recovering)) = self.find().await?.map(|it| it.state()) {
            if state == Running {
                call!(
                    self,
                    kill,
                    v1::KillRequest { sandbox: self.name.clone(), request_id: new_id() }
                )?;
            } else {
                tokio::time::sleep(RETRY_PERIOD).await;
            }
        }
        Ok(())
    }

    pub async fn save(&self) -> Result<(), Status> {
        let (sandbox, agent) = self.who();
        let request = v1::EndTurnRequest {
            sandbox: sandbox.clone(),
            agent,
            request_id: new_id(),
            ..Default::default()
        };
        let turn = call!(self, end_turn, request)?.turn;
        call!(
            self,
            get_turn,
            v1::GetTurnRequest { sandbox, turn, wait: true, ..Default::default() }
        )
        .map(drop)
    }

    /// A file that has that content already is left alone.
    pub async fn write(&self, path: &str, mode: u32, data: Vec<u8>) -> Result<(), Status> {
        let ((sandbox, agent), mut had) = (self.who(), Vec::new());
        let request = v1::DownloadRequest {
            sandbox: sandbox.clone(),
            agent: agent.clone(),
            path: path.into(),
            archive: false,
        };
        if let Ok(mut pieces) = call!(self, download, request) {
            while had.len() <= data.len() {
                match pieces.message().await {
                    Ok(Some(piece)) => had.extend(piece.data),
                    Ok(None) if had == data => return Ok(()),
                    _ => break,
                }
            }
        }
        let request = v1::UploadRequest {
            sandbox,
            agent,
            path: path.into(),
            mode: Some(mode),
            data,
            last: true,
            ..Default::default()
        };
        let upload = |mut client: Client| {
            let pieces = tokio_stream::iter([request.clone()]);
            async move { client.upload(pieces).await }
        };
        self.insist(upload).await.map(drop)
    }
}
