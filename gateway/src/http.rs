//! Finds where each HTTP/1 request begins and ends in what a client sends, and alters none of it.

use std::{io, time::Duration};

use bytes::BytesMut;
use httparse::Status;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_HEAD_BYTES: usize = 256 << 10;
const MAX_HEADERS: usize = 1024;
const READ_BYTES: usize = 128 << 10;

pub struct Reader<R> {
    from: R,
    held: BytesMut,
    has_spoken: bool,
}

pub struct Head {
    pub raw: BytesMut,
    pub method: String,
    pub target: String,
    /// Their names are in lower case.
    pub headers: Vec<(String, Vec<u8>)>,
    pub body: Body,
}

/// What is still to come of one.
#[derive(Clone, Copy)]
pub enum Body {
    Bytes(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

pub enum Next {
    Request(Head),
    /// The blank lines that some clients send after a body.
    Blank(BytesMut),
    NotHttp,
    End,
}

pub enum Piece {
    Data(BytesMut),
    Framing(BytesMut),
    Malformed,
    End,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(from: R, held: BytesMut) -> Self {
        Self { from, held, has_spoken: false }
    }

    /// What may be the start of a request line is awaited for `patience`, since it may be all that
    /// another protocol has to say.
    pub async fn next(&mut self, patience: Duration) -> io::Result<Next> {
        if self.held.is_empty() && !self.fill().await? {
            return Ok(Next::End);
        }
        let blank = self.held.iter().take_while(|c| b"\r\n".contains(c)).count();
        if blank > 0 && self.has_spoken {
            return Ok(Next::Blank(self.held.split_to(blank)));
        }
        loop {
            let has_line = match self.parse() {
                Ok(next) => return Ok(next),
                Err(has_line) => has_line,
            };
            let patience = if has_line { Duration::MAX } else { patience };
            if !tokio::time::timeout(patience, self.fill()).await.unwrap_or(Ok(false))? {
                return Ok(Next::NotHttp);
            }
        }
    }

    pub async fn piece(&mut self, body: &mut Body) -> io::Result<Piece> {
        loop {
            let is_line = !matches!(body, Body::Bytes(_) | Body::Chunk(_));
            let line = is_line.then(|| self.held.iter().position(|&c| c == b'\n')).flatten();
            match (*body, line) {
                (Body::Bytes(0), _) => return Ok(Piece::End),
                (Body::Bytes(left) | Body::Chunk(left), _) if !self.held.is_empty() => {
                    let count = left.min(self.held.len() as u64);
                    *body = match *body {
                        Body::Chunk(_) if count == left => Body::ChunkEnd,
                        Body::Chunk(_) => Body::Chunk(left - count),
                        _ => Body::Bytes(left - count),
                    };
                    return Ok(Piece::Data(self.held.split_to(count as usize)));
                }
                (_, Some(end)) => {
                    let line = &self.held[..=end];
                    *body = match (*body, line == b"\r\n", httparse::parse_chunk_size(line)) {
                        (Body::ChunkSize, false, Ok(Status::Complete((_, 0)))) => Body::Trailers,
                        (Body::ChunkSize, false, Ok(Status::Complete((_, size)))) => {
                            Body::Chunk(size)
                        }
                        (Body::ChunkEnd, true, _) => Body::ChunkSize,
                        (Body::Trailers, true, _) => Body::Bytes(0),
                        (Body::Trailers, false, _) => Body::Trailers,
                        _ => return Ok(Piece::Malformed),
                    };
                    return Ok(Piece::Framing(self.held.split_to(end + 1)));
                }
                _ if self.held.len() >= MAX_HEAD_BYTES || !self.fill().await? => {
                    return Ok(Piece::Malformed);
                }
                _ => {}
            }
        }
    }

    /// Whatever comes next; `None` at the end.
    pub async fn any(&mut self) -> io::Result<Option<BytesMut>> {
        Ok((!self.held.is_empty() || self.fill().await?).then(|| self.held.split()))
    }

    async fn fill(&mut self) -> io::Result<bool> {
        self.held.reserve(READ_BYTES);
        match self.from.read_buf(&mut self.held).await {
            // Most clients end TLS with no notice.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            read => Ok(read? > 0),
        }
    }

    /// If it needs more, it says whether the request line is whole.
    fn parse(&mut self) -> Result<Next, bool> {
        let mut space = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut space);
        let may_go_on = self.held[0].is_ascii_uppercase() && self.held.len() < MAX_HEAD_BYTES;
        let length = match request.parse(&self.held) {
            Ok(Status::Complete(length)) => length,
            Ok(Status::Partial)
                if may_go_on || request.version.is_some() && self.held.len() < MAX_HEAD_BYTES =>
            {
                return Err(request.version.is_some());
            }
            _ => return Ok(Next::NotHttp),
        };
        let headers = Vec::from_iter(
            request.headers.iter().map(|it| (it.name.to_ascii_lowercase(), it.value.to_owned())),
        );
        let [method, target] =
            [request.method, request.path].map(|it| it.unwrap_or_default().to_owned());
        let Some(body) = framing(&headers) else { return Ok(Next::NotHttp) };
        self.has_spoken = true;
        Ok(Next::Request(Head { raw: self.held.split_to(length), method, target, headers, body }))
    }
}

/// `None` if a server could read it in two ways.
fn framing(headers: &[(String, Vec<u8>)]) -> Option<Body> {
    let mut given =
        headers.iter().filter(|it| it.0 == "content-length" || it.0 == "transfer-encoding");
    match (given.next(), given.next()) {
        (None, _) => Some(Body::Bytes(0)),
        (Some((name, value)), None) if name == "content-length" => {
            str::from_utf8(value).ok()?.parse().ok().map(Body::Bytes)
        }
        (Some((_, value)), None) => {
            value.eq_ignore_ascii_case(b"chunked").then_some(Body::ChunkSize)
        }
        _ => None,
    }
}

impl Head {
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(&self.headers.iter().find(|it| it.0 == name)?.1).ok()
    }

