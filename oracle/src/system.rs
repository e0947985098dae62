//! `/proc`, namespaces, and the raw calls that several parts need.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Target;

/// A process or a thread, by its id on the host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task(pub i32);

/// Lines of the form `name: value`.
pub struct Table(pub String);

impl Task {
    /// Every process, in the order of their pids in the sandbox. Init is the first.
    pub fn all(target: &Target) -> io::Result<Vec<(i32, Self)>> {
        // A cgroup does not list its zombies.
        let mut found = BTreeSet::from([Self(target.init)]);
        for process in Self::members(target)? {
            found.insert(process);
            for thread in process.entries("task")? {
                found.extend(Self::listed(&process.text(&format!("task/{thread}/children"))?));
            }
        }
        Self::in_order(found)
    }

    pub fn members(target: &Target) -> io::Result<Vec<Self>> {
        fs::read_to_string(target.cgroup.join("cgroup.procs")).map(|text| Self::listed(&text))
    }

    fn listed(text: &str) -> Vec<Self> {
        text.split_whitespace().flat_map(str::parse).map(Self).collect()
    }

    pub fn threads(self) -> io::Result<Vec<(i32, Self)>> {
        Self::in_order(self.entries("task")?.into_iter().map(Self))
    }

    fn in_order(tasks: impl IntoIterator<Item = Self>) -> io::Result<Vec<(i32, Self)>> {
        let tasks = tasks.into_iter().map(|task| Ok((task.inner_id()?, task)));
        Ok(Vec::from_iter(tasks.collect::<io::Result<BTreeSet<_>>>()?))
    }

    pub fn inner_id(self) -> io::Result<i32> {
        self.table("status")?.innermost("NSpid").parse().map_err(io::Error::other)
    }

    pub fn path(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0)
    }

    pub fn bytes(self, name: &str) -> io::Result<Vec<u8>> {
        let path = self.path(name);
        fs::read(&path).map_err(|cause| io::Error::new(cause.kind(), format!("{path}: {cause}")))
    }

    pub fn text(self, name: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(name)?).into_owned())
    }

    pub fn table(self, name: &str) -> io::Result<Table> {
        self.text(name).map(Table)
    }

    /// The fields of `stat` with these numbers in proc(5).
    pub fn stat(self, numbers: &[usize]) -> io::Result<String> {
        let stat = self.text("stat")?;
        let fields: Vec<_> = stat.rsplit(')').next().unwrap_or("").split_whitespace().collect();
        let chosen = numbers.iter().map(|number| fields.get(number - 3).copied().unwrap_or(""));
        Ok(chosen.collect::<Vec<_>>().join(" "))
    }

    pub fn entries(self, folder: &str) -> io::Result<BTreeSet<i32>> {
        let number = |entry: fs::DirEntry| entry.file_name().to_string_lossy().parse();
        let entries = fs::read_dir(self.path(folder))?;
        entries.map(|entry| number(entry?).map_err(io::Error::other)).collect()
    }
}

impl Table {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let rows = self.0.lines().filter_map(|line| line.split_once(':'));
        rows.filter(move |row| row.0 == name).map(|row| row.1.trim())
    }

    /// Empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or("")
    }

    /// Of an id that has a value in each namespace.
    pub fn innermost(&self, name: &str) -> &str {
        self.get(name).split_whitespace().last().unwrap_or("")
    }

    /// Those of these rows that it has.
    pub fn show(&self, names: &[&str]) -> String {
        let rows =
            names.iter().flat_map(|name| self.all(name).map(move |it| format!("{name} {it}")));
        rows.collect::<Vec<_>>().join("; ")
    }
}

/// Runs `work` on a thread that joins one of a process's namespaces, and ends there.
pub fn inside<T: Send>(
    pid: i32,
    kind: &str,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let namespace = File::open(format!("/proc/{pid}/ns/{kind}"))?;
    let enter = || Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?);
    let ended = std::thread::scope(|scope| scope.spawn(|| enter().and_then(|()| work())).join());
    ended.map_err(|_| io::Error::other("the oracle panicked"))?
}

pub fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// For a request that stores one `int`.
pub fn ask(file: &File, request: libc::Ioctl) -> Option<i32> {
    let mut value = 0;
    // SAFETY: the callers' requests write no more than `value`.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), request, &mut value) }).ok().map(|_| value)
}

pub fn readiness(file: &File, wanted: PollFlags) -> io::Result<PollFlags> {
    let mut polled = [PollFd::new(file, wanted)];
    poll(&mut polled, Some(&Timespec::default()))?;
    Ok(polled[0].revents())
}
