//! A message on the wire is its length, as four little-endian bytes, then its postcard encoding.

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

const HEADER_BYTES: usize = 4;

pub trait Message: Serialize + DeserializeOwned {
    /// A longer one is refused before any of it is read.
    const MAX_BYTES: usize = u32::MAX as usize;
}

pub fn encode<M: Message>(message: &M) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_BYTES]).map_err(invalid)?;
    let length = checked::<M>(frame.len() - HEADER_BYTES)? as u32;
    frame[..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub fn write<M: Message>(mut to: impl Write, message: &M) -> io::Result<()> {
    to.write_all(&encode(message)?)
}

pub fn read<M: Message>(mut from: impl Read) -> io::Result<M> {
    let mut header = [0; HEADER_BYTES];
    from.read_exact(&mut header)?;
    let mut body = body_for::<M>(header)?;
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(invalid)
}

#[cfg(feature = "tokio")]
pub async fn send<M: Message>(
    to: &mut (impl tokio::io::AsyncWrite + Unpin),
    message: &M,
) -> io::Result<()> {
    tokio::io::AsyncWriteExt::write_all(to, &encode(message)?).await
}

/// Not safe to cancel: a message that was half read is lost.
#[cfg(feature = "tokio")]
pub async fn receive<M: Message>(from: &mut (impl tokio::io::AsyncRead + Unpin)) -> io::Result<M> {
    use tokio::io::AsyncReadExt;

    let mut header = [0; HEADER_BYTES];
    from.read_exact(&mut header).await?;
    let mut body = body_for::<M>(header)?;
    from.read_exact(&mut body).await?;
    postcard::from_bytes(&body).map_err(invalid)
}

fn body_for<M: Message>(header: [u8; HEADER_BYTES]) -> io::Result<Vec<u8>> {
    Ok(vec![0; checked::<M>(u32::from_le_bytes(header) as usize)?])
}

fn checked<M: Message>(length: usize) -> io::Result<usize> {
    if length > M::MAX_BYTES {
        return Err(invalid(format!("a message of {length} bytes is over {}", M::MAX_BYTES)));
    }
    Ok(length)
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::init::{FromInit, Stream};

    /// Every stored process image holds an init that speaks these bytes.
    #[test]
    fn the_encoding_is_fixed() {
        let data = b"hi".to_vec().into();
        let message = FromInit::Output { command: 300, stream: Stream::Stderr, data };
        let frame = encode(&message).unwrap();
        assert_eq!(frame, [7, 0, 0, 0, 1, 0xac, 2, 1, 2, b'h', b'i']);
        assert_eq!(read::<FromInit>(&frame[..]).unwrap(), message);
    }

    #[test]
    fn a_sandbox_cannot_make_its_reader_allocate() {
        let error = read::<FromInit>(&[0xff; 4][..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
