//! containerd's task API. What is left out, such as pausing and statistics, answers that it is not offered.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use containerd_shim::{
    Context, ExitSignal, Task, TtrpcContext, TtrpcResult,
    api::*,
    event::Event,
    protos::{
        events::task::{
            TaskCreate, TaskDelete, TaskExecAdded, TaskExecStarted, TaskExit, TaskStart,
        },
        ttrpc::{self, Code},
        types::task::ProcessInfo,
    },
    publisher::RemotePublisher,
};
use tokio::sync::{Mutex, oneshot};

use crate::{
    container::{Container, Place},
    process::{KILLED, Process},
};

pub struct Service {
    news: Arc<News>,
    exit: Arc<ExitSignal>,
    container: OnceLock<Arc<Container>>,
    start: Mutex<Option<oneshot::Sender<Place>>>,
    /// By id. The entry point's is empty.
    processes: Mutex<HashMap<String, Arc<Process>>>,
}

struct News {
    namespace: String,
    id: String,
    publisher: RemotePublisher,
}

impl News {
    async fn tell(&self, event: impl Event) {
        // containerd asks for the state when it comes back, so a lost event does no harm.
        let _ = self
            .publisher
            .publish(Context::default(), &event.topic(), &self.namespace, Box::new(event))
            .await;
    }

    async fn end(&self, process: &Process, id: String, pid: u32, code: u32) {
        process.end(code).await;
        let (exit_status, at) = process.ended().await;
        self.tell(TaskExit {
            container_id: self.id.clone(),
            id,
            pid,
            exit_status,
            exited_at: Some(at).into(),
            ..Default::default()
        })
        .await;
    }
}

impl Service {
    pub fn new(
        namespace: &str,
        id: &str,
        publisher: RemotePublisher,
        exit: Arc<ExitSignal>,
    ) -> Self {
        let news = Arc::new(News { namespace: namespace.into(), id: id.into(), publisher });
        Self {
            news,
            exit,
            container: OnceLock::new(),
            start: Mutex::default(),
            processes: Mutex::default(),
        }
    }

    async fn find(&self, id: &str) -> TtrpcResult<(Arc<Container>, Arc<Process>)> {
        let found = self.container.get().cloned().zip(self.processes.lock().await.get(id).cloned());
        found.ok_or_else(|| refusal(Code::NOT_FOUND, "there is no such process"))
    }
}

