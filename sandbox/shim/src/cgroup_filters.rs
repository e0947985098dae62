//! Two cgroup BPF programs, each small enough to write as instructions. They act only on the
//! cgroup that they are attached to.

use std::{fs::File, io, os::fd::OwnedFd, path::Path};

use turnpoint_bpf::{EXIT, Hook, and, answer, load, skip_unless};

/// Character devices, as major and minor: null, zero, full, random, urandom, tty, ptmx, and pts/*.
const DEVICES: [(i32, Option<i32>); 8] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
];

const CHARACTER_DEVICE: i32 = 2;

/// Refuses every device but [`DEVICES`], for as long as the cgroup exists.
pub fn filter_devices(cgroup: &Path) -> io::Result<()> {
    let (kind, major, minor) = (2, 3, 4);
    let mut allowed = vec![answer(true)];
    for device in DEVICES {
        allowed.push(skip_unless(major, device.0, 1 + i16::from(device.1.is_some())));
        allowed.extend(device.1.map(|number| skip_unless(minor, number, 1)));
        allowed.push(EXIT);
    }
    let start = [load(kind, 0), and(kind, 0xffff), load(major, 4), load(minor, 8)];
    let others = [skip_unless(kind, CHARACTER_DEVICE, allowed.len() as i16)];
    let code = [&start[..], &others, &allowed, &[answer(false), EXIT]].concat();
    Hook::CGROUP_DEVICE.attach(&code, &File::open(cgroup)?)
}

/// Drops every packet bound for the cgroup's sockets, until the result is closed.
///
/// A frozen sandbox's TCP timers still fire. A segment that crossed between the dumps of a
/// connection's two ends would be in neither, and one that arrived in mid-restore would reset it.
pub fn hold_packets(cgroup: &Path) -> io::Result<OwnedFd> {
    Hook::CGROUP_INGRESS.link(&[answer(false), EXIT], &File::open(cgroup)?)
}
