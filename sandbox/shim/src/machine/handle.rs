//! Reaches a running Firecracker, and its guest, through its working directory.
//!
//! Neither is trusted. No link there is followed, and every answer has a size and a deadline.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags},
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use turnpoint_model::excerpt;
use turnpoint_wire::{
    frame::{self, Message},
    machine::{AGENT_PORT, Answer, Order},
};

pub const API: &str = "api.sock";
pub const VSOCK: &str = "vsock.sock";
/// It covers a whole snapshot of a large guest.
const API_PATIENCE: Duration = Duration::from_secs(600);
const MAX_TEXT_BYTES: usize = 16 << 10;

pub struct Machine(File);

/// A connection that fails once its time is up, however slowly the other end keeps talking.
struct Timed(UnixStream, Instant);

impl Machine {
    pub fn of_process(pid: u32) -> io::Result<Self> {
        Self::in_folder(Path::new(&format!("/proc/{pid}/cwd")))
    }

    pub(super) fn in_folder(path: &Path) -> io::Result<Self> {
        fs::File::open(path).map(Self)
    }

    pub fn api(&self, method: &str, path: &str, body: &Value) -> io::Result<()> {
        self.request(method, path, &body.to_string()).map(drop)
    }

    fn request(&self, method: &str, path: &str, body: &str) -> io::Result<Value> {
        let mut api = self.connect(API, Instant::now() + API_PATIENCE)?;
        let length = body.len();
        api.0.write_all(
            format!("{method} {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}")
                .as_bytes(),
        )?;
        let head = api.text_until("\r\n\r\n")?;
        let length =
            head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut said = vec![0; length.unwrap_or(0).min(MAX_TEXT_BYTES)];
        api.read_exact(&mut said)?;
        let answer = serde_json::from_slice::<Value>(&said).unwrap_or_default();
        if head.starts_with("HTTP/1.1 2") {
            return Ok(answer);
        }
        let why = answer["fault_message"].as_str().map_or(&said[..], str::as_bytes);
        Err(io::Error::other(format!("Firecracker says: {}", excerpt(why, 600))))
    }

    /// Firecracker 1.16 passes nothing to a resumed guest until that has seen its vsock reset, which only
    /// a snapshot does. So every resume needs a pause and a snapshot of its own.
    pub fn set_paused(&self, is_paused: bool) -> io::Result<()> {
        self.api("PATCH", "/vm", &json!({"state": if is_paused { "Paused" } else { "Resumed" }}))
    }

    /// Resumes it if it is paused. `is_abandoned` says that there may have been no snapshot.
    pub(super) fn let_run(&self, is_abandoned: bool) -> io::Result<()> {
        if self.request("GET", "/", "")?["state"] != "Paused" {
            return Ok(());
        }
        if is_abandoned {
            // This fails after the reset, and before any page has been marked clean.
            let nowhere = json!({"snapshot_path": ".", "mem_file_path": "."});
            let _ = self.api("PUT", "/snapshot/create", &nowhere);
        }
        self.set_paused(false)
    }

    /// The outer error is for a guest that gave no answer, and the inner one is the guest's own.
    pub fn ask<T: Message>(
        &self,
        order: &Order<impl Serialize + DeserializeOwned>,
        deadline: Instant,
    ) -> io::Result<Result<T, String>> {
        let mut agent = Timed(self.call(AGENT_PORT, deadline)?, deadline);
        frame::write(&agent.0, order)?;
        let Answer(answer) = frame::read::<Answer<T>>(&mut agent)?;
        Ok(answer.map_err(|why| excerpt(why.as_bytes(), 600)))
    }

