use std::{fs, path::PathBuf};

use crate::{scratch, setting};

const PROGRAMS: [&str; 15] = [
    "sh", "cat", "cp", "date", "echo", "head", "ln", "ls", "mkdir", "mkfifo", "mv", "rm", "sleep",
    "sync", "true",
];
const LIBRARIES: [&str; 5] =
    ["libacl.so.1", "libattr.so.1", "libc.so.6", "libselinux.so.1", "libpcre2-8.so.0"];

pub fn test_root() -> PathBuf {
    setting("ROOTFS")
}

/// A shell and a few tools from the test tree, which take no time to import.
pub fn tiny_root() -> tempfile::TempDir {
    let root = scratch();
    let copy = |from: String, to: String| {
        let to = root.path().join(to);
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(test_root().join(from), to).unwrap();
    };
    for program in PROGRAMS {
        copy(format!("usr/bin/{program}"), format!("bin/{program}"));
    }
    for library in LIBRARIES {
        copy(format!("usr/lib/x86_64-linux-gnu/{library}"), format!("lib/{library}"));
    }
    copy(
        "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2".into(),
        "lib64/ld-linux-x86-64.so.2".into(),
    );
    root
}
