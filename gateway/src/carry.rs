//! Carries one connection out. What the server sends is passed on unread. What the client sends is
//! passed on as it came, once it has been noted; a guarded request is the connection's last.

use std::{
    io,
    net::SocketAddrV4,
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use turnpoint_model::{Traffic, excerpt};

use crate::{
    CONNECT_PATIENCE, Gateway,
    http::{Head, Next, Piece, Reader},
    lock,
    relay::{self, Ending},
    tls,
};

/// For the rest of a first line that may be HTTP's.
const LINE_PATIENCE: Duration = Duration::from_millis(100);
/// For the responses to requests that came before a guarded one.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
const MAX_URL_BYTES: usize = 500;

pub(crate) struct Course<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub to: SocketAddrV4,
    /// The name that the server has proved, if the connection is intercepted.
    pub tls_name: Option<String>,
    ending: Ending,
}

/// A request that the gateway answers itself.
pub(crate) struct Guarded {
    pub head: Head,
    pub endpoint: String,
    follows_others: bool,
}

impl Gateway {
    pub(crate) async fn carry(
        self: &Arc<Self>,
        mut inside: TcpStream,
        mut outside: TcpStream,
        to: SocketAddrV4,
    ) {
        [&inside, &outside].into_iter().for_each(relay::tune);
        let mut course = Course { gateway: self, to, tls_name: None, ending: Ending::default() };
        if let Err(error) = course.run(&mut inside, &mut outside).await {
            // The others are the two ends' own doing.
            if matches!(error.kind(), io::ErrorKind::Other | io::ErrorKind::InvalidData) {
                self.note(self.name_of(to), error);
            }
            [inside, outside].iter().for_each(relay::reset);
        }
    }
}