    /// Connects to one of the guest's vsock ports.
    pub(super) fn call(&self, port: u32, deadline: Instant) -> io::Result<UnixStream> {
        let mut guest = self.connect(VSOCK, deadline)?;
        guest.0.write_all(format!("CONNECT {port}\n").as_bytes())?;
        match guest.text_until("\n")?.starts_with("OK ") {
            true => Ok(guest.0),
            false => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// A regular file, which is made if the flags say so.
    pub fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        self.open_as(name, flags | OFlags::NONBLOCK, FileType::RegularFile)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    pub(super) fn is_listening(&self) -> bool {
        self.connect(API, Instant::now() + API_PATIENCE).is_ok()
    }

    fn open_as(&self, name: &str, flags: OFlags, kind: FileType) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?;
        match FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode) == kind {
            true => Ok(file.into()),
            false => {
                Err(io::Error::other(format!("Firecracker's {name} is not what it should be")))
            }
        }
    }

    fn connect(&self, name: &str, deadline: Instant) -> io::Result<Timed> {
        let path = self.open_as(name, OFlags::PATH, FileType::Socket)?;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // It bounds the connection too.
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(left_until(deadline)?))?;
        net::connect(
            &socket,
            &SocketAddrUnix::new(format!("/proc/self/fd/{}", path.as_raw_fd()))?,
        )?;
        Ok(Timed(socket.into(), deadline))
    }
}

impl Timed {
    /// It reads nothing past the ending.
    fn text_until(&mut self, ending: &str) -> io::Result<String> {
        let (mut text, mut byte) = (Vec::new(), [0]);
        while !text.ends_with(ending.as_bytes()) {
            if text.len() == MAX_TEXT_BYTES {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.read_exact(&mut byte)?;
            text.extend(byte);
        }
        Ok(String::from_utf8_lossy(&text).into())
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(left_until(self.1)?))?;
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

fn left_until(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::{fs::symlink, net::UnixListener};

    use super::*;

    /// What comes of a question to a guest that says this, and then keeps the line open.
    fn answer(said: &[u8], patience: Duration) -> io::Result<Result<bool, String>> {
        let folder = tempfile::tempdir().unwrap();
        let (listener, said) =
            (UnixListener::bind(folder.path().join(VSOCK)).unwrap(), said.to_vec());
        std::thread::spawn(move || {
            let (mut host, _) = listener.accept()?;
            host.write_all(&said).and_then(|()| io::copy(&mut host, &mut io::sink()))
        });
        Machine::in_folder(folder.path())?.ask(&Order::<()>::Release, Instant::now() + patience)
    }

    #[test]
    fn a_guests_answer_has_a_size_and_a_deadline_and_is_safe_to_show() {
        let (long, short) = (Duration::from_secs(120), Duration::from_millis(50));
        let says = |it: Result<bool, String>| {
            [b"OK 7\n".to_vec(), frame::encode(&Answer(it)).unwrap()].concat()
        };
        assert_eq!(answer(&says(Ok(true)), long).unwrap(), Ok(true));
        assert_eq!(answer(&says(Err("\x1b[2J".into())), long).unwrap(), Err(r"\u{1b}[2J".into()));
        for (said, patience, expected) in [
            (&b""[..], short, io::ErrorKind::TimedOut),
            (b"OK 7\n\x02\0\0\0\0", short, io::ErrorKind::TimedOut),
            (b"OK 7\n\0\0\0\x10", long, io::ErrorKind::InvalidData),
            (&[b'O'; 2 * MAX_TEXT_BYTES], long, io::ErrorKind::InvalidData),
        ] {
            assert_eq!(answer(said, patience).unwrap_err().kind(), expected);
        }
    }

    #[test]
    fn no_link_in_firecrackers_folder_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let _listener = UnixListener::bind(folder.path().join("other.sock")).unwrap();
        fs::write(folder.path().join("other"), "").unwrap();
        symlink("other.sock", folder.path().join(API)).unwrap();
        symlink("other", folder.path().join("file")).unwrap();
        let machine = Machine::in_folder(folder.path()).unwrap();
        assert!(!machine.is_listening());
        assert!(machine.open("file", OFlags::RDONLY).is_err());
        assert!(machine.open("other", OFlags::RDONLY).is_ok());
    }
}
