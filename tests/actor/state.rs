//! What a process holds, and how a number chooses among things.

use std::{
    fs::{self, File, Metadata},
    io::{self, Result},
    os::{fd::OwnedFd, unix::fs::OpenOptionsExt},
    path::PathBuf,
};

const MAX_HELD: usize = 10;

pub type Action = fn(&mut State, usize, usize) -> Result<()>;

#[derive(Default)]
pub struct State {
    pub files: Vec<File>,
    /// Their addresses. Each has [`MAPPING_BYTES`].
    pub mappings: Vec<usize>,
    pub heap: Vec<Vec<u8>>,
}

pub const MAPPING_BYTES: usize = 8192;

impl State {
    pub fn hold(&mut self, file: impl Into<OwnedFd>) -> Result<()> {
        let file = File::from(file.into());
        // This fails on a descriptor that only names a file, which cannot block anyway.
        let _ = rustix::io::ioctl_fionbio(&file, true);
        self.files.push(file);
        self.files.drain(..self.files.len().saturating_sub(MAX_HELD));
        Ok(())
    }

    pub fn file(&self, number: usize) -> Result<&File> {
        choose(&self.files, number)
    }

    pub fn regular_file(&self, number: usize) -> Result<&File> {
        choose(self.files.iter().filter(|it| it.metadata().is_ok_and(|it| it.is_file())), number)
    }
}

pub fn choose<T>(things: impl IntoIterator<Item = T>, number: usize) -> Result<T> {
    let mut things = Vec::from_iter(things);
    let index = number.checked_rem(things.len()).ok_or(io::ErrorKind::NotFound)?;
    Ok(things.swap_remove(index))
}

pub fn one_of<T: Copy, const N: usize>(things: [T; N], number: usize) -> T {
    things[number % N]
}

/// From a few bytes, which btrfs keeps in the inode, to several pages.
pub fn data(number: usize) -> Vec<u8> {
    let length = one_of([1, 7, 7, 300, 4096, 9000], number);
    (0..length).map(|index| b'a' + ((number + index) % 26) as u8).collect()
}

/// A path that may be free or taken.
pub fn place(number: usize) -> Result<PathBuf> {
    let mut directories = entries(Metadata::is_dir);
    directories.retain(|path| path.iter().count() < 6);
    directories.extend(["/w", "/w", "/dev/shm"].map(PathBuf::from));
    Ok(choose(directories, number / 6)?.join(one_of(["a", "b", "c", "d", "e f", "ü\n"], number)))
}

pub fn existing(number: usize) -> Result<PathBuf> {
    choose(entries(|_| true), number)
}

pub fn regular(number: usize) -> Result<PathBuf> {
    choose(entries(Metadata::is_file), number)
}

pub fn entries(is_wanted: fn(&Metadata) -> bool) -> Vec<PathBuf> {
    let (mut found, mut unread) = (Vec::new(), ["/w", "/dev/shm"].map(PathBuf::from).to_vec());
    while let Some(directory) = unread.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            unread.extend(metadata.is_dir().then(|| entry.path()));
            found.extend(is_wanted(&metadata).then(|| entry.path()));
        }
    }
    found.sort();
    found
}

/// For reading and writing, unless `flags` has `O_PATH`.
pub fn open_file(path: impl Into<PathBuf>, flags: i32) -> Result<File> {
    let flags = flags | libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options().read(true).write(true).custom_flags(flags).open(path.into())
}

/// A raw system call. The actor exists to do odd things to itself, and has nothing to keep safe.
#[macro_export]
macro_rules! call {
    ($name:ident $(, $argument:expr)* $(,)?) => {{
        let mut all = [0usize; 6];
        all.iter_mut().zip([$($argument as usize),*] as [usize; _]).for_each(|(to, it)| *to = it);
        $crate::state::raw_call(libc::$name, all)
    }};
}

pub fn raw_call(number: i64, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize> {
    // SAFETY: each caller passes what its call expects, and addresses of values that outlive it.
    match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value as usize),
    }
}

pub fn own(descriptor: usize) -> OwnedFd {
    // SAFETY: it is called only on one that the kernel has just made.
    unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor as i32) }
}

/// Runs `work` in a child, which then exits. Returns the child's pid.
pub fn in_child(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    // SAFETY: the actor's other threads only sleep, so they hold no lock.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => call!(SYS_exit_group, work().is_err()),
        pid => Ok(pid as usize),
    }
}

/// Fails if the child did.
pub fn reap(pid: usize) -> Result<()> {
    let mut status = 0i32;
    call!(SYS_wait4, pid, &raw mut status)?;
    if status == 0 { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
}
