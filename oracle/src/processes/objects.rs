//! What descriptors and mappings lead to. Each object is described once, where it is first met.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
};

use rustix::{event::PollFlags, pipe, termios};

use crate::{
    Facts, content,
    files::{Tree, reopening},
    sockets::Sockets,
    system::{Table, Task, ask, readiness},
};

const RESTORED_SHARED_MEMORY: &[u8] = b"/memfd:/dev/zero";

/// A device and an inode number.
type Identity = (u64, u64);

pub struct Objects<'a> {
    tree: &'a Tree,
    /// The subject under which each was first met.
    met: HashMap<Identity, String>,
    /// For each inode, a descriptor of each time that it was opened.
    openings: HashMap<Identity, Vec<(Task, i32, String)>>,
    sockets: Sockets,
    /// By number: whether its program's end takes no output, and whether that is for lack of room.
    terminals: HashMap<u32, (bool, bool)>,
}

impl<'a> Objects<'a> {
    pub fn new(init: i32, tree: &'a Tree) -> Self {
        Self {
            tree,
            met: HashMap::new(),
            openings: HashMap::new(),
            sockets: Sockets::new(init),
            terminals: HashMap::new(),
        }
    }

    pub fn finish(self, facts: &mut Facts) -> io::Result<()> {
        for (number, (is_blocked, is_full)) in self.terminals {
            facts.state(format!("terminal {number} paused"), is_blocked && !is_full);
        }
        self.sockets.describe(self.tree, facts)
    }

    /// An earlier descriptor that shares its position and flags with this one.
    pub fn sharer(&mut self, file: Identity, ours: (Task, i32), subject: &str) -> Option<String> {
        const KCMP_FILE: i32 = 0;
        let earlier = self.openings.entry(file).or_default();
        let sharer = earlier.iter().find(|(task, number, _)| {
            // SAFETY: the call takes no pointers.
            0 == unsafe {
                libc::syscall(libc::SYS_kcmp, task.0, ours.0.0, KCMP_FILE, *number, ours.1)
            }
        });
        let sharer = sharer.map(|(_, _, subject)| subject.clone());
        earlier.extend(sharer.is_none().then(|| (ours.0, ours.1, subject.to_owned())));
        sharer
    }

    /// A file, with all about it. An image would not fit a file that had changed.
    pub fn file(&mut self, handle: &File, subject: &str) -> io::Result<String> {
        let (file, link) = (handle.metadata()?, fs::read_link(reopening(handle))?);
        let link = link.as_os_str().as_bytes();
        if let Some(named) = self.tree.named(file.ino()).filter(|_| self.tree.has(&file)) {
            return Ok(named);
        }
        if file.file_type().is_char_device() {
            return Ok(format!("device {:x}; {}", file.rdev(), self.tree.ownership(&file)));
        }
        let is_in_memory = file.is_file() && file.nlink() == 0;
        if !self.tree.has(&file) && !is_in_memory && link.starts_with(b"/") {
            return Ok(link.escape_ascii().to_string());
        }
        // Each System V segment's inode number is its id, which another file in memory may have.
        let identity = (file.dev() ^ u64::from(link.starts_with(b"/SYSV")) << 63, file.ino());
        if let Some(first) = self.met.get(&identity) {
            return Ok(format!("that of {first}"));
        }
        self.met.insert(identity, subject.to_owned());
        if self.tree.has(&file) {
            return Ok(format!("deleted; {}", self.tree.describe(handle, &file)?));
        }
        let ownership = self.tree.ownership(&file);
        if !is_in_memory {
            return Ok(ownership);
        }
        let opened = File::open(reopening(handle))?;
        let content = content::of_file(&opened, file.len())?;
        let seals = rustix::fs::fcntl_get_seals(&opened).map_or(0, |seals| seals.bits());
        Ok(match link.starts_with(b"/memfd:") && !link.starts_with(RESTORED_SHARED_MEMORY) {
            true => format!("{}; {ownership}; seals {seals}; {content}", link.escape_ascii()),
            false => format!("shared memory; {content}"),
        })
    }

