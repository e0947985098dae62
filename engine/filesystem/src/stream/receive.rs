//! Applies a stream to a tree that nothing else is using. No stream can lead it out of that tree: each step
//! names one entry of an open directory, and no link is followed.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use rustix::{
    fs::{self as raw, AtFlags, FallocateFlags, FileType, Mode},
    io::Errno,
};

use super::{
    node::{Node, names_in, open_directory},
    steps::{Kind, MARK, Step, malformed},
};

const BYTES_BETWEEN_LOOKS: usize = 16 << 20;

struct Reader {
    directory: File,
    depth: usize,
    subject: Option<Node>,
    /// The subject's, once it is written.
    content: Option<File>,
}

pub fn apply(root: &Path, input: &mut dyn Read, keep_headroom: &dyn Fn()) -> io::Result<()> {
    let mut mark = [0; MARK.len()];
    input.read_exact(&mut mark)?;
    if mark != *MARK {
        return Err(malformed("its stream is damaged, or from a newer Turnpoint"));
    }
    let mut reader =
        Reader { directory: File::open(root)?, depth: 0, subject: None, content: None };
    let (mut buffer, mut unlooked) = (Vec::new(), 0);
    loop {
        match Step::read(input, &mut buffer)? {
            Step::End => return Ok(()),
            step => reader.take(step)?,
        }
        // Even an empty file takes some room.
        unlooked += buffer.len().max(1024);
        if unlooked > BYTES_BETWEEN_LOOKS {
            unlooked = 0;
            keep_headroom();
        }
    }
}

impl Reader {
    fn take(&mut self, step: Step) -> io::Result<()> {
        if let Step::Enter(name)
        | Step::Remove(name)
        | Step::Make(name, _)
        | Step::Select(name)
        | Step::Link(name) = step
            && (matches!(name, b"" | b"." | b"..") || name.contains(&b'/'))
        {
            return Err(malformed("its stream has a path where a name should be"));
        }
        match step {
            Step::End => {}
            Step::Enter(name) => {
                (self.directory, self.depth) =
                    (open_directory(&self.directory, name)?, self.depth + 1)
            }
            Step::Leave => {
                self.depth = self
                    .depth
                    .checked_sub(1)
                    .ok_or_else(|| malformed("its stream leaves the tree"))?;
                self.directory = open_directory(&self.directory, b"..")?;
            }
            Step::Remove(name) => remove(&self.directory, name)?,
            Step::Make(name, kind) => {
                self.in_place_of(name, || make(&self.directory, name, &kind))?;
                self.take(Step::Select(name))?;
            }
            Step::Select(name) => {
                (self.subject, self.content) = (Some(Node::open(&self.directory, name)?), None)
            }
            Step::Link(name) => {
                let path = self.subject()?.path();
                self.in_place_of(name, || {
                    raw::linkat(raw::CWD, &path, &self.directory, name, AtFlags::SYMLINK_FOLLOW)
                })?;
            }
            Step::Resize(size) => self.content()?.set_len(size)?,
            Step::Write(offset, data) => self.content()?.write_all_at(data, offset)?,
            Step::Clear(offset, length) => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                raw::fallocate(self.content()?, punch, offset, length)?;
            }
            Step::Describe(attributes) => self.subject()?.describe(&attributes)?,
            Step::DescribeDirectory(attributes) => {
                Node::open(&self.directory, b".")?.describe(&attributes)?
            }
        }
        Ok(())
    }

    fn in_place_of(
        &self,
        name: &[u8],
        make: impl Fn() -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        match make() {
            Err(Errno::EXIST) => remove(&self.directory, name).and_then(|()| Ok(make()?)),
            other => Ok(other?),
        }
    }

    fn subject(&self) -> io::Result<&Node> {
        self.subject.as_ref().ok_or_else(|| malformed("its stream names no file"))
    }

    fn content(&mut self) -> io::Result<&File> {
        let content = self.content.take().map_or_else(|| self.subject()?.content(true), Ok)?;
        Ok(self.content.insert(content))
    }
}

fn make(directory: &File, name: &[u8], kind: &Kind) -> rustix::io::Result<()> {
    let file_type = match kind {
        Kind::Directory => return raw::mkdirat(directory, name, Mode::RWXU),
        Kind::Symlink(target) => return raw::symlinkat(&target[..], directory, name),
        Kind::File => FileType::RegularFile,
        Kind::Fifo => FileType::Fifo,
        Kind::Socket => FileType::Socket,
        Kind::Whiteout => FileType::CharacterDevice,
    };
    raw::mknodat(directory, name, file_type, Mode::RUSR | Mode::WUSR, 0)
}

/// The standard library's would use a frame and a descriptor for each level.
fn remove(parent: &File, name: &[u8]) -> io::Result<()> {
    let (mut directory, mut levels) = (parent.try_clone()?, vec![vec![name.to_vec()]]);
    while let Some(names) = levels.last_mut() {
        let Some(name) = names.last() else {
            levels.pop();
            if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
                directory = open_directory(&directory, b"..")?;
                raw::unlinkat(&directory, &emptied[..], AtFlags::REMOVEDIR)?;
            }
            continue;
        };
        match raw::unlinkat(&directory, &name[..], AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                directory = open_directory(&directory, name)?;
                levels.push(names_in(&directory)?);
            }
            other => other.map(|()| _ = names.pop())?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_bytes::ByteBuf;

    use super::{Step::*, *};

    #[test]
    fn no_stream_reaches_outside_its_tree() {
        let folder = tempfile::tempdir().unwrap();
        let (root, outside) = (folder.path().join("root"), folder.path().join("outside"));
        fs::create_dir(&root).and(fs::write(&outside, "kept")).unwrap();
        let link = |target: &str| Make(b"link", Kind::Symlink(ByteBuf::from(target)));
        for steps in [
            vec![Leave, Remove(b"outside")],
            vec![Enter(b".."), Remove(b"outside")],
            vec![Remove(b"../outside")],
            vec![link(".."), Enter(b"link"), Remove(b"outside")],
            vec![link("../outside"), Write(0, b"lost")],
            vec![link("../outside"), Link(b"hard"), Select(b"hard"), Resize(0)],
            vec![Make(b"fifo", Kind::Fifo), Write(0, b"hangs")],
            vec![Resize(0)],
        ] {
            let mut stream = MARK.to_vec();
            steps.iter().chain([&End]).try_for_each(|it| it.write(&mut stream)).unwrap();
            assert!(apply(&root, &mut &stream[..], &|| ()).is_err(), "{steps:?}");
            assert_eq!(fs::read_to_string(&outside).unwrap(), "kept");
        }
    }
}
