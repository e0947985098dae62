//! Every file of a tree, by a plain walk.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::CStr,
    fs::{File, Metadata},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
};

use rustix::fs::{Dir, Mode, OFlags, getxattr, listxattr, listxattr_query, openat, readlinkat};

use crate::{Facts, content};

/// A sandbox can make a tree that no memory would hold the listing of.
const MAX_DEPTH: usize = 512;
const MAX_PATH_BYTES_IN_ALL: usize = 512 << 20;

pub struct Tree {
    pub facts: Facts,
    /// Of each inode, the first of its paths in the walk.
    names: HashMap<u64, Vec<u8>>,
    device: u64,
    id_base: u32,
    path_bytes: usize,
}

impl Tree {
    pub fn read(root: &Path, id_base: u32) -> io::Result<Self> {
        let root = File::open(root)?;
        let (facts, names, device) = (Facts::default(), HashMap::new(), root.metadata()?.dev());
        let mut tree = Self { facts, names, device, id_base, path_bytes: 0 };
        tree.visit(&root, c".", b"/".to_vec(), 0).map(|()| tree)
    }

    pub fn has(&self, file: &Metadata) -> bool {
        file.dev() == self.device
    }

    /// An inode's name and all about it, if it has a name.
    pub fn named(&self, inode: u64) -> Option<String> {
        let name = self.names.get(&inode)?;
        Some(format!("{}; {}", name.escape_ascii(), self.facts.get(name)?))
    }

    fn visit(&mut self, parent: &File, name: &CStr, path: Vec<u8>, depth: usize) -> io::Result<()> {
        self.path_bytes += path.len();
        if depth > MAX_DEPTH || self.path_bytes > MAX_PATH_BYTES_IN_ALL {
            return Err(io::Error::other(format!(
                "the tree is over {MAX_DEPTH} levels deep, or its paths take over 512 MiB"
            )));
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = File::from(openat(parent, name, flags, Mode::empty())?);
        let file = handle.metadata()?;
        if let Some(first) = self.names.get(&file.ino()) {
            self.facts.state(path, format!("a link to {}", first.escape_ascii()));
            return Ok(());
        }
        self.names.insert(file.ino(), path.clone());
        self.facts.state(path.clone(), self.describe(&handle, &file)?);
        if !file.is_dir() {
            return Ok(());
        }
        let entries = Dir::new(File::open(reopening(&handle))?)?;
        let names = entries.map(|entry| Ok(entry?.file_name().to_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        for name in names.iter().filter(|name| ![c".", c".."].contains(&name.as_c_str())) {
            let above = if depth == 0 { &[][..] } else { &path };
            self.visit(&handle, name, [above, b"/", name.to_bytes()].concat(), depth + 1)?;
        }
        Ok(())
    }

    /// `handle` may be of any file, with or without a name.
    pub fn describe(&self, handle: &File, file: &Metadata) -> io::Result<String> {
        let mut text = self.ownership(file);
        if !file.is_dir() {
            text += &format!("; links {}", file.nlink());
        }
        if file.is_file() || file.is_symlink() {
            let content = match file.is_file() {
                true => content::of_file(&File::open(reopening(handle))?, file.len())?,
                false => content::of_bytes(readlinkat(handle, "", Vec::new())?.as_bytes()),
            };
            text += &format!("; mtime {}.{:09}; {content}", file.mtime(), file.mtime_nsec());
        }
        for (name, value) in attributes(&reopening(handle))? {
            text += &format!("; attribute {} of {value}", name.escape_ascii());
        }
        Ok(text)
    }

    pub fn ownership(&self, file: &Metadata) -> String {
        let [user, group] = [file.uid(), file.gid()].map(|id| id.wrapping_sub(self.id_base));
        format!("mode {:o}; owner {user}:{group}", file.mode())
    }
}

/// Leads to the very inode, even if that is a symbolic link.
pub fn reopening(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

fn attributes(path: &str) -> io::Result<BTreeMap<Vec<u8>, String>> {
    let mut names = vec![0; listxattr_query(path)?];
    if !names.is_empty() {
        listxattr(path, &mut names[..])?;
    }
    let read = |name: &[u8]| {
        let mut value = vec![0; 64 << 10];
        let length = getxattr(path, name, &mut value[..])?;
        Ok((name.to_vec(), content::of_bytes(&value[..length])))
    };
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn each_change_that_is_promised_shows_and_no_other() {
        let root = tempfile::tempdir_in("/var/tmp").unwrap();
        let changed_by = |script: &str| {
            let before = Tree::read(root.path(), 0).unwrap().facts;
            let mut shell = Command::new("sh");
            assert!(shell.args(["-ec", script]).current_dir(&root).status().unwrap().success());
            let after = Tree::read(root.path(), 0).unwrap().facts;
            let paths =
                before.differences(&after).map(|one| one.subject.escape_ascii().to_string());
            paths.collect::<Vec<_>>().join(" ")
        };
        for (script, paths) in [
            ("echo 1 >a; truncate -s 1T big; mkdir d; mkfifo p; ln -s a s", "/a /big /d /p /s"),
            ("touch -r a t; echo 2 >a; touch -r t a; rm t", "/a"),
            (
                "touch -r big t; echo 1 | dd of=big bs=1G seek=9 conv=notrunc status=none; touch -r t big; rm t",
                "/big",
            ),
            ("touch -r big t; head -c 1M /dev/zero 1<>big; touch -r t big; rm t", ""),
            ("touch -d @1 a", "/a"),
            ("touch -h -d @1 s", "/s"),
            ("chmod 700 d", "/d"),
            ("chmod 600 p", "/p"),
            ("ln a d/l", "/a /d/l"),
            ("cp -p a t; mv t d/l", "/a /d/l"),
            ("cp -p a t; mv t a; touch -a a; touch d p", ""),
            ("mv d e", "/d /d/l /e /e/l"),
        ] {
            assert_eq!(changed_by(script), paths, "{script}");
        }
        let before = Tree::read(root.path(), 0).unwrap().facts;
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::setxattr(root.path().join("a"), "user.x", b"1", flags).unwrap();
        assert_eq!(before.differences(&Tree::read(root.path(), 0).unwrap().facts).count(), 1);
    }
}
