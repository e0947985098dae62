//! What more a process's fingerprint needs in a container that another runtime started. No snapshot says
//! which of its files changed, and its pid 1 may not reap.

use std::{
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
};

use blake3::Hasher;

use super::{Survey, procfs};

impl Survey {
    pub(super) fn visit_foreign(
        &mut self,
        pid: u32,
        threads: &[u32],
        hasher: &mut Hasher,
    ) -> io::Result<()> {
        for thread in threads {
            hasher.update(procfs::read(pid, &format!("task/{thread}/children"))?.as_bytes());
        }
        let mut links = Vec::from(["cwd", "root", "exe"].map(|name| format!("/proc/{pid}/{name}")));
        links.extend(
            procfs::numbered_entries(pid, "fd")?.iter().map(|fd| format!("/proc/{pid}/fd/{fd}")),
        );
        for line in procfs::read(pid, "maps")?.lines() {
            let [range, access, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            if procfs::mapped_file(line).is_some_and(|(_, inode)| inode != 0) {
                let range =
                    Vec::from_iter(range.split('-').map(|it| it.trim_start_matches('0'))).join("-");
                let link = format!("/proc/{pid}/map_files/{range}");
                // The link's own mode is that with which the file was opened.
                self.maps_for_writing |= access.ends_with('s')
                    && fs::symlink_metadata(&link)?.mode() & libc::S_IWUSR != 0
                    && !line.ends_with("/dev/zero (deleted)");
                links.push(link);
            }
        }
        for link in links {
            let file = fs::metadata(&link)?;
            hasher.update(fs::read_link(&link)?.as_os_str().as_bytes());
            let content =
                file.is_file().then(|| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
            hasher.update(
                format!("{} {} {} {content:?}", file.mode(), file.uid(), file.gid()).as_bytes(),
            );
        }
        Ok(())
    }
}
