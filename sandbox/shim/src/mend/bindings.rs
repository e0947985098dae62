//! Unix sockets that are bound to files.
//!
//! CRIU binds each again at the name that it was first given, and removes any socket's file that is
//! there. So one whose file has moved is given its new path as its name, and one that has no file is
//! kept away from a path that is taken.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::{
            ffi::{OsStrExt, OsStringExt},
            fs::MetadataExt,
        },
    },
    path::Path,
};

use prost::Message;
use rustix::net::{SocketAddrUnix, SocketType, getsockname, sockopt};
use serde::{Deserialize, Serialize};
use turnpoint_wire::shim::Share;

use super::{Descriptor, remap::Lost, shared};
use crate::criu::describe_process;

/// Opens the file that a socket is bound to, wherever it is now.
const SIOCUNIXFILE: libc::Ioctl = 0x89e0;
const MAX_NAME_BYTES: usize = 107;
const ESTABLISHED: u32 = 1;

/// The path of each that has moved, by its inode number at the dump.
#[derive(Default, Serialize, Deserialize)]
pub struct Bindings(BTreeMap<u32, Vec<u8>>);

/// All the fields of an entry that is for a Unix socket.
#[derive(Message)]
struct FileEntry {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(uint32, required, tag = "2")]
    id: u32,
    #[prost(bytes, tag = "16")]
    details: Vec<u8>,
}

#[derive(Message)]
struct Details {
    #[prost(uint32, tag = "2")]
    inode: u32,
    #[prost(int32, tag = "3")]
    kind: i32,
    #[prost(uint32, tag = "4")]
    state: u32,
    #[prost(bytes, optional, tag = "11")]
    name: Option<Vec<u8>>,
    /// What a relative name is relative to.
    #[prost(bytes, tag = "14")]
    directory: Vec<u8>,
    #[prost(bool, optional, tag = "15")]
    deleted: Option<bool>,
}

impl Bindings {
    /// The inner error says why one could not be bound again.
    pub fn read(descriptors: &[Descriptor], shares: &[Share]) -> io::Result<Result<Self, String>> {
        let mut moved = BTreeMap::new();
        for open in Descriptor::sockets(descriptors) {
            let socket = open.copy()?;
            let name = getsockname(&socket).and_then(SocketAddrUnix::try_from).ok();
            let Some(name) = name.as_ref().and_then(|name| name.path_bytes()) else { continue };
            let is_bound = sockopt::socket_acceptconn(&socket)?
                || sockopt::socket_type(&socket)? == SocketType::DGRAM
                || rustix::net::getpeername(&socket).is_err();
            // SAFETY: this ioctl takes no argument, and returns a new descriptor.
            let file = match unsafe { libc::ioctl(socket.as_raw_fd(), SIOCUNIXFILE) } {
                -1 => return Err(io::Error::last_os_error()),
                // SAFETY: nothing else owns it.
                fd => unsafe { File::from_raw_fd(fd) },
            };
            let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            // Binding it again would replace a file of the host's.
            if is_bound && shared::locate(shares, &path).is_some() {
                let process = describe_process(open.pid).unwrap_or_default();
                return Ok(Err(format!("{process} has a Unix socket in a shared folder")));
            }
            let (path, links) = (path.into_os_string().into_vec(), file.metadata()?.nlink());
            if !is_bound || links == 0 {
                continue;
            }
            let has_moved = name.starts_with(b"/") && path != name;
            let is_open = descriptors.iter().any(|open| open.target.as_os_str().as_bytes() == path);
            if links > 1
                || is_open
                || path.ends_with(b" (deleted)")
                || has_moved && path.len() > MAX_NAME_BYTES
            {
                let process = describe_process(open.pid).unwrap_or_default();
                return Ok(Err(format!(
                    "{process} has a Unix socket whose file was hard-linked, opened, or moved to a long path"
                )));
            }
            if has_moved {
                moved.insert(socket.metadata()?.ino() as u32, path);
            }
        }
        Ok(Ok(Self(moved)))
    }

    /// What to put in place of an entry of the image's list of files, if anything.
    pub fn fit(&self, entry: &[u8], tree: &Path, lost: &Lost) -> io::Result<Option<Vec<u8>>> {
        let mut entry = FileEntry::decode(entry)?;
        let old = Details::decode(&entry.details[..])?;
        let Some(name) = old.name.as_ref().filter(|name| name.first().is_some_and(|&it| it != 0))
        else {
            return Ok(None);
        };
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        let path = Path::new(OsStr::from_bytes(&old.directory)).join(OsStr::from_bytes(name));
        let (mut new, is_relative) = (Details::default(), !old.directory.is_empty());
        if old.state == ESTABLISHED && old.kind != libc::SOCK_DGRAM {
            // A connection only repeats its listener's name, and comes back with none anyway.
            (new.name, new.deleted) = (Some(Vec::new()), Some(false));
        } else if let Some(path) = self.0.get(&old.inode) {
            new.name = Some([path, &b"\0"[..]].concat());
        } else if old.deleted == Some(true) && (is_relative || !lost.leaves_free(tree, &path)) {
            new.name = Some(format!("/.turnpoint-deleted-{}\0", entry.id).into_bytes());
        } else {
            return Ok(None);
        }
        // CRIU would enter the old directory, which may be gone by now.
        new.directory.extend(is_relative.then_some(b'/'));
        // Of two values for a field, the later one counts.
        new.encode(&mut entry.details)?;
        Ok(Some(entry.encode_to_vec()))
    }
}
