//! Carries a file or a folder into or out of a sandbox, as a tar archive with one name at its top.
//!
//! Modes, times and symlinks are kept. Owners, set-id bits and attributes are not, and sockets,
//! FIFOs and devices are left out. It touches only the paths that it is given.

mod pack;
mod unpack;

use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, path::Path};

pub use pack::pack;
pub use unpack::{Landing, make_folders, unpack};

/// The name that a copy of `path` gets in a folder. As for `cp`, `folder/.` is what is in it.
pub fn top_name(path: &Path) -> &OsStr {
    let last = path.as_os_str().as_bytes().rsplit(|&c| c == b'/').find(|name| !name.is_empty());
    OsStr::from_bytes(last.filter(|name| *name != b"..").unwrap_or(b"."))
}

/// The name is untrusted, so it is escaped.
fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{path:?}: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    };

    use tar::{EntryType, Header};

    use super::*;

    fn copy(from: &Path, to: &Path) -> io::Result<()> {
        let mut archive = Vec::new();
        pack(from, &mut archive)?;
        unpack(&archive[..], &Landing { path: to, top: Some(top_name(from)), owner: None })
    }

    #[test]
    fn a_copy_lands_where_cp_would_put_it() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        fs::create_dir_all(at("source/empty")).and(fs::create_dir(at("folder"))).unwrap();
        fs::write(at("source/tool"), "text").unwrap();
        fs::set_permissions(at("source/tool"), fs::Permissions::from_mode(0o4750)).unwrap();
        symlink("/nowhere", at("source/link")).unwrap();
        for (from, to, tool) in [
            ("source", "new", "new/tool"),
            ("source/", "folder", "folder/source/tool"),
            ("source/.", "folder", "folder/tool"),
            ("source/tool", "a/b/renamed", "a/b/renamed"),
            ("source/tool", "made/", "made/tool"),
        ] {
            copy(&at(from), &at(to)).unwrap();
            assert_eq!(fs::read_to_string(at(tool)).unwrap(), "text", "{from} {to}");
            assert_eq!(fs::metadata(at(tool)).unwrap().mode() & 0o7777, 0o750);
        }
        assert_eq!(fs::read_link(at("new/link")).unwrap(), Path::new("/nowhere"));
        assert!(at("new/empty").is_dir());
        copy(&at("source"), &at("new/tool")).unwrap_err();
        assert!(at("new/tool").is_file());
    }

    #[test]
    fn an_archive_cannot_write_beside_its_top() {
        let (file, link) = (EntryType::Regular, EntryType::Symlink);
        for entries in [
            &[("other", file, "")][..],
            &[("top/../other", file, "")],
            &[("top", link, "."), ("top/other", file, "")],
            &[("top/up", link, ".."), ("top/up/other", file, "")],
            &[("top/up", link, ".."), ("top/stolen", EntryType::Link, "top/up/secret")],
        ] {
            let (scratch, mut archive) = (tempfile::tempdir().unwrap(), Vec::new());
            fs::write(scratch.path().join("secret"), "").unwrap();
            for &(name, kind, target) in entries {
                let mut header = Header::new_gnu();
                header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
                header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
                header.set_entry_type(kind);
                header.set_size(0);
                header.set_mode(0o644);
                header.set_cksum();
                archive.extend(header.as_bytes());
            }
            let landing = Landing { path: scratch.path(), top: Some("top".as_ref()), owner: None };
            assert!(unpack(&archive[..], &landing).is_err(), "{entries:?}");
            assert!(!scratch.path().join("other").exists(), "{entries:?}");
            assert_eq!(fs::metadata(scratch.path().join("secret")).unwrap().nlink(), 1);
        }
    }

    #[test]
    fn a_file_that_is_cut_short_replaces_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let (new, old) = (scratch.path().join("new"), scratch.path().join("old"));
        fs::write(&new, [1; 5000]).and(fs::write(&old, "old")).unwrap();
        let mut archive = Vec::new();
        pack(&new, &mut archive).unwrap();
        unpack(&archive[..2000], &Landing { path: &old, top: None, owner: None }).unwrap_err();
        assert_eq!(fs::read_to_string(old).unwrap(), "old");
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
    }
}
