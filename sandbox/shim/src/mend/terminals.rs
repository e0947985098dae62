//! Carries what is waiting in each terminal across a dump, and into a restore.
//!
//! CRIU reads it out and writes it back through the terminal's own processing, which echoes it and
//! converts its line ends a second time, and drops what then does not fit. So the terminals are
//! emptied before CRIU sees them, and filled again with processing off.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    time::{Duration, Instant},
};

use prost::Message;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{OFlags, fcntl_getfl, fcntl_setfl},
    io::{Errno, ioctl_fionread},
    pty::{OpenptFlags, ioctl_tiocgptpeer},
    termios::{
        Action, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios,
        tcflow, tcgetattr, tcsetattr,
    },
};

use super::Descriptor;

/// In a process image.
const FILE: &str = "terminals";
/// What a reader's side holds. More than this waits in buffers behind it.
const READY_BYTES: usize = 4095;
/// Small writes fill those buffers up to their limit, and one large write may then pass it.
const SMALL_WRITE_BYTES: usize = 256;
const LARGE_WRITE_BYTES: usize = 3584;
const PATIENCE: Duration = Duration::from_secs(2);
/// The kernel keeps a typed end-of-file as this.
const END_MARK: u8 = 0;
const END_KEY: u8 = 4;
const QUOTE_KEY: u8 = 22;

#[derive(Message)]
pub struct Terminals {
    /// By their numbers in `/dev/pts`.
    #[prost(btree_map = "uint32, message", tag = "1")]
    waiting: BTreeMap<u32, Waiting>,
}

#[derive(Clone, PartialEq, Message)]
struct Waiting {
    #[prost(bytes, tag = "1")]
    output: Vec<u8>,
    /// It has been echoed and converted already.
    #[prost(bytes, tag = "2")]
    input: Vec<u8>,
    /// It has not.
    #[prost(bytes, tag = "3")]
    later_input: Vec<u8>,
    /// Every program has closed it.
    #[prost(bool, tag = "4")]
    hung_up: bool,
    /// Its output is paused, as by Ctrl-S.
    #[prost(bool, tag = "5")]
    paused: bool,
}

impl Terminals {
    /// Call [`Self::put_back`] afterwards, even if this fails.
    pub fn empty(&mut self, descriptors: &[Descriptor]) -> io::Result<()> {
        for (number, master) in masters(descriptors)? {
            let hung_up = ready(&master, PollFlags::empty())?.contains(PollFlags::HUP);
            let path = format!("/dev/pts/{number}");
            // One that was never opened holds nothing, and closing it would hang it up.
            if hung_up || descriptors.iter().any(|open| open.target.as_os_str() == &*path) {
                let waiting = self.waiting.entry(number).or_default();
                waiting.hung_up = hung_up;
                Terminal::open(&master)?.take(waiting)?;
            }
        }
        Ok(())
    }

    pub fn put_back(&self, descriptors: &[Descriptor]) -> io::Result<()> {
        let masters = masters(descriptors)?;
        let results = self.waiting.iter().map(|(number, waiting)| {
            Terminal::open(masters.get(number).ok_or(io::ErrorKind::NotFound)?)?.give(waiting)
        });
        // One that fails must not keep the rest empty.
        results.collect::<Vec<_>>().into_iter().collect()
    }

    pub fn save(&self, image: &Path) -> io::Result<()> {
        fs::write(image.join(FILE), self.encode_to_vec())
    }

    pub fn load(image: &Path) -> io::Result<Self> {
        Ok(Self::decode(&fs::read(image.join(FILE))?[..])?)
    }
}

fn masters(descriptors: &[Descriptor]) -> io::Result<BTreeMap<u32, File>> {
    let mut masters = BTreeMap::new();
    for descriptor in descriptors.iter().filter(|open| open.target.ends_with("pts/ptmx")) {
        let (master, mut number) = (descriptor.copy()?, 0_u32);
        if ioctl(&master, libc::TIOCGPTN, &mut number).is_ok() {
            masters.insert(number, master);
        }
    }
    Ok(masters)
}

/// A terminal whose settings go back to what they were when this is dropped.
struct Terminal<'a> {
    master: &'a File,
    slave: File,
    settings: Termios,
    flags: OFlags,
    /// In packet mode, each read of the master starts with a byte of status.
    packets: i32,
}

impl<'a> Terminal<'a> {
    fn open(master: &'a File) -> io::Result<Self> {
        let how = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = File::from(ioctl_tiocgptpeer(master, how)?);
        fcntl_setfl(&slave, OFlags::NONBLOCK)?;
        let (settings, flags, mut packets) = (tcgetattr(master)?, fcntl_getfl(master)?, 0);
        ioctl(master, libc::TIOCGPKT, &mut packets)?;
        let terminal = Self { master, slave, settings, flags, packets };
        fcntl_setfl(master, flags | OFlags::NONBLOCK)?;
        ioctl(master, libc::TIOCPKT, &mut 0_i32).map(|()| terminal)
    }

