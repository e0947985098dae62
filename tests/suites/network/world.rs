//! Two network namespaces and a link between them. The daemon's is its "host", so nothing that a test
//! sends can leave.

use std::{fs, process::Command, sync::Arc};

use turnpoint_tests::{Daemon, Run, Running, scratch, setting, through, wait_until};

pub struct World {
    pub daemon: Arc<Daemon>,
    pub host: Namespace,
    pub servers: Running,
    _internet: Namespace,
    _files: tempfile::TempDir,
}

pub struct Namespace(Running);

impl Namespace {
    fn new() -> Self {
        let holder = Command::new("unshare").args(["--net", "sleep", "infinity"]).start();
        let name = format!("/proc/{}/comm", holder.pid());
        wait_until("the namespace exists", || fs::read_to_string(&name).unwrap() == "sleep\n");
        Self(holder)
    }

    pub fn wrapper(&self) -> Vec<String> {
        vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", self.0.pid())]
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut shell = through(&self.wrapper(), "sh");
        shell.args(["-ec", script]).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        shell
    }
}

impl World {
    pub fn new() -> Self {
        let (host, internet, files) = (Namespace::new(), Namespace::new(), scratch());
        let raise = |addresses| {
            format!(
                "for one in {addresses}; do ip address add $one/24 dev wire; done; ip link set wire up; ip link set lo up"
            )
        };
        host.shell(&format!(
            "ip link add wire type veth peer name wire netns {}",
            internet.0.pid()
        ))
        .run()
        .ok();
        host.shell(&raise("203.0.113.1 10.9.0.1")).run().ok();
        internet.shell(&raise("203.0.113.2 203.0.113.3 10.9.0.2")).run().ok();
        let mut python = through(&internet.wrapper(), setting("PYTHON"));
        let servers = python.args(["-c", include_str!("servers.py")]).arg(files.path()).start();
        servers.wait_for_output("ready");
        let daemon =
            Daemon::start_through(&host.wrapper(), &["--dns", "203.0.113.2", "--pool-size", "1G"]);
        Self { daemon, host, servers, _internet: internet, _files: files }
    }
}
