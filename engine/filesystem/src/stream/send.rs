//! Walks two trees side by side. It holds one directory of each open, however deep they go.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
};

use super::{
    content,
    links::{Family, Links},
    node::{Node, names_in, open_directory},
    steps::{Attributes, Kind, MARK, Step},
    suspects::{Scope, Suspects},
};

#[derive(Clone, Copy)]
pub struct Manner {
    pub trusts_times: bool,
    /// Every directory's mtime is given as 0.
    pub is_timeless: bool,
}

pub struct Walk<'a> {
    manner: Manner,
    out: &'a mut dyn Write,
    new: File,
    /// The deepest of `levels` that the old tree has.
    old: Option<File>,
    /// From the root to where it is.
    levels: Vec<Level>,
    /// How many of them the stream's reader has entered.
    announced: usize,
    /// Of each directory but the root, which is 0: its parent and its name. The first is 1.
    directories: Vec<(usize, Vec<u8>)>,
    numbers: HashMap<(usize, Vec<u8>), usize>,
    links: Links,
}

struct Level {
    directory: usize,
    has_old: bool,
    /// A step may have changed its mtime.
    is_touched: bool,
}

impl<'a> Walk<'a> {
    pub fn new(
        old: Option<&File>,
        new: &File,
        manner: Manner,
        out: &'a mut dyn Write,
    ) -> io::Result<Self> {
        out.write_all(MARK)?;
        Ok(Self {
            levels: vec![Level { directory: 0, has_old: old.is_some(), is_touched: false }],
            old: old.map(File::try_clone).transpose()?,
            new: new.try_clone()?,
            announced: 1,
            directories: Vec::new(),
            numbers: HashMap::new(),
            links: Links::default(),
            manner,
            out,
        })
    }

    pub fn run(mut self, suspects: Option<&Suspects>) -> io::Result<()> {
        self.visit_all(suspects.map_or(Scope::Everywhere, |it| it.scope(0)), Self::compare)?;
        if suspects.is_some() && self.links.lack_names() {
            self.visit_all(Scope::Everywhere, Self::look_for_names)?;
        }
        self.links.take().into_iter().try_for_each(|family| self.send_family(family))?;
        self.go_to(0)?;
        self.describe_directory()?;
        Step::End.write(self.out)
    }

