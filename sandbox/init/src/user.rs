//! Finds a user, and becomes it.

use std::{io, os::fd::OwnedFd};

use rustix::{
    fs::{Gid, Uid, fchown},
    thread::{set_thread_gid, set_thread_groups, set_thread_uid},
};
use turnpoint_wire::user::User;

pub fn find(spec: &str) -> io::Result<User> {
    let read = |path| {
        let is_file = std::fs::metadata(path).is_ok_and(|metadata| metadata.is_file());
        let bytes = is_file.then(|| std::fs::read(path).ok()).flatten().unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    User::parse(spec, &read("/etc/passwd"), &read("/etc/group")).map_err(io::Error::other)
}

/// Becomes this user, and gives it `streams`.
pub fn assume(user: &User, streams: &[OwnedFd]) -> io::Result<()> {
    let uid = Uid::from_raw(user.uid);
    streams.iter().try_for_each(|stream| fchown(stream, Some(uid), None))?;
    set_thread_groups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    set_thread_gid(Gid::from_raw(user.gid))?;
    Ok(set_thread_uid(uid)?)
}
