//! The way to ZFS: helper processes for libzfs_core's calls, and `zfs` for setting properties, which
//! that library cannot do.

use std::{
    env,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    sync::{Mutex, PoisonError},
};

use turnpoint_zfs::{GREETING, Reply, Request};

const PROGRAM: &str = "turnpoint-zfs";
const SETTING: &str = "TURNPOINT_ZFS_HELPER";
const INSTALL: &str = "cargo install --locked --path engine/zfs-helper --features libzfs";
const MAX_IDLE: usize = 8;

/// Each call has a process to itself, so that many can wait for one transaction group.
pub struct Helpers {
    program: PathBuf,
    dataset: String,
    lock: Option<PathBuf>,
    idle: Mutex<Vec<Helper>>,
}

struct Helper {
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Helpers {
    /// They change nothing outside `dataset`, and share `lock` for as long as they live.
    pub fn new(dataset: &str, lock: Option<PathBuf>) -> Self {
        let beside = env::current_exe().ok().map(|daemon| daemon.with_file_name(PROGRAM));
        let chosen = env::var_os(SETTING).filter(|path| !path.is_empty()).map(PathBuf::from);
        let program = chosen.or(beside.filter(|path| path.is_file())).unwrap_or(PROGRAM.into());
        Self { program, dataset: dataset.into(), lock, idle: Mutex::default() }
    }

    pub fn ask(&self, request: &Request) -> io::Result<Vec<String>> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut helper = loop {
            let next = idle().pop();
            let Some(mut helper) = next else { break self.start()? };
            if helper.process.try_wait()?.is_none() {
                break helper;
            }
        };
        let line = serde_json::to_string(request)? + "\n";
        helper.process.stdin.iter_mut().try_for_each(|input| input.write_all(line.as_bytes()))?;
        let reply: Reply = serde_json::from_str(&helper.hear()?)?;
        if idle().len() < MAX_IDLE {
            idle().push(helper);
        }
        reply.map_err(io::Error::from_raw_os_error)
    }

    pub fn run(&self, request: Request) -> io::Result<()> {
        self.ask(&request).map(drop)
    }

    pub fn get<const N: usize>(
        &self,
        name: &str,
        properties: [&str; N],
    ) -> io::Result<[String; N]> {
        let properties = properties.map(String::from).into();
        let values = self.ask(&Request::Get { name: name.into(), properties })?;
        values.try_into().map_err(|_| io::Error::other("a property has several lines"))
    }

    pub fn number(&self, name: &str, property: &str) -> io::Result<u64> {
        let [value] = self.get(name, [property])?;
        value.parse().map_err(io::Error::other)
    }

    fn start(&self) -> io::Result<Helper> {
        let program = self.program.display();
        let mut command = Command::new(&self.program);
        // A signal from the daemon's terminal must not cut a call short.
        command.arg(&self.dataset).args(&self.lock).current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().map_err(|cause| {
            io::Error::other(format!(
                "cannot run {program}: {cause}; with libzfslinux-dev installed, run `{INSTALL}`"
            ))
        })?;
        let replies = BufReader::new(process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut helper = Helper { process, replies };
        if helper.hear()?.trim_end() != GREETING {
            return Err(io::Error::other(format!(
                "{program} is from another version; run `{INSTALL}`"
            )));
        }
        Ok(helper)
    }
}

impl Helper {
    fn hear(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.replies.read_line(&mut line)? == 0 {
            self.process
                .stderr
                .iter_mut()
                .try_for_each(|log| log.read_to_string(&mut line).map(drop))?;
            return Err(io::Error::other(format!("{PROGRAM} ended: {}", line.trim_end())));
        }
        Ok(line)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Runs the `zfs` command.
pub fn zfs(arguments: &[&str]) -> io::Result<()> {
    let output = Command::new("zfs").args(arguments).stdin(Stdio::null()).output();
    let output = output.map_err(|cause| {
        io::Error::other(format!("cannot run zfs: {cause}; install zfsutils-linux"))
    })?;
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end())),
    }
}