    /// `visit` returns whether to go into that entry.
    fn visit_all(
        &mut self,
        scope: Scope,
        visit: fn(&mut Self, &[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut pending = vec![self.entries(scope)?.into_iter()];
        while let Some(level) = pending.last_mut() {
            match level.next() {
                Some((name, scope))
                    if visit(self, &name).map_err(|it| self.locate(it, &name))? =>
                {
                    self.enter(name)?;
                    pending.push(self.entries(scope)?.into_iter());
                }
                Some(_) => {}
                None if self.levels.len() == 1 => break,
                None => self.leave().map(|()| _ = pending.pop())?,
            }
        }
        Ok(())
    }

    /// Says which file has more extended attributes than can be listed, since a person has to mend that.
    fn locate(&self, error: io::Error, name: &[u8]) -> io::Error {
        if error.kind() != io::ErrorKind::ArgumentListTooLong {
            return error;
        }
        let above = self.levels[1..].iter().map(|it| &self.directories[it.directory - 1].1[..]);
        let path = turnpoint_model::excerpt(&Vec::from_iter(above.chain([name])).join(&b'/'), 300);
        io::Error::other(format!(
            "the names of the extended attributes of /{path} take more than 64 KiB"
        ))
    }

    fn entries<'s>(&self, scope: Scope<'s>) -> io::Result<Vec<(Vec<u8>, Scope<'s>)>> {
        if let (Scope::Among(suspects, at), true) = (scope, self.level().has_old) {
            return Ok(suspects.below(at));
        }
        let mut names = names_in(&self.new)?;
        names.extend(self.old_directory().map(names_in).transpose()?.into_iter().flatten());
        names.sort_unstable();
        names.dedup();
        Ok(names.into_iter().map(|name| (name, Scope::Everywhere)).collect())
    }

    fn compare(&mut self, name: &[u8]) -> io::Result<bool> {
        let old = self.find_old(name)?;
        let Some(new) = Node::find(&self.new, name)? else {
            return old.map_or(Ok(()), |_| self.emit(Step::Remove(name))).map(|()| false);
        };
        let old = alike(old, &new)?;
        if new.is_directory() {
            return old
                .map_or_else(|| self.emit(Step::Make(name, Kind::Directory)), |_| Ok(()))
                .map(|()| true);
        }
        if new.stat.stx_nlink > 1 {
            self.links.add(&new, (self.level().directory, name.into()), old.as_ref());
            return Ok(false);
        }
        let old = old.filter(|it| it.stat.stx_nlink == 1 || self.links.claim(it.stat.stx_ino));
        self.send_file(name, old.as_ref(), &new).map(|()| false)
    }

    /// A diff does not list the other names of a file that was renamed, or moved with its directory.
    fn look_for_names(&mut self, name: &[u8]) -> io::Result<bool> {
        let Some(new) = Node::find(&self.new, name)? else { return Ok(false) };
        if self.links.has(&new) {
            let old = alike(self.find_old(name)?, &new)?;
            self.links.add(&new, (self.level().directory, name.into()), old.as_ref());
        }
        Ok(new.is_directory())
    }

    fn send_family(&mut self, Family { names, .. }: Family) -> io::Result<()> {
        let kept = names.iter().find(|(_, old)| old.is_some_and(|it| self.links.claim(it)));
        let Some((first @ (directory, name), _)) = kept.or(names.first_key_value()) else {
            return Ok(());
        };
        self.go_to(*directory)?;
        let old = if kept.is_some() { self.find_old(name)? } else { None };
        self.send_file(name, old.as_ref(), &Node::open(&self.new, name)?)?;
        let has_it =
            |(place, old): &(&_, &_)| *place == first || kept.is_some_and(|it| it.1 == *old);
        for (number, ((directory, other), _)) in names.iter().filter(|it| !has_it(it)).enumerate() {
            if number == 0 {
                self.emit(Step::Select(name))?;
            }
            self.go_to(*directory)?;
            self.emit(Step::Link(other))?;
        }
        Ok(())
    }

    /// `old` is of the same kind, and may be changed in place.
    fn send_file(&mut self, name: &[u8], old: Option<&Node>, new: &Node) -> io::Result<()> {
        let stamp = |Node { stat, .. }: &Node| {
            (stat.stx_ino, stat.stx_size, stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec)
        };
        if self.manner.trusts_times && old.is_some_and(|old| stamp(old) == stamp(new)) {
            return Ok(());
        }
        let (kind, attributes) = (new.kind()?, new.attributes()?);
        let is_file = kind == Kind::File;
        let mut opening =
            Some(if old.is_some() { Step::Select(name) } else { Step::Make(name, kind) });
        if is_file {
            let before = old.map(|it| it.content(false)).transpose()?;
            content::patch(before.as_ref(), &new.content(false)?, &mut |step| {
                opening.take().into_iter().chain([step]).try_for_each(|it| self.emit(it))
            })?;
        }
        if opening.is_some() && old.map(Node::attributes).transpose()?.as_ref() == Some(&attributes)
        {
            return Ok(());
        }
        opening.into_iter().chain([Step::Describe(attributes)]).try_for_each(|it| self.emit(it))
    }

    fn describe_directory(&mut self) -> io::Result<()> {
        let read = |directory: &File| {
            let found = Node::open(directory, b".")?.attributes()?;
            io::Result::Ok(if self.manner.is_timeless {
                Attributes { mtime: (0, 0), ..found }
            } else {
                found
            })
        };
        let (old, new) = (self.old_directory().map(read).transpose()?, read(&self.new)?);
        if self.level().is_touched || old.as_ref() != Some(&new) {
            self.emit(Step::DescribeDirectory(new))?;
        }
        Ok(())
    }

    fn enter(&mut self, name: Vec<u8>) -> io::Result<()> {
        let has_old = self.find_old(&name)?.is_some_and(|it| it.is_directory());
        if let (Some(old), true) = (&mut self.old, has_old) {
            *old = open_directory(&*old, &name)?;
        }
        self.new = open_directory(&self.new, &name)?;
        let directory =
            *self.numbers.entry((self.level().directory, name)).or_insert_with_key(|place| {
                self.directories.push(place.clone());
                self.directories.len()
            });
        self.levels.push(Level { directory, has_old, is_touched: false });
        Ok(())
    }

    fn leave(&mut self) -> io::Result<()> {
        self.describe_directory()?;
        if self.announced == self.levels.len() {
            self.announced -= 1;
            Step::Leave.write(self.out)?;
        }
        if let (Some(old), Some(Level { has_old: true, .. })) = (&mut self.old, self.levels.pop()) {
            *old = open_directory(&*old, b"..")?;
        }
        open_directory(&self.new, b"..").map(|above| self.new = above)
    }

    fn go_to(&mut self, mut directory: usize) -> io::Result<()> {
        // A directory's number is above its parent's.
        let mut below = Vec::new();
        while directory != self.level().directory {
            if directory < self.level().directory {
                self.leave()?;
            } else {
                let (parent, name) = self.directories[directory - 1].clone();
                below.push(name);
                directory = parent;
            }
        }
        below.into_iter().rev().try_for_each(|name| self.enter(name))
    }

    /// A directory in which nothing differs is not in the stream.
    fn emit(&mut self, step: Step) -> io::Result<()> {
        for level in &self.levels[self.announced..] {
            Step::Enter(&self.directories[level.directory - 1].1).write(self.out)?;
        }
        self.announced = self.levels.len();
        self.levels[self.announced - 1].is_touched |=
            matches!(step, Step::Remove(_) | Step::Make(..) | Step::Link(_));
        step.write(self.out)
    }

    fn level(&self) -> &Level {
        &self.levels[self.levels.len() - 1]
    }

    fn old_directory(&self) -> Option<&File> {
        self.old.as_ref().filter(|_| self.level().has_old)
    }

    fn find_old(&self, name: &[u8]) -> io::Result<Option<Node>> {
        self.old_directory().map_or(Ok(None), |directory| Node::find(directory, name))
    }
}

/// The old one, if it can be made into the new.
fn alike(old: Option<Node>, new: &Node) -> io::Result<Option<Node>> {
    Ok(if old.as_ref().map(Node::kind).transpose()? == Some(new.kind()?) { old } else { None })
}
