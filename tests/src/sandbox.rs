//! A sandbox, driven through the command line. It is removed when dropped.

use std::{
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use serde_json::Value;

use crate::{Daemon, Ran, Run, on_microvms, test_root, tiny_root, wait_until};

/// A Python process that sleeps on a FIFO, and runs what `ask` sends it.
const KEEPER: &str = r#"
mkfifo /request /reply
cat >/bin/ask <<'END'
#!/bin/sh
printf '%s' "$1" >/request && cat /reply
END
chmod +x /bin/ask
setsid -f python3 -B -c '
import contextlib, ctypes, fcntl, io, mmap, os, resource, select, signal, socket, traceback
while True:
    with open("/request") as _request: _code = _request.read()
    with contextlib.redirect_stdout(io.StringIO()) as _out:
        try: exec(_code)
        except Exception: print(traceback.format_exc())
    with open("/reply", "w") as _reply: _reply.write(_out.getvalue())
' </dev/null >/dev/null 2>&1
ask 'print(os.getpid())' >/keeper
"#;

/// CRIU cannot save a netlink socket that has an answer waiting.
pub const UNSAVEABLE: &str = "s = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW); s.send(bytes([16, 0, 0, 0, 1, 0, 5, 0]) + bytes(8))";

pub struct Sandbox {
    pub daemon: Arc<Daemon>,
    pub name: String,
}

/// One on the test tree, in the suite's daemon.
pub fn sandbox() -> Sandbox {
    Sandbox::create(&Daemon::shared(), &test_root(), &[])
}

impl Sandbox {
    /// Only a name, for something else to create.
    pub fn reserve(daemon: &Arc<Daemon>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self {
            daemon: daemon.clone(),
            name: format!("box{}", COUNT.fetch_add(1, Ordering::Relaxed)),
        }
    }

    pub fn create(daemon: &Arc<Daemon>, rootfs: &Path, options: &[&str]) -> Self {
        let sandbox = Self::reserve(daemon);
        let mut create = sandbox.command("create", options);
        create
            .args(on_microvms().then_some("--runtime=microvm"))
            .arg("--rootfs")
            .arg(rootfs)
            .run()
            .ok();
        sandbox
    }

    pub fn tiny(daemon: &Arc<Daemon>) -> Self {
        Self::create(daemon, tiny_root().path(), &[])
    }

    pub fn command(&self, verb: &str, arguments: &[&str]) -> Command {
        self.daemon.command(&[&[verb, &self.name], arguments].concat())
    }

    pub fn cli(&self, verb: &str, arguments: &[&str]) -> Ran {
        self.command(verb, arguments).run()
    }

    pub fn shell(&self, script: &str) -> Command {
        self.command("exec", &["--", "sh", "-ec", script])
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell(script).run().ok()
    }

    /// Ends the turn, and waits until it is durable.
    #[track_caller]
    pub fn turn(&self) -> Value {
        self.cli("turn", &["--wait", "--json"]).json()
    }

    #[track_caller]
    pub fn verdict(&self) -> String {
        self.turn()["verdict"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn crash_and_restore(&self) -> Value {
        self.cli("kill", &[]).ok();
        self.cli("restore", &["--json"]).json()
    }

    pub fn fork(&self, options: &[&str]) -> Self {
        let fork = Self::reserve(&self.daemon);
        self.command("fork", &[&fork.name]).args(options).run().ok();
        fork
    }

    /// Its entry in `ls`.
    pub fn listed(&self) -> Value {
        let all = self.daemon.cli(&["ls", "--json"]).json();
        all.as_array()
            .unwrap()
            .iter()
            .find(|one| one["name"] == *self.name)
            .cloned()
            .unwrap_or_default()
    }

    pub fn journal(&self) -> Vec<Value> {
        serde_json::from_value(self.cli("journal", &["--json"]).json()).unwrap()
    }

    /// The kind of each entry, in order.
    pub fn events(&self) -> Vec<String> {
        self.journal().iter().map(|entry| entry["kind"].as_str().unwrap().to_owned()).collect()
    }

    /// Starts the keeper, whose pid is then in `/keeper`.
    pub fn keep(&self) {
        self.sh(KEEPER);
        self.wait_until_idle();
    }

    /// Runs Python in the keeper, and returns what that prints.
    pub fn ask(&self, code: &str) -> String {
        let answer = self.cli("exec", &["--", "ask", code]).ok();
        assert!(!answer.contains("Traceback"), "{answer}");
        self.wait_until_idle();
        answer
    }

    /// Until no process in it is running.
    pub fn wait_until_idle(&self) {
        const FROM_INSIDE: &str = r#"for stat in /proc/[0-9]*/stat; do
            while read -r pid _ state _ <$stat && [ $pid != $$ ] && [ $state = R ]; do :; done
        done"#;
        if on_microvms() {
            return drop(self.sh(FROM_INSIDE));
        }
        let threads = self.cgroup().join("cgroup.threads");
        let is_asleep = |thread: &str| {
            std::fs::read(format!("/proc/{thread}/status"))
                .is_ok_and(|status| String::from_utf8_lossy(&status).contains("State:\tS"))
        };
        wait_until("the sandbox is idle", || {
            std::fs::read_to_string(&threads).unwrap().lines().all(is_asleep)
        });
    }

    /// Init's folder in the v2 tree.
    pub fn cgroup(&self) -> std::path::PathBuf {
        let listing =
            std::fs::read_to_string(format!("/proc/{}/cgroup", self.listed()["init_pid"])).unwrap();
        let name = listing.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
        let paths =
            ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].map(|root| Path::new(root).join(name));
        paths.into_iter().find(|path| path.exists()).unwrap()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.cli("rm", &[]);
    }
}