    /// Its host with any port, and its path with no query.
    pub fn place(&self) -> (Option<&str>, &str) {
        let target = self.target.split(['?', '#']).next().unwrap_or_default();
        let (host, path) = match target.split_once("://").filter(|_| !target.starts_with('/')) {
            Some((_, rest)) => {
                let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                (Some(host), path)
            }
            None => (self.header("host"), target),
        };
        (host.and_then(|it| it.rsplit('@').next()), path)
    }

    /// Whether its head alone shows that it changes nothing.
    pub fn is_a_read(&self) -> bool {
        let is_a_fetch = self.place().1.ends_with("/git-upload-pack")
            && self.header("content-type") == Some("application/x-git-upload-pack-request");
        is_a_fetch || ["GET", "HEAD", "OPTIONS", "TRACE"].contains(&&*self.method)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn requests_are_found_however_their_bytes_arrive() {
        let sent = "GET /a?x HTTP/1.1\r\nHost: h\r\n\r\nPUT http://me:pw@g/b HTTP/1.1\r\nContent-Length: 5\r\n\r\nPOST \r\n\
                    POST /c HTTP/1.0\r\nTransfer-Encoding: Chunked\r\n\r\n2;x\r\na\n\r\n1\r\nb\r\n0\r\nT: 1\r\n\r\n\
                    POST /d HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nxy";
        for piece_bytes in [1, 7, 4096] {
            let (mut client, server) = tokio::io::duplex(piece_bytes);
            tokio::spawn(async move { client.write_all(sent.as_bytes()).await });
            let (mut reader, mut raw, mut found) =
                (Reader::new(server, BytesMut::new()), Vec::new(), String::new());
            loop {
                let mut head = match reader.next(Duration::MAX).await.unwrap() {
                    Next::Request(head) => head,
                    Next::Blank(blank) => {
                        raw.extend(blank);
                        continue;
                    }
                    _ => break,
                };
                found += &format!("|{:?}", head.place());
                raw.extend(head.raw);
                loop {
                    match reader.piece(&mut head.body).await.unwrap() {
                        Piece::Data(data) => {
                            raw.extend(data.iter().inspect(|&&c| found.push(c.into())))
                        }
                        Piece::Framing(framing) => raw.extend(framing),
                        _ => break,
                    }
                }
            }
            while let Some(rest) = reader.any().await.unwrap() {
                raw.extend(rest);
            }
            assert_eq!(
                found,
                "|(Some(\"h\"), \"/a\")|(Some(\"g\"), \"/b\")POST |(None, \"/c\")a\nb"
            );
            assert_eq!(raw, sent.as_bytes());
        }
    }
}
