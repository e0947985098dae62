//! Reads one HTTP request.

use std::io::{self, BufRead, Read, Write};

use turnpoint_wire::relay::{MAX_BODY_BYTES, MAX_HEAD_BYTES, MAX_HEADERS};

/// Returns its head as it came, and its body with no chunks.
pub fn read(from: &mut impl BufRead, mut to: impl Write) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let head = lines_to_a_blank_one(from)?;
    let (mut headers, mut body) = ([httparse::EMPTY_HEADER; MAX_HEADERS], Vec::new());
    let mut request = httparse::Request::new(&mut headers);
    request.parse(&head).map_err(io::Error::other)?;
    let header = |name: &str| {
        let found = request.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name))?;
        Some(String::from_utf8_lossy(found.value))
    };
    if header("expect").is_some() {
        to.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    if header("transfer-encoding").is_none() {
        let length = header("content-length").map_or(Ok(0), |it| it.trim().parse());
        return more(from, length.map_err(io::Error::other)?, &mut body).map(|()| (head, body));
    }
    loop {
        match httparse::parse_chunk_size(&line(from)?) {
            Ok(httparse::Status::Complete((_, 0))) => {
                return lines_to_a_blank_one(from).map(|_| (head, body));
            }
            Ok(httparse::Status::Complete((_, length))) => more(from, length, &mut body)?,
            _ => return Err(io::Error::other("a chunk has no size")),
        }
        line(from)?;
    }
}

pub fn refuse(mut to: impl Write, why: &io::Error) -> io::Result<()> {
    let words = format!("turnpoint: cannot read the request: {why}\n");
    let head =
        format!("HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: {}", words.len());
    to.write_all(format!("{head}\r\n\r\n{words}").as_bytes())
}

fn more(from: &mut impl Read, length: u64, body: &mut Vec<u8>) -> io::Result<()> {
    if length > (MAX_BODY_BYTES - body.len()) as u64 {
        return Err(io::Error::other("its body is over 64 MiB"));
    }
    let start = body.len();
    body.resize(start + length as usize, 0);
    from.read_exact(&mut body[start..])
}

fn line(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(MAX_HEAD_BYTES as u64).read_until(b'\n', &mut line)?;
    if line.ends_with(b"\n") {
        Ok(line)
    } else {
        Err(io::Error::other("it is cut short, or its head is over 64 KiB"))
    }
}

fn lines_to_a_blank_one(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut from, mut lines) = (from.take(MAX_HEAD_BYTES as u64), Vec::new());
    loop {
        let line = line(&mut from)?;
        lines.extend(&line);
        if line.trim_ascii().is_empty() {
            return Ok(lines);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_read_by_its_length_or_its_chunks_within_a_limit() {
        for (rest, expected) in [
            ("\r\nnext", Ok("")),
            ("Content-Length: 2\r\n\r\nabc", Ok("ab")),
            ("transfer-encoding: chunked\r\n\r\n1\r\na\r\n2;x\r\nbc\r\n0\r\n\r\n", Ok("abc")),
            ("content-length: 99999999999\r\n\r\n", Err("over 64 MiB")),
            ("transfer-encoding: chunked\r\n\r\nz\r\n", Err("no size")),
            ("host: a", Err("cut short")),
        ] {
            match (read(&mut format!("POST / HTTP/1.1\r\n{rest}").as_bytes(), io::sink()), expected)
            {
                (Ok((_, body)), Ok(expected)) => assert_eq!(body, expected.as_bytes()),
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (got, _) => panic!("{rest:?} gave {got:?}"),
            }
        }
    }
}
