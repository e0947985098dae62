//! Requests to guarded endpoints. The gateway reads one whole and hands it to the daemon, which sends
//! it, answers it from the record, or holds it. So its outcome is recorded even if the sandbox dies.

mod endpoints;
mod exchange;
mod graphql;
mod plea;

use std::{io, os::fd::AsRawFd, pin::pin, time::Duration};

pub use endpoints::Guards;
pub use exchange::{Failure, Response};
pub use plea::{Plea, Verdict};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
    sync::watch,
    time::{Instant, sleep, timeout},
};
use turnpoint_wire::frame;

use crate::{
    Note,
    carry::{Course, Guarded},
    http::{Body, Piece, Reader},
};

/// The daemon's, in the instance's directory.
pub const GUARD_SOCKET: &str = "guard.sock";
/// Of a request's body, and of a response's.
const MAX_BODY_BYTES: usize = 32 << 20;
const DAEMON_PATIENCE: Duration = Duration::from_secs(60);
const DAEMON_PERIOD: Duration = Duration::from_millis(20);
/// Then a client that reads to the end is given one.
const CLOSE_PATIENCE: Duration = Duration::from_millis(100);

impl Course<'_> {
    pub(crate) async fn answer(
        &self,
        Guarded { mut head, endpoint, .. }: Guarded,
        mut reader: Reader<impl AsyncRead + Unpin>,
        client: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut body = Vec::new();
        let mut is_too_large =
            matches!(head.body, Body::Bytes(count) if count > MAX_BODY_BYTES as u64);
        if !is_too_large && head.header("expect").is_some() {
            say(client, b"HTTP/1.1 100 Continue\r\n\r\n").await?;
        }
        while !is_too_large {
            match reader.piece(&mut head.body).await? {
                Piece::Data(data) => body.extend_from_slice(&data),
                Piece::Framing(_) => {}
                Piece::Malformed => {
                    return Err(io::Error::other("a guarded request broke off, and was not sent"));
                }
                Piece::End => break,
            }
            is_too_large = body.len() > MAX_BODY_BYTES;
        }
        let is_a_read = !is_too_large && graphql::only_reads(&head, &body);
        let plea = Plea::new(self, head, endpoint, body);

        let (gone, mut is_gone) = watch::channel(false);
        let mut leaving = pin!(async {
            while let Ok(Some(_)) = reader.any().await {}
            gone.send_replace(true);
        });
        let mut hearing = pin!(async {
            let response = match (is_too_large, is_a_read) {
                (true, _) => Response::refusal(413, "a guarded request may have up to 32 MiB"),
                (_, true) => plea.send().await.unwrap_or_else(|failure| failure.response()),
                _ => return self.plead(&plea, &mut is_gone).await,
            };
            (Verdict::of(&response, None), None)
        });
        // The daemon counts the response as on its way for as long as this connection is open.
        let (Verdict { response, effect }, _daemon) = tokio::select! {
            biased;
            () = &mut leaving => {
                // It may only have stopped writing. Whether it reads this cannot be known.
                return say(client, &hearing.await.0.response).await.and(client.shutdown().await);
            }
            heard = &mut hearing => heard,
        };
        say(client, &response).await?;
        if timeout(CLOSE_PATIENCE, &mut leaving).await.is_err() {
            let _ = client.shutdown().await;
            leaving.await;
        }
        effect.map_or(Ok(()), |effect| self.gateway.log.write(&Note::Delivered(effect)))
    }

    /// To ask a new daemon again is safe: it is a repeat like any other.
    async fn plead(
        &self,
        plea: &Plea,
        is_gone: &mut watch::Receiver<bool>,
    ) -> (Verdict, Option<UnixStream>) {
        let address =
            format!("/proc/self/fd/{}/{GUARD_SOCKET}", self.gateway.directory.as_raw_fd());
        let mut deadline = Instant::now() + DAEMON_PATIENCE;
        loop {
            if let Ok(mut daemon) = UnixStream::connect(&address).await
                && frame::send(&mut daemon, plea).await.is_ok()
            {
                let (mut from, mut to) = daemon.split();
                let leave = async {
                    let _ = is_gone.wait_for(|is_gone| *is_gone).await.map(drop);
                    let _ = to.shutdown().await;
                    std::future::pending().await
                };
                let heard = tokio::select! {
                    heard = frame::receive(&mut from) => heard,
                    never = leave => never,
                };
                match heard {
                    Ok(verdict) => return (verdict, Some(daemon)),
                    Err(_) => deadline = Instant::now() + DAEMON_PATIENCE,
                }
            }
            if Instant::now() > deadline || *is_gone.borrow() {
                let refusal =
                    Response::refusal(503, "the endpoint is guarded, and the daemon is away");
                return (Verdict::of(&refusal, None), None);
            }
            sleep(DAEMON_PERIOD).await;
        }
    }
}

async fn say(client: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    client.write_all(bytes).await?;
    client.flush().await
}
