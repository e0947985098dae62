//! Requests to guarded endpoints. The gateway reads one whole and hands it to the daemon, which sends
//! it, answers it from the record, or holds it. So its outcome is recorded even if the sandbox dies.

mod endpoints;
mod exchange;
mod plea;
mod reads;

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
use turnpoint_model::EffectId;
use turnpoint_wire::frame;

use crate::{
    Note,
    carry::{Course, Guarded},
    http::{Body, Piece, Reader},
    lock,
};

/// The daemon's, in the instance's directory.
pub const GUARD_SOCKET: &str = "guard.sock";
/// Of a request's body, and of a response's.
const MAX_BODY_BYTES: usize = 32 << 20;
const DAEMON_PATIENCE: Duration = Duration::from_secs(60);
const DAEMON_PERIOD: Duration = Duration::from_millis(20);
/// Then a client that reads to the end is given one. TLS's notice of that, left unread, would make a
/// client's close a reset, so it comes much later.
const CLOSE_PATIENCE: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];
/// A client that has closed its socket resets the connection well within this.
const RESET_PATIENCE: Duration = Duration::from_millis(50);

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
        let is_a_read = !is_too_large && reads::only_reads(&head, &body);
        let mut plea = Plea::new(self, head, endpoint, body);

        let (gone, mut is_gone) = watch::channel(false);
        let mut leaving = pin!(async {
            let mut next = reader.any().await;
            while let Ok(Some(_)) = next {
                next = reader.any().await;
            }
            gone.send_replace(true);
            // A socket that is closed with the response unread sends a reset.
            next.map(drop)
        });
        let mut hearing = pin!(async {
            let response = match (is_too_large, is_a_read) {
                (true, _) => Response::refusal(413, "a guarded request may have up to 32 MiB"),
                (_, true) => {
                    let is_leased = self.gateway.log.leased().await.is_ok();
                    plea.send(|| is_leased).await.unwrap_or_else(|failure| failure.response())
                }
                _ => return self.plead(&mut plea, &mut is_gone).await,
            };
            (Verdict::of(&response, None), None)
        });
        // The daemon counts the response as on its way for as long as this connection is open.
        let (Verdict { response, effect }, _daemon) = tokio::select! {
            biased;
            _ = &mut leaving => {
                // It may only have stopped writing.
                let Verdict { response, effect } = hearing.await.0;
                say(client, &response).await?;
                sleep(RESET_PATIENCE).await;
                let is_there = if self.tls_name.is_some() { client.shutdown().await } else { client.write(&[]).await.map(drop) };
                return is_there.and_then(|()| self.delivered(effect));
            }
            heard = &mut hearing => heard,
        };
        lock(&self.gateway.on_the_way).extend(effect);
        let taken = async {
            say(client, &response).await?;
            let Ok(left) =
                timeout(CLOSE_PATIENCE[usize::from(self.tls_name.is_some())], &mut leaving).await
            else {
                let _ = client.shutdown().await;
                return leaving.await;
            };
            left
        };
        let noted = taken.await.and_then(|()| self.delivered(effect));
        lock(&self.gateway.on_the_way).retain(|it| Some(*it) != effect);
        noted
    }

    fn delivered(&self, effect: Option<EffectId>) -> io::Result<()> {
        effect.map_or(Ok(()), |effect| self.gateway.log.write(&Note::Delivered(effect)))
    }

    /// To ask a new daemon again is safe: it is a repeat like any other.
    async fn plead(
        &self,
        plea: &mut Plea,
        is_gone: &mut watch::Receiver<bool>,
    ) -> (Verdict, Option<UnixStream>) {
        let address =
            format!("/proc/self/fd/{}/{GUARD_SOCKET}", self.gateway.directory.as_raw_fd());
        let mut deadline = Instant::now() + DAEMON_PATIENCE;
        loop {
            plea.on_the_way = lock(&self.gateway.on_the_way).clone();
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
                let refusal = Response::refusal(
                    503,
                    "the endpoint is guarded, and the request is held or the daemon is away",
                );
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