#[async_trait::async_trait]
impl Task for Service {
    async fn create(
        &self,
        _: &TtrpcContext,
        request: CreateTaskRequest,
    ) -> TtrpcResult<CreateTaskResponse> {
        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, checkpoint, .. } =
            request;
        if !checkpoint.is_empty() {
            return Err(refusal(Code::UNIMPLEMENTED, "a sandbox starts from its own checkpoints"));
        }
        let container =
            Container::create(&id, &rootfs, [stdin, stdout, stderr]).await.map_err(failure)?;
        let (pid, news, (start, started)) = (container.pid, self.news.clone(), oneshot::channel());
        *self.start.lock().await = Some(start);
        self.processes.lock().await.insert(String::new(), container.main.clone());
        self.container.get_or_init(|| container.clone());
        news.tell(TaskCreate {
            container_id: id.clone(),
            bundle,
            rootfs,
            pid,
            ..Default::default()
        })
        .await;
        tokio::spawn(async move {
            let code = container.run(async { started.await.ok() }).await;
            news.end(&container.main, id, pid, code).await;
        });
        Ok(CreateTaskResponse { pid, ..Default::default() })
    }

    async fn start(&self, _: &TtrpcContext, request: StartRequest) -> TtrpcResult<StartResponse> {
        let (container, process) = self.find(&request.exec_id).await?;
        let (StartRequest { id: container_id, exec_id, .. }, pid) = (request, container.pid);
        if process.is_started.load(Relaxed) || container.main.exit.borrow().is_some() {
            return Err(refusal(
                Code::FAILED_PRECONDITION,
                "it has started already, or the container has ended",
            ));
        }
        if exec_id.is_empty() {
            let (start, place) =
                (self.start.lock().await.take(), container.start().await.map_err(failure)?);
            process.is_started.store(true, Relaxed);
            self.news.tell(TaskStart { container_id, pid, ..Default::default() }).await;
            start.map(|it| it.send(place));
        } else {
            let request = process.request(&container.daemon, &container.bundle.process);
            let (events, news) = (
                process.launch(&container.daemon, request).await.map_err(failure)?,
                self.news.clone(),
            );
            process.is_started.store(true, Relaxed);
            news.tell(TaskExecStarted {
                container_id,
                exec_id: exec_id.clone(),
                pid,
                ..Default::default()
            })
            .await;
            tokio::spawn(async move {
                let code = container.follow_exec(&process, events).await;
                news.end(&process, exec_id, pid, code).await;
            });
        }
        Ok(StartResponse { pid, ..Default::default() })
    }

    async fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        let ExecProcessRequest { id, exec_id, stdin, stdout, stderr, spec, .. } = request;
        let program = serde_json::from_slice(&spec.value).map_err(failure)?;
        let mut processes = self.processes.lock().await;
        if processes.contains_key(&exec_id) {
            return Err(refusal(Code::ALREADY_EXISTS, "a process has that id"));
        }
        processes.insert(
            exec_id.clone(),
            Process::new(program, [stdin, stdout, stderr]).map_err(failure)?,
        );
        self.news.tell(TaskExecAdded { container_id: id, exec_id, ..Default::default() }).await;
        Ok(Empty::new())
    }

    async fn state(&self, _: &TtrpcContext, request: StateRequest) -> TtrpcResult<StateResponse> {
        let (container, process) = self.find(&request.exec_id).await?;
        let ([stdin, stdout, stderr], (code, at)) =
            (process.paths.clone(), process.exit.borrow().clone().unzip());
        let status = match (code, process.is_started.load(Relaxed)) {
            (Some(_), _) => Status::STOPPED,
            (None, true) => Status::RUNNING,
            (None, false) => Status::CREATED,
        };
        Ok(StateResponse {
            id: if request.exec_id.is_empty() { request.id } else { request.exec_id.clone() },
            exec_id: request.exec_id,
            bundle: std::env::current_dir().unwrap_or_default().to_string_lossy().into(),
            pid: container.pid,
            status: status.into(),
            stdin,
            stdout,
            stderr,
            terminal: process.program.terminal,
            exit_status: code.unwrap_or(0),
            exited_at: at.into(),
            ..Default::default()
        })
    }

    async fn wait(&self, _: &TtrpcContext, request: WaitRequest) -> TtrpcResult<WaitResponse> {
        let (exit_status, at) = self.find(&request.exec_id).await?.1.ended().await;
        Ok(WaitResponse { exit_status, exited_at: Some(at).into(), ..Default::default() })
    }

    async fn kill(&self, _: &TtrpcContext, request: KillRequest) -> TtrpcResult<Empty> {
        let (container, process) = self.find(&request.exec_id).await?;
        if process.exit.borrow().is_some() {
            return Err(refusal(Code::NOT_FOUND, "process already finished"));
        }
        let sent = match request.exec_id.is_empty() {
            true => container.signal(request.signal).await,
            false => process.signal(&container.daemon, request.signal).await,
        };
        sent.map(|()| Empty::new()).map_err(failure)
    }

    async fn delete(
        &self,
        _: &TtrpcContext,
        request: DeleteRequest,
    ) -> TtrpcResult<DeleteResponse> {
        let (container, process) = self.find(&request.exec_id).await?;
        if process.exit.borrow().is_none() {
            match (process.is_started.load(Relaxed), request.exec_id.is_empty()) {
                (true, _) => return Err(refusal(Code::FAILED_PRECONDITION, "it is still running")),
                (false, true) => drop(self.start.lock().await.take()),
                (false, false) => process.end(KILLED).await,
            }
        }
        let ((exit_status, at), pid) = (process.ended().await, container.pid);
        self.processes.lock().await.remove(&request.exec_id);
        if request.exec_id.is_empty() {
            self.news
                .tell(TaskDelete {
                    container_id: request.id,
                    pid,
                    exit_status,
                    exited_at: Some(at.clone()).into(),
                    ..Default::default()
                })
                .await;
        }
        Ok(DeleteResponse { pid, exit_status, exited_at: Some(at).into(), ..Default::default() })
    }

    async fn resize_pty(&self, _: &TtrpcContext, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        if request.height > 0 && request.width > 0 {
            self.find(&request.exec_id).await?.1.resize(request.height, request.width);
        }
        Ok(Empty::new())
    }

    async fn close_io(&self, _: &TtrpcContext, request: CloseIORequest) -> TtrpcResult<Empty> {
        self.find(&request.exec_id).await?.1.close_input().await;
        Ok(Empty::new())
    }

    async fn pids(&self, _: &TtrpcContext, _: PidsRequest) -> TtrpcResult<PidsResponse> {
        let pid = self.find("").await?.0.pid;
        Ok(PidsResponse {
            processes: vec![ProcessInfo { pid, ..Default::default() }],
            ..Default::default()
        })
    }

    async fn connect(&self, _: &TtrpcContext, _: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        let task_pid = self.container.get().map_or(0, |it| it.pid);
        Ok(ConnectResponse { shim_pid: std::process::id(), task_pid, ..Default::default() })
    }

    async fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> TtrpcResult<Empty> {
        if !self.processes.lock().await.contains_key("") {
            self.exit.signal();
        }
        Ok(Empty::new())
    }
}

fn refusal(code: Code, why: &str) -> ttrpc::Error {
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, why))
}

fn failure(error: impl Into<anyhow::Error>) -> ttrpc::Error {
    let error = error.into();
    let why = match error.downcast_ref::<tonic::Status>() {
        Some(status) if turnpoint_proto::is_disconnect(status) => {
            "the daemon does not answer".into()
        }
        Some(status) => status.message().into(),
        None => format!("{error:#}"),
    };
    refusal(Code::UNKNOWN, &format!("turnpoint: {why}"))
}
