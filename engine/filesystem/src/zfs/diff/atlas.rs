//! Finds paths in one snapshot. ZFS records only one directory for each file, so a file with names in
//! several, or one that is very deep, takes a walk of the directories.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry::Vacant},
    ffi::CString,
    fs::File,
    io,
};

use rustix::fs::FileType;

use super::view::{Id, View};
use crate::{
    listing::{PathId, Paths, ROOT},
    sys,
};

/// One of a file's names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub directory: Id,
    pub name: CString,
}

pub struct Atlas<'a> {
    view: &'a View,
    device: Option<File>,
    /// By number.
    directories: HashMap<u64, (Id, PathId)>,
    /// The directories that have been read, and those within each.
    read: HashMap<Id, Vec<Id>>,
    /// By number, the names in those.
    links: HashMap<u64, Vec<Link>>,
    is_whole: bool,
}

impl<'a> Atlas<'a> {
    pub fn new(view: &'a View) -> Self {
        Self {
            view,
            device: File::open("/dev/zfs").ok(),
            directories: HashMap::from([(view.root.number, (view.root, ROOT))]),
            read: HashMap::new(),
            links: HashMap::new(),
            is_whole: false,
        }
    }

    pub fn path(&mut self, link: &Link, paths: &mut Paths) -> io::Result<PathId> {
        let (_, directory) = self.directory(link.directory.number, paths)?;
        Ok(paths.child(directory, link.name.to_bytes()))
    }

    /// All `count` names of a file, of which one is likely to be in `parent`.
    pub fn names(
        &mut self,
        number: u64,
        parent: u64,
        count: u32,
        paths: &mut Paths,
    ) -> io::Result<Vec<Link>> {
        if let Some((directory, _)) = self.guess(parent, paths) {
            self.read(directory, paths)?;
        }
        if self.links.get(&number).map_or(0, Vec::len) < count as usize {
            self.read_all(paths)?;
        }
        Ok(self.links.get(&number).cloned().unwrap_or_default())
    }

    /// A name beneath `top` of a file that is `wanted`.
    pub fn find_under(
        &mut self,
        top: Id,
        wanted: &[u64],
        paths: &mut Paths,
    ) -> io::Result<Option<Link>> {
        self.directory(top.number, paths)?;
        let within = HashSet::<_>::from_iter(self.walk(top, paths)?);
        let mut links = wanted.iter().filter_map(|number| self.links.get(number)).flatten();
        Ok(links.find(|link| within.contains(&link.directory)).cloned())
    }

    pub fn directory(&mut self, number: u64, paths: &mut Paths) -> io::Result<(Id, PathId)> {
        if self.guess(number, paths).is_none() {
            self.read_all(paths)?;
        }
        self.directories
            .get(&number)
            .copied()
            .ok_or_else(|| io::Error::other("a directory has no name"))
    }

    /// Follows the path that ZFS gives for it.
    fn guess(&mut self, number: u64, paths: &mut Paths) -> Option<(Id, PathId)> {
        if !self.is_whole && !self.directories.contains_key(&number) {
            let guess = sys::zfs::guess_path(self.device.as_ref()?, &self.view.name, number)?;
            let (mut id, mut path) = (self.view.root, ROOT);
            // It begins with a slash, and the folder that is the root.
            for name in guess.split(|&byte| byte == b'/').skip(2) {
                id = self.view.directory(id).ok()?.child(&CString::new(name).ok()?).ok()?;
                self.view.node(id).ok()?.filter(|node| {
                    node.kind == FileType::Directory && !matches!(name, b"." | b"..")
                })?;
                path = paths.child(path, name);
                self.directories.insert(id.number, (id, path));
            }
        }
        self.directories.get(&number).copied()
    }

    fn read_all(&mut self, paths: &mut Paths) -> io::Result<()> {
        if !self.is_whole {
            self.walk(self.view.root, paths)?;
            self.is_whole = true;
        }
        Ok(())
    }

    /// Reads a directory whose path is known, and all beneath it. Returns them.
    fn walk(&mut self, top: Id, paths: &mut Paths) -> io::Result<Vec<Id>> {
        let (mut pending, mut done) = (vec![top], Vec::new());
        while let Some(directory) = pending.pop() {
            self.read(directory, paths)?;
            pending.extend(&self.read[&directory]);
            done.push(directory);
        }
        Ok(done)
    }

    fn read(&mut self, directory: Id, paths: &mut Paths) -> io::Result<()> {
        let Vacant(slot) = self.read.entry(directory) else { return Ok(()) };
        let (node, path) = (self.view.directory(directory)?, self.directories[&directory.number].1);
        let mut within = Vec::new();
        for (name, entry) in node.entries()? {
            if entry.kind == FileType::Directory {
                let id = node.child(&name)?;
                self.directories.insert(id.number, (id, paths.child(path, name.to_bytes())));
                within.push(id);
            }
            self.links.entry(entry.number).or_default().push(Link { directory, name });
        }
        slot.insert(within);
        Ok(())
    }
}