    fn take(&self, waiting: &mut Waiting) -> io::Result<()> {
        drain(self.master, &mut waiting.output)?;
        waiting.paused = !ready(&self.slave, PollFlags::OUT)?.contains(PollFlags::OUT);
        self.set(&self.plain())?;
        let converted = ioctl_fionread(&self.slave)? as usize;
        drain(&self.slave, &mut waiting.input)?;
        waiting.later_input = waiting.input.split_off(converted.min(waiting.input.len()));
        Ok(())
    }

    fn give(&self, waiting: &Waiting) -> io::Result<()> {
        let by_lines = self.settings.local_modes.contains(LocalModes::ICANON);
        let mut plain = self.plain();
        if by_lines {
            plain.local_modes |= LocalModes::ICANON | LocalModes::IEXTEN;
            plain.special_codes[SpecialCodeIndex::VEOF] = END_KEY;
            plain.special_codes[SpecialCodeIndex::VLNEXT] = QUOTE_KEY;
        }
        self.set(&plain)?;
        for &byte in &waiting.input {
            match byte {
                END_MARK if by_lines => insert(&self.slave, &[END_KEY]),
                _ if by_lines && byte != b'\n' => insert(&self.slave, &[QUOTE_KEY, byte]),
                _ => insert(&self.slave, &[byte]),
            }?;
        }
        if waiting.paused {
            tcflow(&self.slave, Action::OOff).and_then(|()| tcflow(&self.slave, Action::OOn))?;
        }
        let (ready, behind) = waiting.output.split_at(READY_BYTES.min(waiting.output.len()));
        insert(self.master, ready)?;
        fill(&self.slave, behind)?;

        self.set(&self.settings)?;
        match (waiting.paused, self.settings.input_modes.contains(InputModes::IXON)) {
            (false, _) => {}
            (true, false) => tcflow(&self.slave, Action::OOff)?,
            (true, true) => {
                insert(&self.slave, &[self.settings.special_codes[SpecialCodeIndex::VSTOP]])?
            }
        }
        fill(self.master, &waiting.later_input)
    }

    /// Its settings with no processing, either way.
    fn plain(&self) -> Termios {
        let mut plain = self.settings.clone();
        (plain.input_modes, plain.output_modes, plain.local_modes) =
            (InputModes::empty(), OutputModes::empty(), LocalModes::empty());
        plain
    }

    fn set(&self, settings: &Termios) -> io::Result<()> {
        Ok(tcsetattr(self.master, OptionalActions::Now, settings)?)
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        // None can fail on a terminal that took the changes.
        let _ = self.set(&self.settings);
        let _ = ioctl(self.master, libc::TIOCPKT, &mut self.packets);
        let _ = fcntl_setfl(self.master, self.flags);
    }
}

fn drain(end: &File, into: &mut Vec<u8>) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        // A read may find nothing while more is on its way from the buffers. A poll waits for that.
        ready(end, PollFlags::IN)?;
        match rustix::io::read(end, &mut buffer) {
            Ok(0) | Err(Errno::AGAIN) => return Ok(()),
            read => into.extend(&buffer[..read?]),
        }
    }
}

/// Hands bytes to this end's own reader, before it returns.
fn insert(end: &File, bytes: &[u8]) -> io::Result<()> {
    bytes.iter().try_for_each(|byte| ioctl(end, libc::TIOCSTI, &mut { *byte }))
}

fn fill(end: &File, mut bytes: &[u8]) -> io::Result<()> {
    let start = Instant::now();
    while !bytes.is_empty() {
        let length = if bytes.len() > LARGE_WRITE_BYTES { SMALL_WRITE_BYTES } else { bytes.len() };
        match rustix::io::write(end, &bytes[..length]) {
            // The kernel frees the buffers that were read a moment later.
            Err(Errno::AGAIN) if start.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_micros(200))
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

fn ready(end: &File, wanted: PollFlags) -> io::Result<PollFlags> {
    let mut polled = [PollFd::new(end, wanted)];
    rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))?;
    Ok(polled[0].revents())
}

fn ioctl<T>(end: impl AsFd, request: libc::Ioctl, value: &mut T) -> io::Result<()> {
    // SAFETY: each request in this file reads or writes one value, of the type that it is given.
    match unsafe { libc::ioctl(end.as_fd().as_raw_fd(), request, value as *mut T) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
