//! What is behind a process's descriptors. Any command can open a survivor's pipes, terminals and
//! deleted files through `/proc`, and change them while it sleeps.

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::{FileExt, FileTypeExt, MetadataExt},
    },
};

use blake3::Hasher;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::ioctl_fionread,
    pipe::{self, SpliceFlags},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
    termios,
};
use turnpoint_model::Inode;

use super::{Depth, Site, Survey, procfs};

/// A larger file in memory is opaque.
const MAX_HASHED_BYTES: u64 = 1 << 20;
const TERMINAL_BUFFER_BYTES: i32 = 4095;
/// Opens the file that a Unix socket is bound to, wherever it has been moved.
const SIOCUNIXFILE: libc::Ioctl = 0x89e0;
/// The majors of `/dev/tty` and `/dev/ptmx`, and of `/dev/pts/*`.
const TERMINAL_MAJORS: [u32; 2] = [5, 136];

impl Survey {
    pub(super) fn visit_descriptors(
        &mut self,
        pid: u32,
        inner_pid: u32,
        site: &Site,
        depth: Depth,
        hasher: &mut Hasher,
    ) -> io::Result<()> {
        let process = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
        let process = pidfd_open(process, PidfdFlags::empty())?;
        for fd in procfs::numbered_entries(pid, "fd")? {
            // A copy of the descriptor, since opening the file again could wake someone.
            let copy = File::from(pidfd_getfd(&process, fd as i32, PidfdGetfdFlags::empty())?);
            let file = copy.metadata()?;
            let info = || procfs::read(pid, &format!("fdinfo/{fd}"));
            let (kind, in_tree) = (file.file_type(), file.dev() == site.tree);
            if in_tree {
                self.hold(file.ino(), false);
                self.unnamed.extend((file.nlink() == 0).then_some(Inode(file.ino())));
            }
            if !in_tree || file.nlink() == 0 {
                hash(hasher, [fd, file.mode(), file.uid(), file.gid()].map(u64::from));
            }

            if kind.is_fifo() {
                let is_hashed = hash_pipe(&copy, hasher).is_ok();
                *self.pipes.entry((file.dev(), file.ino())).or_default() |= is_hashed;
            } else if kind.is_socket() && !in_tree {
                hash(hasher, ioctl_fionread(&copy).into_iter().chain(readiness(&copy)));
                if depth == Depth::Whole {
                    self.sockets.insert(file.ino(), inner_pid);
                    self.visit_socket(&copy, &info()?, site);
                }
            } else if kind.is_char_device()
                && TERMINAL_MAJORS.contains(&rustix::fs::major(file.rdev()))
            {
                self.opaque |= !hash_terminal(&copy, hasher);
            } else if kind.is_file() && file.nlink() == 0 {
                self.opaque |= hash_unnamed(&copy, &file, in_tree, hasher).is_err();
            } else if !in_tree && !kind.is_char_device() {
                // Reading a file is enough to queue an inotify event.
                hash(hasher, ioctl_fionread(&copy));
                let info = if depth == Depth::Whole { info()? } else { String::new() };
                for (device, inode) in info.lines().filter_map(procfs::watched_file) {
                    // An image has a watch by its path, and a move in a shared folder goes unseen.
                    self.opaque |= !site.shares.is_empty();
                    if device == site.filesystem || site.restartable.is_none() {
                        self.hold(inode, true);
                    }
                }
            }
        }
        Ok(())
    }

    fn visit_socket(&mut self, socket: &File, info: &str, site: &Site) {
        if rustix::net::sockopt::socket_domain(socket) != Ok(rustix::net::AddressFamily::UNIX) {
            return;
        }
        if procfs::last_number(info, "scm_fds:").unwrap_or(0) > 0 {
            (self.holds_unknown, self.opaque) = (true, true);
        }
        // SAFETY: this ioctl takes no argument, and returns a new descriptor.
        let bound = match unsafe { libc::ioctl(socket.as_raw_fd(), SIOCUNIXFILE) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: nothing else owns it.
            fd => unsafe { File::from_raw_fd(fd) }.metadata(),
        };
        match bound {
            Ok(file) if file.dev() == site.tree => {
                self.hold(file.ino(), false);
                self.bound.extend((file.nlink() > 0).then_some(Inode(file.ino())));
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => self.holds_unknown = true,
            _ => {}
        }
    }
}

fn hash(hasher: &mut Hasher, values: impl IntoIterator<Item = u64>) {
    for value in values {
        hasher.update(&value.to_le_bytes());
    }
}

/// Fails if there is content that cannot be copied, as at a pipe's writing end.
fn hash_pipe(end: &File, hasher: &mut Hasher) -> io::Result<()> {
    let (waiting, capacity) = (ioctl_fionread(end)?, pipe::fcntl_getpipe_size(end)?);
    hash(hasher, [waiting, capacity as u64]);
    if waiting > 0 {
        let (reader, writer) = io::pipe()?;
        pipe::fcntl_setpipe_size(&writer, capacity)?;
        if pipe::tee(end, &writer, capacity, SpliceFlags::NONBLOCK)? as u64 != waiting {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        hasher.update_reader(reader.take(waiting))?;
    }
    Ok(())
}

/// A terminal that has hung up answers none of these, which is a state too. Returns false if so much
/// waits in it that more could be behind that, uncounted.
fn hash_terminal(terminal: &File, hasher: &mut Hasher) -> bool {
    // This comes first, since it waits for what is on its way through the terminal's buffers.
    hash(hasher, readiness(terminal));
    let (settings, size) = (termios::tcgetattr(terminal), termios::tcgetwinsize(terminal));
    let answers = [libc::FIONREAD, libc::TIOCGEXCL, libc::TIOCGETD].map(|request| {
        let mut value = 0;
        // SAFETY: each of these requests stores one `int`.
        unsafe { libc::ioctl(terminal.as_raw_fd(), request, &mut value) };
        value
    });
    hasher.update(format!("{settings:?} {size:?} {answers:?}").as_bytes());
    answers[0] < TERMINAL_BUFFER_BYTES
}

fn readiness(file: &File) -> Option<u64> {
    let mut polled = [PollFd::new(file, PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP)];
    poll(&mut polled, Some(&Timespec::default())).ok().map(|_| polled[0].revents().bits().into())
}

/// In the tree, every write moves the change time. In memory, a store through a mapping does not.
fn hash_unnamed(
    file: &File,
    metadata: &Metadata,
    in_tree: bool,
    hasher: &mut Hasher,
) -> io::Result<()> {
    hash(hasher, [metadata.len(), metadata.ctime() as u64, metadata.ctime_nsec() as u64]);
    if !in_tree {
        if metadata.len() > MAX_HASHED_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut content = vec![0; metadata.len() as usize];
        file.read_exact_at(&mut content, 0)?;
        hasher
            .update(&content)
            .update(format!("{:?}", rustix::fs::fcntl_get_seals(file)).as_bytes());
    }
    Ok(())
}
