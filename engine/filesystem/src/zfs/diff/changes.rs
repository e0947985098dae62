//! Judges the stream's suspects, and works out which names came and went.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    ffi::CString,
    io,
};

use rustix::fs::FileType;

use super::{
    Comparison,
    atlas::Link,
    stream::Suspect,
    view::{Entry, Id, Node, View},
};

/// A file of the new snapshot, beside the old one's.
pub struct Judged {
    pub id: Id,
    pub parent: u64,
    pub kind: FileType,
    pub link_count: u32,
    pub is_born: bool,
    /// It is in both, and differs in more than its entries and names.
    pub is_modified: bool,
    /// It is in both, with different change times.
    pub is_touched: bool,
    /// It is a directory in both, whose entries may differ.
    pub is_rewritten: bool,
}

#[derive(Default)]
pub struct Changes {
    /// Of the old snapshot.
    pub removed: BTreeMap<Link, Entry>,
    /// Of the new one.
    pub added: BTreeMap<Link, Entry>,
    pub modified: Vec<Judged>,
    /// Directories that lost a name, and are still there.
    pub moved: BTreeSet<Id>,
}

impl Comparison<'_> {
    /// The next file that is `wanted`, by its number.
    pub fn judge_next(&mut self, wanted: impl Fn(u64) -> bool) -> io::Result<Option<Judged>> {
        while let Some(suspect) = self.stream.try_next()? {
            if !wanted(suspect.id.number) || suspect.id.number == self.new.top_number {
                continue;
            }
            match self.new.node(suspect.id)? {
                Some(new) => return judge(&suspect, self.old.node(suspect.id)?, &new).map(Some),
                None if suspect.is_nameless => {}
                None => {
                    return Err(io::Error::other("a file cannot be read; run `zpool status -v`"));
                }
            }
        }
        Ok(None)
    }

    pub fn has_other_entries(&self, directory: Id) -> io::Result<bool> {
        Ok(entries(self.old, directory)? != entries(self.new, directory)?)
    }

    pub fn changes(&mut self) -> io::Result<Changes> {
        let (mut changes, mut born, mut directories) =
            (Changes::default(), HashSet::new(), Vec::new());
        while let Some(file) = self.judge_next(|_| true)? {
            born.extend(file.is_born.then_some(file.id.number));
            let is_new_directory = file.is_born && file.kind == FileType::Directory;
            directories.extend((file.is_rewritten || is_new_directory).then_some(file.id));
            changes.modified.extend(file.is_modified.then_some(file));
        }
        while let Some(directory) = directories.pop() {
            let (mut before, mut after) =
                (entries(self.old, directory)?, entries(self.new, directory)?);
            // A new file may have got the name and the number of one that is gone.
            before.retain(|name, entry| {
                let is_kept = after.get(name) == Some(entry) && !born.contains(&entry.number);
                !is_kept || after.remove(name).is_none()
            });
            for (name, _) in before.iter().filter(|(_, entry)| entry.kind == FileType::Directory) {
                let child = self.old.directory(directory)?.child(name)?;
                match self.new.node(child)? {
                    Some(_) => drop(changes.moved.insert(child)),
                    None => directories.push(child),
                }
            }
            let link = |(name, entry)| (Link { directory, name }, entry);
            changes.removed.extend(before.into_iter().map(link));
            changes.added.extend(after.into_iter().map(link));
        }
        Ok(changes)
    }
}

/// Equal data in new blocks counts as a change, which is the safe error.
fn judge(suspect: &Suspect, old: Option<Node>, new: &Node) -> io::Result<Judged> {
    let is_directory = new.kind == FileType::Directory;
    let is_modified = match &old {
        Some(old) => {
            suspect.is_written && !is_directory
                || !old.is_like(new)?
                || old.has_data_in(&suspect.holes)?
        }
        None => false,
    };
    Ok(Judged {
        id: suspect.id,
        parent: suspect.parent,
        kind: new.kind,
        link_count: if is_directory { 1 } else { new.link_count },
        is_born: old.is_none(),
        is_modified,
        is_touched: old.as_ref().is_some_and(|old| old.ctime != new.ctime),
        is_rewritten: old.is_some() && is_directory && suspect.is_written,
    })
}

/// Empty if the directory is not in that snapshot.
fn entries(view: &View, directory: Id) -> io::Result<BTreeMap<CString, Entry>> {
    view.node(directory)?.map_or(Ok(BTreeMap::new()), |node| node.entries())
}