impl Course<'_> {
    async fn run(&mut self, inside: &mut TcpStream, outside: &mut TcpStream) -> io::Result<()> {
        let (gateway, mut heard) = (self.gateway, BytesMut::new());
        if let Some(forger) = &gateway.forger
            && let Some(asked) = tls::hear_hello(inside, outside, &mut heard).await?
            && gateway.guards.intercepts(self.to, &self.names(asked.as_deref()).await)
        {
            let name = asked.unwrap_or_else(|| self.to.ip().to_string());
            let server = timeout(CONNECT_PATIENCE, tls::connect(outside, &name)).await??;
            let (rest, to_client) = inside.split();
            let client = tokio::io::join((&heard[..]).chain(rest), to_client);
            let client = forger.acceptor(&name)?.accept(client).await?;
            self.tls_name = Some(name);
            return self.intercept(client, server).await;
        }
        let ((from_client, mut to_client), (from_server, to_server)) =
            (inside.split(), outside.split());
        let mut reader = Reader::new(from_client, heard);
        let down = relay::pump(from_server.as_ref(), to_client.as_ref(), &self.ending);
        match self.both_ways(&mut reader, to_server, down).await? {
            Some(guarded) => self.answer(guarded, reader, &mut to_client).await,
            None => Ok(()),
        }
    }

    async fn intercept(
        &self,
        client: impl AsyncRead + AsyncWrite,
        server: impl AsyncRead + AsyncWrite,
    ) -> io::Result<()> {
        let ((from_client, mut to_client), (mut from_server, to_server)) =
            (tokio::io::split(client), tokio::io::split(server));
        let mut reader = Reader::new(from_client, BytesMut::new());
        let down = async {
            // Many servers end with no notice, which their clients put up with.
            let copied = tokio::io::copy(&mut from_server, &mut to_client).await;
            copied.or_else(|it| {
                if it.kind() == io::ErrorKind::UnexpectedEof { Ok(0) } else { Err(it) }
            })?;
            if self.ending.passes()? { to_client.shutdown().await } else { Ok(()) }
        };
        match self.both_ways(&mut reader, to_server, down).await? {
            Some(guarded) => self.answer(guarded, reader, &mut to_client).await,
            None => Ok(()),
        }
    }

    async fn both_ways(
        &self,
        reader: &mut Reader<impl AsyncRead + Unpin>,
        mut to_server: impl AsyncWrite + Unpin,
        down: impl Future<Output = io::Result<()>>,
    ) -> io::Result<Option<Guarded>> {
        let (mut down, mut has_ended) = (pin!(down), false);
        let mut up = pin!(async {
            let guarded = self.up(reader, &mut to_server).await?;
            self.ending.is_taken.store(guarded.is_some(), Ordering::Relaxed);
            let _ = to_server.shutdown().await;
            io::Result::Ok(guarded)
        });
        let guarded = loop {
            tokio::select! {
                guarded = &mut up => break guarded?,
                ended = &mut down, if !has_ended => has_ended = ended.map(|()| true)?,
            }
        };
        match guarded {
            _ if has_ended => Ok(None),
            None => down.await.map(|()| None),
            Some(guarded) if guarded.follows_others => {
                let _ = timeout(DRAIN_PATIENCE, down).await;
                Ok(Some(guarded))
            }
            guarded => Ok(guarded),
        }
    }

    /// Ends at the client's end, when the server stops reading, or at a guarded request.
    async fn up(
        &self,
        reader: &mut Reader<impl AsyncRead + Unpin>,
        to_server: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<Option<Guarded>> {
        let (guards, log) = (&self.gateway.guards, &self.gateway.log);
        let patience = if guards.watches(self.to.port()) { Duration::MAX } else { LINE_PATIENCE };
        let (mut follows_others, mut names) = (false, None);
        'requests: loop {
            let mut head = match reader.next(patience).await? {
                Next::Request(head) => head,
                Next::Blank(blank) if self.pass(&blank, to_server).await => continue,
                Next::NotHttp => break,
                Next::End if !follows_others => {
                    return log
                        .before(&self.opaque())
                        .await
                        .and(self.ending.passes())
                        .map(|_| None);
                }
                Next::End => return self.ending.passes().map(|_| None),
                Next::Blank(_) => return Ok(None),
            };
            let (host, path) = head.place();
            let names = names.insert(
                self.names(host.and_then(|it| it.split(':').next()).or(self.tls_name.as_deref()))
                    .await,
            );
            if !head.is_a_read() {
                if let Some(endpoint) = guards.endpoint(self.to, names, path) {
                    return Ok(Some(Guarded { head, endpoint: endpoint.into(), follows_others }));
                }
                log.before(&Traffic::Request {
                    method: excerpt(head.method.as_bytes(), 20),
                    url: self.url(&head),
                })
                .await?;
            }
            follows_others = true;
            let mut bytes = head.raw.split();
            loop {
                if !self.pass(&bytes, to_server).await {
                    return Ok(None);
                }
                bytes = match reader.piece(&mut head.body).await? {
                    Piece::Data(bytes) | Piece::Framing(bytes) => bytes,
                    Piece::Malformed => break 'requests,
                    Piece::End => break,
                };
            }
        }
        let opaque = self.opaque();
        let names = match names {
            Some(names) => names,
            None => self.names(self.tls_name.as_deref()).await,
        };
        while let Some(bytes) = reader.any().await? {
            if guards.covers(self.to, &names) {
                return Err(io::Error::other(
                    "it is guarded, so only HTTP/1 that the gateway can read may go there",
                ));
            }
            log.before(&opaque).await?;
            if !self.pass(&bytes, to_server).await {
                return Ok(None);
            }
        }
        self.ending.passes().map(|_| None)
    }

    async fn pass(&self, bytes: &[u8], to_server: &mut (impl AsyncWrite + Unpin)) -> bool {
        let passed = async {
            self.gateway.log.leased().await?;
            to_server.write_all(bytes).await.and(to_server.flush().await)
        };
        passed.await.inspect_err(|error| self.ending.write_failed(error)).is_ok()
    }

    fn opaque(&self) -> Traffic {
        Traffic::Opaque { target: self.gateway.name_of(self.to) }
    }

    /// The name that the client gave; or with none, those that it has looked this address up by.
    async fn names(&self, given: Option<&str>) -> Vec<String> {
        if let Some(name) = given.filter(|it| it.parse::<std::net::Ipv4Addr>().is_err()) {
            return vec![name.trim_end_matches('.').to_ascii_lowercase()];
        }
        let known = || lock(&self.gateway.names).of(*self.to.ip());
        if self.gateway.guards.watches(self.to.port()) && known().is_empty() {
            // A restored process may have the address from an earlier gateway.
            self.gateway.look_up_ruled_names().await;
        }
        known()
    }

    /// With no query, which may hold a key.
    pub fn url(&self, head: &Head) -> String {
        let ((host, path), address) = (head.place(), self.to.to_string());
        let scheme = if self.tls_name.is_some() { "https" } else { "http" };
        excerpt(format!("{scheme}://{}{path}", host.unwrap_or(&address)).as_bytes(), MAX_URL_BYTES)
    }
}
