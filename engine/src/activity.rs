//! Signs that an instance is at work, and of how large it is. They never decide what is saved.

use std::{fs, io, path::Path, time::Duration};

pub fn cpu_time(cgroup: &Path) -> io::Result<Duration> {
    let counts = fs::read_to_string(cgroup.join("cpu.stat"))?;
    let used = counts.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
    used.map(Duration::from_micros).ok_or(io::ErrorKind::InvalidData.into())
}

/// `cgroup` is in the v2 tree. A hybrid host counts them in a v1 cgroup instead.
pub fn oom_kills(cgroup: &Path, init_pid: u32) -> io::Result<u64> {
    oom_kills_in(&cgroup.join("memory.events")).or_else(|_| {
        let listing = fs::read_to_string(format!("/proc/{init_pid}/cgroup"))?;
        let (_, name) = listing
            .lines()
            .find_map(|it| it.split_once(":memory:/"))
            .ok_or(io::ErrorKind::NotFound)?;
        oom_kills_in(&Path::new("/sys/fs/cgroup/memory").join(name).join("memory.oom_control"))
    })
}

pub fn oom_kills_in(counts: &Path) -> io::Result<u64> {
    let counts = fs::read_to_string(counts)?;
    let kills = counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
    kills.ok_or(io::ErrorKind::InvalidData.into())
}

pub fn is_connected(init_pid: u32) -> io::Result<bool> {
    let table = |name| fs::read_to_string(format!("/proc/{init_pid}/net/{name}"));
    // A kernel may have no IPv6.
    let tables = table("tcp")? + &table("tcp6").unwrap_or_default();
    Ok(tables.lines().any(leads_outside))
}

/// An address is in hexadecimal, with the bytes of each 32-bit word reversed.
fn leads_outside(socket: &str) -> bool {
    /// Established, connecting, and closed in one direction only.
    const OPEN: [&str; 6] = ["01", "02", "03", "04", "05", "08"];
    const IPV6_LOOPBACK: &str = "00000000000000000000000001000000";
    let mut fields = socket.split_whitespace().skip(2);
    let peer = fields.next().and_then(|peer| peer.split(':').next()).unwrap_or_default();
    fields.next().is_some_and(|state| OPEN.contains(&state))
        && !peer.ends_with("7F")
        && peer != IPV6_LOOPBACK
}

/// Most of a dump, as a rule. Deleted files and memory that is mapped nowhere come on top.
pub fn memory_bytes(cgroup: &Path) -> Option<u64> {
    let kilobytes = |line: &str| {
        let (name, amount) = line.split_once(':')?;
        let is_dumped = matches!(name, "RssAnon" | "RssShmem" | "VmSwap");
        amount.split_whitespace().next().filter(|_| is_dumped)?.parse::<u64>().ok()
    };
    let of_process = |pid: &str| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        Some(String::from_utf8_lossy(&status).lines().filter_map(kilobytes).sum::<u64>() << 10)
    };
    fs::read_to_string(cgroup.join("cgroup.procs")).ok()?.lines().map(of_process).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_open_connection_to_another_host_leads_outside() {
        for (peer_and_state, expected) in [
            ("rem_address st", false),
            ("00000000:0000 0A", false),
            ("0100007F:1F90 01", false),
            ("0000000000000000FFFF00000100007F:1F90 01", false),
            ("00000000000000000000000001000000:1F90 01", false),
            ("7F02000A:01BB 06", false),
            ("7F02000A:01BB 01", true),
            ("0000000000000000FFFF00000202000A:01BB 08", true),
        ] {
            let line = format!("   0: 0100007F:0050 {peer_and_state} 00000000:00000000");
            assert_eq!(leads_outside(&line), expected, "{line}");
        }
    }
}
