//! Generates what the benchmarks work on, the same in every run.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

use crate::process::check_signals;

const FILES_PER_FOLDER: usize = 100;
const FUNCTIONS_PER_SOURCE: usize = 8;

/// All that `cat /etc/passwd` and `sleep` need: each path, and where a Debian tree has its content.
const ESSENTIALS: [(&str, &str); 5] = [
    ("bin/cat", "bin/cat"),
    ("bin/sleep", "bin/sleep"),
    ("etc/passwd", "etc/passwd"),
    ("lib/libc.so.6", "lib/x86_64-linux-gnu/libc.so.6"),
    ("lib64/ld-linux-x86-64.so.2", "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"),
];

const HEADERS: &str =
    "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n#include <unistd.h>\n";

const FUNCTION: &str = r#"
long NAME(const char *text, size_t count) {
    long sum = SEED, *counts = calloc(256, sizeof *counts);
    for (size_t i = 0; i < count && text[i]; i++) {
        counts[(unsigned char)text[i]] += i % SEED;
        if (strchr("aeiou", text[i])) sum = sum * 31 + text[i];
    }
    for (int i = 0; i < 256; i++)
        if (counts[i] > sum % SEED) printf("%d: %ld\n", i, counts[i]);
    free(counts);
    return sum;
}
"#;

/// A root tree of exactly `count` files. All but the essentials are empty.
pub fn tree(path: &Path, rootfs: &Path, count: usize) -> Result<()> {
    let mut archive = Archive::create(path)?;
    for (name, source) in ESSENTIALS {
        let source = rootfs.join(source);
        let content =
            fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        archive.add(name, &content)?;
    }
    for index in ESSENTIALS.len()..count {
        archive.add(&format!("data/{}/{index}", index / FILES_PER_FOLDER), &[])?;
    }
    archive.finish()
}

/// Files of 64 bytes to 8 KiB, as a package has. It is not compressed, which would hide the
/// probes' time under the decompressor's.
pub fn files(path: &Path, count: usize) -> Result<()> {
    let mut archive = Archive::create(path)?;
    let text = FUNCTION.repeat(8192 / FUNCTION.len() + 1);
    for index in 0..count {
        let content = &text.as_bytes()[..64 << (index % 8)];
        archive.add(&format!("{}/{index}.txt", index / FILES_PER_FOLDER), content)?;
    }
    archive.finish()
}

/// A C program of `count` small files.
pub fn sources(path: &Path, count: usize) -> Result<()> {
    let mut archive = Archive::create(path)?;
    for unit in 0..count {
        let mut source = HEADERS.to_owned();
        for index in 0..FUNCTIONS_PER_SOURCE {
            // Functions that differ cannot be folded into one.
            let (name, seed) = (format!("count_{unit}_{index}"), (3 + unit + index).to_string());
            source += &FUNCTION.replace("NAME", &name).replace("SEED", &seed);
        }
        if unit == 0 {
            source += "int main(void) { return 0; }\n";
        }
        archive.add(&format!("src/{unit}.c"), source.as_bytes())?;
    }
    archive.finish()
}

struct Archive {
    builder: Builder<BufWriter<File>>,
    /// The folder of the last file.
    folder: String,
}

impl Archive {
    fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            builder: Builder::new(BufWriter::new(File::create(path)?)),
            folder: String::new(),
        })
    }

    fn add(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let (folder, _) = name.rsplit_once('/').context("a file has no folder")?;
        if folder != self.folder {
            check_signals()?;
            self.append(EntryType::Directory, folder, &[])?;
            folder.clone_into(&mut self.folder);
        }
        self.append(EntryType::Regular, name, content)
    }

    fn append(&mut self, kind: EntryType, name: &str, content: &[u8]) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_000_000_000);
        header.set_size(content.len() as u64);
        Ok(self.builder.append_data(&mut header, name, content)?)
    }

    fn finish(self) -> Result<()> {
        Ok(self.builder.into_inner()?.flush()?)
    }
}
