//! Lets gRPC's C core, and so Python's `grpcio`, talk to the socket with no special options.
//!
//! Over a Unix socket it sends the socket's path as `:authority`, with `%2F` for each slash. The
//! HTTP/2 server resets a stream whose authority is not a host's name, before any service sees it.
//! Nothing here uses that header, so its bytes are made letters as they arrive. No length changes, so
//! both ends' header tables stay in step.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::UnixStream,
};

const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
/// The server refuses a longer frame.
const MAX_FRAME_BYTES: usize = 16 << 10;
const HEADERS: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// In HPACK's static table.
const AUTHORITY_INDEX: usize = 1;

pub struct Mended<S = UnixStream> {
    stream: S,
    /// The start of a frame, or all of a `HEADERS` frame.
    held: Vec<u8>,
    /// What to do with the next bytes: gather them in `held`, or hand those on, or let them pass.
    state: State,
}

enum State {
    Gathering,
    Handing { then_pass: usize },
    Passing(usize),
}

impl<S> Mended<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, held: Vec::new(), state: State::Passing(PREFACE_BYTES) }
    }

    /// How much of the frame is to be held, and how much follows that.
    fn extent(&self) -> (usize, usize) {
        let [a, b, c, kind, _, _, _, _, _, ..] = self.held[..] else {
            return (FRAME_HEAD_BYTES, 0);
        };
        match u32::from_be_bytes([0, a, b, c]) as usize {
            length @ ..=MAX_FRAME_BYTES if kind == HEADERS => (FRAME_HEAD_BYTES + length, 0),
            length => (FRAME_HEAD_BYTES, length),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Mended<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            match this.state {
                State::Passing(0) => this.state = State::Gathering,
                State::Passing(left) => {
                    let mut part =
                        ReadBuf::new(to.initialize_unfilled_to(left.min(to.remaining())));
                    ready!(Pin::new(&mut this.stream).poll_read(context, &mut part))?;
                    let count = part.filled().len();
                    to.advance(count);
                    this.state = State::Passing(left - count);
                    return Poll::Ready(Ok(()));
                }
                State::Handing { then_pass } => {
                    to.put_slice(this.held.drain(..this.held.len().min(to.remaining())).as_slice());
                    if this.held.is_empty() {
                        this.state = State::Passing(then_pass);
                    }
                    return Poll::Ready(Ok(()));
                }
                State::Gathering => match this.extent() {
                    (wanted, then_pass) if wanted == this.held.len() => {
                        mend(&mut this.held);
                        this.state = State::Handing { then_pass };
                    }
                    (wanted, _) => {
                        let mut space = vec![0; wanted - this.held.len()];
                        let mut part = ReadBuf::new(&mut space);
                        ready!(Pin::new(&mut this.stream).poll_read(context, &mut part))?;
                        if part.filled().is_empty() {
                            return Poll::Ready(Ok(()));
                        }
                        this.held.extend(part.filled());
                    }
                },
            }
        }
    }
}

/// Walks a frame's header fields, by RFC 7541. It leaves what it cannot read for the server to judge.
fn mend(frame: &mut [u8]) -> Option<()> {
    let skipped = usize::from(frame[4] & PADDED != 0) + 5 * usize::from(frame[4] & PRIORITY != 0);
    let mut rest = frame.get_mut(FRAME_HEAD_BYTES + skipped..)?;
    loop {
        let index = match *rest.first()? {
            0x80.. => integer(&mut rest, 7).map(|_| None),
            0x40.. => integer(&mut rest, 6).map(Some),
            0x20.. => integer(&mut rest, 5).map(|_| None),
            _ => integer(&mut rest, 4).map(Some),
        };
        let Some(index) = index? else { continue };
        let is_authority =
            index == AUTHORITY_INDEX || index == 0 && plain_text(&mut rest)? == b":authority";
        let value = plain_text(&mut rest)?;
        if is_authority {
            value.iter_mut().filter(|c| !c.is_ascii_alphanumeric()).for_each(|c| *c = b'x');
            return Some(());
        }
    }
}

/// Empty if it is Huffman-coded, which no client that sends a path does.
fn plain_text<'a>(rest: &mut &'a mut [u8]) -> Option<&'a mut [u8]> {
    let (is_coded, length) = (*rest.first()? >= 0x80, integer(rest, 7)?);
    rest.split_off_mut(..length).map(|text| if is_coded { &mut [] } else { text })
}

fn integer(rest: &mut &mut [u8], prefix_bits: u32) -> Option<usize> {
    let most = (1 << prefix_bits) - 1;
    let mut value = usize::from(*rest.split_off_first_mut()?) & most;
    if value < most {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *rest.split_off_first_mut()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

impl AsyncWrite for Mended {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn conversation(authority: &[u8]) -> Vec<u8> {
        let frame = |kind, flags, payload: &[u8]| {
            [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload]
                .concat()
        };
        let value = [&[0x7f, authority.len() as u8 - 0x7f], authority].concat();
        let by_name =
            [&b"\x83\x44\x02/%\x40\x0a:authority"[..], &value, b"\x40\x01a\x01%"].concat();
        let by_index = [&[0; 6][..], b"\x3f\x01\x01", &value].concat();
        let frames = [
            frame(HEADERS, 0, &by_name),
            frame(0, 0, b"\x41\x03a%b"),
            frame(HEADERS, PADDED | PRIORITY, &by_index),
            frame(HEADERS, PADDED, b""),
            frame(HEADERS, 0, b"\x41\x7f\xff\xff\xff\xff\xff"),
        ];
        [&[b'%'; PREFACE_BYTES][..], &frames.concat()].concat()
    }

    #[tokio::test]
    async fn only_the_authority_changes_however_the_bytes_arrive() {
        for piece_bytes in [1, 7, 4096] {
            let ((mut client, server), mut heard) = (tokio::io::duplex(piece_bytes), Vec::new());
            tokio::spawn(
                async move { client.write_all(&conversation(&b"a%2F.".repeat(30))).await },
            );
            Mended::new(server).read_to_end(&mut heard).await.unwrap();
            assert_eq!(heard, conversation(&b"ax2Fx".repeat(30)));
        }
    }
}
