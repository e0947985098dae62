//! The kernel's run-time statistics of one process's BPF programs. All `bpf(2)` calls are here.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    fs, io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};

const PROG_GET_FD_BY_ID: libc::c_long = 13;
const OBJ_GET_INFO_BY_FD: libc::c_long = 15;
const ENABLE_STATS: libc::c_long = 32;
const STATS_RUN_TIME: u32 = 0;
/// Where the name is in `struct bpf_prog_info`. The kernel cuts it to 15 bytes.
const NAME: std::ops::Range<usize> = 64..80;

pub struct Statistics {
    pub programs: Vec<Program>,
    /// The kernel counts for as long as this is open, so not even a crash leaves it counting.
    _enabled: OwnedFd,
}

pub struct Program {
    pub name: String,
    /// Its tracepoints.
    pub hooks: BTreeSet<String>,
    descriptor: OwnedFd,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub runs: u64,
    pub time_ns: u64,
}

impl Statistics {
    /// Finds the programs that the process holds, itself or through a link.
    pub fn enable(pid: u32) -> Result<Self> {
        let mut found = BTreeMap::<u32, BTreeSet<String>>::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
            // A descriptor may be closed meanwhile.
            let info = fs::read_to_string(entry?.path()).unwrap_or_default();
            if let Some(id) = field(&info, "prog_id") {
                let hook = field(&info, "tp_name").map(str::to_owned);
                found.entry(id.parse()?).or_default().extend(hook);
            }
        }
        ensure!(!found.is_empty(), "the daemon holds no BPF program");
        let programs = found.into_iter().map(|(id, hooks)| {
            let descriptor = open(PROG_GET_FD_BY_ID, id)?;
            Ok(Program { name: name(&descriptor)?, hooks, descriptor })
        });
        Ok(Self {
            programs: programs.collect::<io::Result<_>>().context("cannot open a BPF program")?,
            _enabled: open(ENABLE_STATS, STATS_RUN_TIME).context("cannot enable BPF statistics")?,
        })
    }

    /// What each of `programs` used, anywhere on the host, while `work` ran.
    pub fn during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Usage>)> {
        let before = self.programs.iter().map(Program::usage).collect::<Result<Vec<_>>>()?;
        let result = work()?;
        let used = self.programs.iter().zip(before).map(|(program, before)| {
            let after = program.usage()?;
            Ok(Usage { runs: after.runs - before.runs, time_ns: after.time_ns - before.time_ns })
        });
        Ok((result, used.collect::<Result<_>>()?))
    }
}

impl Program {
    fn usage(&self) -> Result<Usage> {
        let info =
            fs::read_to_string(format!("/proc/self/fdinfo/{}", self.descriptor.as_raw_fd()))?;
        let number = |key| {
            let number = field(&info, key).and_then(|value| value.parse().ok());
            number.with_context(|| format!("the kernel gives no {key} for {}", self.name))
        };
        Ok(Usage { runs: number("run_cnt")?, time_ns: number("run_time_ns")? })
    }
}

fn field<'a>(info: &'a str, key: &str) -> Option<&'a str> {
    info.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// For the commands that take one number and return a new descriptor.
fn open(command: libc::c_long, argument: u32) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads only the four bytes that it is given, and takes the rest for zero.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw const argument, size_of::<u32>()) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
    }
}

fn name(program: &OwnedFd) -> io::Result<String> {
    #[repr(C)]
    struct Request {
        descriptor: i32,
        length: u32,
        info: *mut u8,
    }
    let mut info = [0u8; NAME.end];
    let mut request = Request {
        descriptor: program.as_raw_fd(),
        length: NAME.end as u32,
        info: info.as_mut_ptr(),
    };
    // SAFETY: the kernel writes only to `request` and to `length` bytes of `info`. That is zeroed,
    // so it names no further buffers.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, OBJ_GET_INFO_BY_FD, &raw mut request, size_of::<Request>())
    };
    if result == -1 {
        return Err(io::Error::last_os_error());
    }
    let name = CStr::from_bytes_until_nul(&info[NAME]).map_err(io::Error::other)?;
    Ok(name.to_string_lossy().into_owned())
}