    /// What is behind a descriptor, with what waits in it.
    pub fn open(
        &mut self,
        holder: Task,
        copy: File,
        info: &Table,
        flags: i32,
        subject: &str,
    ) -> io::Result<String> {
        let (file, link) = (copy.metadata()?, fs::read_link(reopening(&copy))?);
        if let Some(kind) = link.to_str().and_then(|link| link.strip_prefix("anon_inode:")) {
            return Ok(format!("{kind}; {}", self.anonymous(holder, &copy, info)));
        }
        let (kind, described) = (file.file_type(), self.file(&copy, subject)?);
        if flags & libc::O_PATH != 0 {
            Ok(described)
        } else if kind.is_fifo() {
            Ok(format!("{described}; {}", pipe_content(&copy)?))
        } else if kind.is_char_device() && is_terminal(&file) {
            let described = format!("{described}; {}", terminal(&copy, info)?);
            if let Ok(number) = info.get("tty-index").parse() {
                self.terminals.entry(number).or_default().1 =
                    ask(&copy, libc::FIONREAD) >= Some(4095);
            } else {
                let is_blocked = readiness(&copy, PollFlags::OUT)?.is_empty();
                self.terminals.entry(rustix::fs::minor(file.rdev())).or_default().0 |= is_blocked;
            }
            Ok(described)
        } else if kind.is_socket() {
            self.sockets.add(copy, &file, info, subject);
            Ok("a socket".into())
        } else {
            Ok(described)
        }
    }

    /// An eventfd, a signalfd, a timerfd, a pidfd, or an epoll or inotify instance.
    fn anonymous(&self, holder: Task, copy: &File, info: &Table) -> String {
        let counters = ["eventfd-count", "eventfd-semaphore", "sigmask", "clockid", "it_interval"];
        let mut parts = Vec::new();
        for line in info.0.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            let inode = |word: &str| u64::from_str_radix(word.strip_prefix("ino:")?, 16).ok();
            match words[..] {
                // The number that it was added by may have been closed since.
                ["tfd:", _, _, events, _, data, _, file, ..] => {
                    let is_it = |number: &i32| {
                        let open = fs::metadata(holder.path(&format!("fd/{number}")));
                        open.is_ok_and(|open| Some(open.ino()) == inode(file))
                    };
                    let number = holder.entries("fd").unwrap_or_default().into_iter().find(is_it);
                    parts.push(format!("polls {number:?} for {events} with {data}"))
                }
                ["inotify", number, file, _, mask, ..] => {
                    let file = inode(file).and_then(|inode| self.tree.named(inode));
                    parts.push(format!("{number} {mask} on {}", file.unwrap_or_default()));
                }
                ["NSpid:", .., pid] => parts.push(format!("pid {pid}")),
                _ => {}
            }
        }
        parts.sort();
        parts.push(info.show(&counters));
        parts.extend(ask(copy, libc::FIONREAD).map(|bytes| format!("{bytes} bytes of events")));
        parts.join("; ")
    }
}

fn is_terminal(device: &Metadata) -> bool {
    matches!(rustix::fs::major(device.rdev()), 5 | 136)
}

/// What waits in one cannot be read without taking it, so only its length counts.
fn terminal(end: &File, info: &Table) -> io::Result<String> {
    // This also waits for what is on its way through the terminal's buffers.
    let ready = readiness(end, PollFlags::IN)?;
    let settings = format!("{:?}", termios::tcgetattr(end).ok());
    let size = termios::tcgetwinsize(end).ok().map(|size| (size.ws_row, size.ws_col));
    let [waiting, exclusive, packets, discipline] =
        [libc::FIONREAD, libc::TIOCGEXCL, libc::TIOCGPKT, libc::TIOCGETD].map(|it| ask(end, it));
    Ok(format!(
        "{}; settings {}; size {size:?}; waiting {waiting:?}; {ready:?}; exclusive {exclusive:?}; \
         packets {packets:?}; discipline {discipline:?}",
        info.show(&["tty-index"]),
        content::of_bytes(settings.as_bytes()),
    ))
}

fn pipe_content(end: &File) -> io::Result<String> {
    let is_named = fs::read_link(reopening(end))?.is_absolute();
    if !is_named && readiness(end, PollFlags::empty())?.contains(PollFlags::ERR) {
        return Ok("no reader".into());
    }
    let (capacity, mut bytes) = (pipe::fcntl_getpipe_size(end)?, Vec::new());
    if rustix::io::ioctl_fionread(end)? > 0 {
        let reader =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(reopening(end))?;
        let (mut copy, sink) = io::pipe()?;
        pipe::fcntl_setpipe_size(&sink, capacity)?;
        pipe::tee(reader, &sink, capacity, pipe::SpliceFlags::NONBLOCK)?;
        drop(sink);
        copy.read_to_end(&mut bytes)?;
    }
    Ok(format!("capacity {capacity}; holds {}", content::of_bytes(&bytes)))
}
