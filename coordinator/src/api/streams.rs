//! The calls that stream. Each holds only a few messages, so a slow client slows its command.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use turnpoint_proto::v1;

use super::check;
use crate::{
    Error, Result,
    commands::{Download, Upload},
    sleep::Visit,
};

pub type Stream<T> = ReceiverStream<std::result::Result<T, Status>>;

const BUFFERED_MESSAGES: usize = 4;

pub fn download(mut download: Download, visit: Visit) -> Stream<v1::DownloadResponse> {
    produce(|sender| async move {
        let _visit = visit;
        while let Some(data) = download.next().await? {
            let _ = sender.send(Ok(v1::DownloadResponse { data })).await;
        }
        Ok(())
    })
}

pub fn pieces(whole: Vec<u8>) -> Stream<v1::DownloadResponse> {
    produce(|sender| async move {
        for piece in whole.chunks(turnpoint_proto::MAX_CHUNK_BYTES) {
            let _ = sender.send(Ok(v1::DownloadResponse { data: piece.into() })).await;
        }
        Ok(())
    })
}

/// Runs `work` until it ends, or the client hangs up.
pub fn produce<T: Send + 'static, Work: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(mpsc::Sender<std::result::Result<T, Status>>) -> Work,
) -> Stream<T> {
    let (sender, receiver) = mpsc::channel(BUFFERED_MESSAGES);
    let work = work(sender.clone());
    tokio::spawn(async move {
        let result = tokio::select! {
            biased;
            () = sender.closed() => return,
            result = work => result,
        };
        if let Err(error) = result {
            let _ = sender.send(Err(error.into())).await;
        }
    });
    ReceiverStream::new(receiver)
}

pub async fn next_piece(pieces: &mut Streaming<v1::UploadRequest>) -> Result<v1::UploadRequest> {
    let cut_short = || {
        Error::Invalid("the upload ended before its last message, so nothing was written".into())
    };
    pieces.message().await.ok().flatten().ok_or_else(cut_short)
}

pub async fn upload(
    mut upload: Upload,
    mut piece: v1::UploadRequest,
    mut rest: Streaming<v1::UploadRequest>,
) -> Result<u64> {
    loop {
        if let Some(size_bytes) = upload.write(check::chunk(piece.data)?, piece.last).await? {
            return Ok(size_bytes);
        }
        piece = next_piece(&mut rest).await?;
    }
}
