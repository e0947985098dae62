//! The `Exports` service.

use std::{
    io::{self, BufWriter, Cursor, Read, Write},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc},
};
use tonic::{Request, Response, Status, Streaming};
use turnpoint_engine::Import;
use turnpoint_proto::{
    MAX_CHUNK_BYTES,
    v1::{self, exports_server::Exports},
};

use super::{
    check,
    service::{Answer, Service},
    streams::{self, Stream},
};
use crate::{Error, lifecycle::Choice};

/// Each takes a thread for as long as its reader likes, and checkpoints need those too.
static EXPORTS: Semaphore = Semaphore::const_new(16);
/// For a reader that takes nothing.
const PATIENCE: Duration = Duration::from_secs(300);

/// Each of these blocks.
struct Outlet(mpsc::Sender<Result<v1::DownloadResponse, Status>>);

struct Inlet {
    piece: Cursor<Vec<u8>>,
    rest: Streaming<v1::ImportRequest>,
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let data = bytes[..bytes.len().min(MAX_CHUNK_BYTES)].to_vec();
        let length = data.len();
        Handle::current()
            .block_on(self.0.send_timeout(Ok(v1::DownloadResponse { data }), PATIENCE))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Inlet {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().len() as u64
            && let Some(next) = Handle::current()
                .block_on(self.rest.message())
                .map_err(|_| io::ErrorKind::UnexpectedEof)?
        {
            self.piece = Cursor::new(next.data);
        }
        self.piece.read(to)
    }
}

#[tonic::async_trait]
impl Exports for Service {
    type ExportStream = Stream<v1::DownloadResponse>;

    async fn export(&self, request: Request<v1::ExportRequest>) -> Answer<Self::ExportStream> {
        let v1::ExportRequest { sandbox, turn, label, files_only } = request.into_inner();
        let choice = Choice { turn: self.named(&sandbox, turn, &label).await?, files_only };
        let (this, sandbox) = (self.0.clone(), self.find(&sandbox)?);
        let slot = EXPORTS.acquire().await;
        let (export, hold) = this.prepare_export(&sandbox, choice).await?;
        Ok(Response::new(streams::produce(|sender| async move {
            let (out, id) =
                (BufWriter::with_capacity(MAX_CHUNK_BYTES, Outlet(sender)), sandbox.key.id);
            this.engine(move |engine| {
                engine.store.export(id, export, out).inspect(|()| drop((hold, slot)))
            })
            .await
        })))
    }

    async fn import(
        &self,
        request: Request<Streaming<v1::ImportRequest>>,
    ) -> Answer<v1::RestoreResponse> {
        let mut rest = request.into_inner();
        let v1::ImportRequest { name, agent, files_only, connected, data } =
            rest.message().await?.unwrap_or_default();
        let (name, agent) = (check::name(&name)?, check::agent(&agent)?);
        self.refuse_if_observed(&name)?;
        let file = self.0.engine(|_| Import::begin(Inlet { piece: Cursor::new(data), rest })).await;
        let file = file.map_err(|error| {
            if let Error::Damaged(why) = error { Error::Invalid(why) } else { error }
        })?;
        self.restored(
            self.0.import(self.1.clone(), name, file, (files_only, connected), agent).await?,
        )
        .await
    }
}
