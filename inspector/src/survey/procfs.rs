//! Reads and parses `/proc`. A process chooses its own name, so no parser trusts that part.

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    str::FromStr,
};

use rustix::fs::{Mode, OFlags};

pub fn read(pid: u32, name: &str) -> io::Result<String> {
    read_again(&File::open(format!("/proc/{pid}/{name}"))?)
}

/// One task's folder, which saves finding it again for each file.
pub struct Folder(OwnedFd);

impl Folder {
    pub fn of(task: u32) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::open(format!("/proc/{task}"), flags, Mode::empty())?))
    }

    /// As [`read_whole`].
    pub fn read(&self, name: &str) -> io::Result<String> {
        read_whole(&rustix::fs::openat(&self.0, name, OFlags::CLOEXEC, Mode::empty())?.into())
    }
}

/// For a file that the kernel writes in one piece, so that a short read is the last.
pub fn read_whole(file: &File) -> io::Result<String> {
    let mut piece = [0; 4096];
    match file.read_at(&mut piece, 0)? {
        length if length < piece.len() => Ok(String::from_utf8_lossy(&piece[..length]).into()),
        _ => read_again(file),
    }
}

/// From its start. `fs::read` takes several more calls for a file that does not tell its size.
pub fn read_again(file: &File) -> io::Result<String> {
    let (mut bytes, mut piece) = (Vec::new(), [0; 4096]);
    while let length @ 1.. = file.read_at(&mut piece, bytes.len() as u64)? {
        bytes.extend(&piece[..length]);
    }
    Ok(String::from_utf8(bytes).unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()))
}

pub fn numbers(text: &str) -> impl Iterator<Item = u32> {
    text.lines().filter_map(|line| line.parse().ok())
}

/// Sorted.
pub fn numbered_entries(pid: u32, directory: &str) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/{directory}"))? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// The rest of the line that starts with `name`.
pub fn field<'a>(text: &'a str, name: &str) -> io::Result<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim).ok_or_else(|| lacks(name))
}

pub fn last_number<T: FromStr>(text: &str, name: &str) -> io::Result<T> {
    let last = field(text, name)?.split_whitespace().last();
    last.and_then(|number| number.parse().ok()).ok_or_else(|| lacks(name))
}

/// A field of `stat` after the name, by its number in proc(5).
pub fn stat_field(stat: &str, index: usize) -> io::Result<&str> {
    let after_name = stat.rsplit_once(") ").map(|(_, rest)| rest);
    after_name
        .and_then(|rest| rest.split(' ').nth(index - 3))
        .ok_or_else(|| lacks("a field of stat"))
}

/// The device and inode in a line of `maps`.
pub fn mapped_file(line: &str) -> Option<((u32, u32), u64)> {
    let mut fields = line.split_whitespace().skip(3);
    Some((device(fields.next()?, 16)?, fields.next()?.parse().ok()?))
}

/// The device of the filesystem that a process has at `/`.
pub fn root_device(pid: u32) -> io::Result<(u32, u32)> {
    let root = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, _, numbers, _, "/", ..] => device(numbers, 10),
        _ => None,
    };
    read(pid, "mountinfo")?.lines().find_map(root).ok_or_else(|| lacks("a root mount"))
}

/// The inode in a line of an inotify descriptor's `fdinfo`, and its device.
pub fn watched_file(line: &str) -> Option<((u32, u32), u64)> {
    let value = |name| {
        let mut fields = line.strip_prefix("inotify ")?.split(' ');
        u64::from_str_radix(fields.find_map(|field| field.strip_prefix(name))?, 16).ok()
    };
    let device = value("sdev:")? as u32;
    Some(((device >> 20, device & 0xf_ffff), value("ino:")?))
}

fn device(text: &str, radix: u32) -> Option<(u32, u32)> {
    let (major, minor) = text.split_once(':')?;
    Some((u32::from_str_radix(major, radix).ok()?, u32::from_str_radix(minor, radix).ok()?))
}

fn lacks(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("/proc does not show {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        assert_eq!(stat_field("7 (a) R 9 (b) S 1 7", 4).unwrap(), "1");
        assert_eq!(last_number::<u32>("Name:\tPPid: 9\nPPid:\t1\n", "PPid:").unwrap(), 1);
    }

    #[test]
    fn devices_agree_across_spellings() {
        assert_eq!(mapped_file("1-2 r-xp 00 00:2a 300   /a b"), Some(((0, 42), 300)));
        assert_eq!(watched_file("inotify wd:1 ino:12c sdev:2a mask:2"), Some(((0, 42), 300)));
    }
}
