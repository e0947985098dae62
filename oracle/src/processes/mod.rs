//! The process tree. Ids are the sandbox's own, and a thing with no name is called after the first
//! process that has it, so that a restored copy reads the same.

mod descriptors;
pub mod memory;
mod objects;
pub mod registers;

use std::{fs::File, io};

use self::{objects::Objects, registers::Registers};
use crate::{
    Facts, Target, content,
    files::Tree,
    system::{Table, Task, checked},
};

const OF_A_PROCESS: &[&str] = &["Umask", "SigIgn", "SigCgt", "THP_enabled"];
const OF_A_THREAD: &[&str] = &[
    "Name",
    "Uid",
    "Gid",
    "Groups",
    "CapInh",
    "CapPrm",
    "CapEff",
    "CapBnd",
    "CapAmb",
    "NoNewPrivs",
    "Seccomp",
    "Seccomp_filters",
];

pub fn describe(target: &Target, tree: &Tree) -> io::Result<Facts> {
    let (mut facts, mut objects) = (Facts::default(), Objects::new(target.init, tree));
    for (pid, process) in Task::all(target)? {
        let subject = |part: &str| format!("process {pid} {part}");
        let status = status_at_rest(process)?;
        let parent = Task(status.get("PPid").parse().map_err(io::Error::other)?);
        // The rest of init is its own bookkeeping, and so are the zombies that it has yet to reap.
        if process.0 == target.init {
            facts.state("what commands inherit", settings(process)? + "; " + &priorities(process)?);
            continue;
        }
        let is_zombie = status.get("State").starts_with('Z') && status.get("Threads") == "1";
        if is_zombie && parent.0 == target.init {
            continue;
        }
        let (group, session) = (status.innermost("NSpgid"), status.innermost("NSsid"));
        let family = format!("parent {}; group {group}; session {session}", parent.inner_id()?);
        facts.state(subject("family"), family);
        if is_zombie {
            let name = status.get("Name");
            facts.state(subject("zombie"), format!("{name}; status {}", process.stat(&[52])?));
            continue;
        }
        let bits = |mask: &str| u64::from_str_radix(mask, 16).unwrap_or(0);
        // A restored process is stopped by a signal, which it may take only at the thaw.
        let stop = 1 << (libc::SIGSTOP - 1);
        let stopped =
            status.get("State").starts_with(['T', 't']) || bits(status.get("ShdPnd")) & stop != 0;
        facts.state(subject("status"), format!("{}; stopped {stopped}", status.show(OF_A_PROCESS)));
        facts.state(subject("settings"), settings(process)?);
        let (timers, ringing) = timers(process)?;
        let pending = |mask: &str| bits(mask) & !ringing & !stop;
        facts.state(subject("timers"), timers);
        facts.state(subject("pending signals"), format!("{:x}", pending(status.get("ShdPnd"))));
        let bounds = process.stat(&[26, 27, 28, 45, 46, 47, 48, 49, 50, 51])?;
        let vector = content::of_bytes(&process.bytes("auxv")?);
        facts.state(subject("program bounds"), format!("{bounds}; vector {vector}"));
        // CRIU gives a controlling terminal back only to its session's leader.
        if session == pid.to_string() {
            facts.state(subject("terminal"), process.stat(&[7])?);
        }
        for link in ["exe", "cwd", "root"] {
            let file = handle(&process.path(link))?;
            facts.state(subject(link), objects.file(&file, &subject(link))?);
        }

        let mut volatile = Vec::new();
        for (tid, thread) in process.threads()? {
            let subject = |part| subject(&format!("thread {tid} {part}"));
            let (status, registers) = (thread.table("status")?, Registers::of(thread)?);
            let (shown, blocked) = (status.show(OF_A_THREAD), registers.blocked_signals);
            let pending = pending(status.get("SigPnd"));
            facts.state(
                subject("status"),
                format!("{shown}; blocked {blocked:x}; pending {pending:x}"),
            );
            facts.state(subject("priorities"), priorities(thread)?);
            facts.state(subject(registers::SUBJECT), &registers);
            volatile.extend(registers.kernel_writes());
        }
        memory::describe(pid, process, &volatile, &mut objects, &mut facts)?;
        descriptors::describe(pid, process, &mut objects, &mut facts)?;
    }
    objects.finish(&mut facts).map(|()| facts)
}

/// A cgroup counts as frozen while a task that a tracer has let go is on its way back to a stop.
fn status_at_rest(process: Task) -> io::Result<Table> {
    for _ in 0..1000 {
        if !process.table("status")?.get("State").starts_with('R') {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    process.table("status")
}

/// Names a file without opening it.
fn handle(path: &str) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags, open};

    Ok(open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn settings(process: Task) -> io::Result<String> {
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut parts: Vec<_> = process.text("limits")?.lines().skip(1).map(words).collect();
    for name in ["oom_score_adj", "coredump_filter", "personality"] {
        parts.push(format!("{name} {}", process.text(name)?.trim()));
    }
    Ok(parts.join("; "))
}

fn priorities(thread: Task) -> io::Result<String> {
    // SAFETY: the call takes no pointers.
    let disk = checked(unsafe { libc::syscall(libc::SYS_ioprio_get, 1, thread.0) })?;
    let (nice, policy) = (thread.stat(&[19])?, thread.stat(&[40, 41])?);
    let processors = thread.table("status")?.show(&["Cpus_allowed"]);
    Ok(format!("nice {nice}; policy {policy}; disk {disk}; {processors}"))
}

/// Which there are, and the signals that they may raise even during a freeze. When one rings is the
/// clock's business.
fn timers(process: Task) -> io::Result<(String, u64)> {
    let listing = process.table("timers")?;
    let signals = listing.all("signal").flat_map(|it| it.split('/').next()?.parse::<i32>().ok());
    let signals = signals.chain([libc::SIGALRM]).filter(|signal| (1..=64).contains(signal));
    // Whom it notifies is given by a pid of the host's.
    let lines: Vec<_> = listing.0.lines().flat_map(|line| line.split('.').next()).collect();
    let mut timers: Vec<_> = lines.chunks(4).map(|timer| timer.join(" ")).collect();
    timers.sort();
    Ok((timers.join("; "), signals.fold(0, |mask, signal| mask | 1 << (signal - 1))))
}
