//! A container of runc's on overlayfs, of which Turnpoint knows nothing.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use serde_json::{Value, json};
use turnpoint_tests::{Daemon, Ran, Run, scratch, wait_until};

/// They are mounted read-only, and so cannot change. The oracle is spared reading them.
const HEAVY: [&str; 6] =
    ["usr/lib", "usr/share", "usr/include", "usr/libexec", "usr/bin", "usr/sbin"];

pub struct Plain {
    pub daemon: Arc<Daemon>,
    pub name: String,
    pub pid: i32,
    folder: tempfile::TempDir,
}

impl Plain {
    pub fn start(tree: &Path, program: &[&str]) -> Self {
        let folder = scratch();
        let name = format!(
            "plain{}",
            folder.path().file_name().unwrap().to_str().unwrap().replace(['.', '_'], "-")
        );
        let mut this = Self { daemon: Daemon::shared(), name, pid: 0, folder };
        let mount = r#"mkdir upper work rootfs; mount -t overlay -o "lowerdir=$0,upperdir=upper,workdir=work,noatime" plain rootfs
            mkdir -p rootfs/app; for heavy; do mount -t tmpfs -o ro heavy "rootfs/$heavy"; done; runc spec"#;
        Command::new("sh")
            .args(["-ec", mount])
            .arg(tree)
            .args(HEAVY)
            .current_dir(&this.folder)
            .run()
            .ok();

        let path = this.folder.path().join("config.json");
        let mut spec: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let powers = [
            "CHOWN",
            "DAC_OVERRIDE",
            "FOWNER",
            "KILL",
            "NET_BIND_SERVICE",
            "SETGID",
            "SETUID",
            "SYS_CHROOT",
        ]
        .map(|it| format!("CAP_{it}"));
        spec["process"] = json!({
            "args": program, "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root"],
            "capabilities": {"bounding": powers, "effective": powers, "permitted": powers},
        });
        (spec["root"]["readonly"], spec["linux"]["cgroupsPath"]) =
            (false.into(), format!("/{}", this.name).into());
        let bind = |it| json!({"type": "bind", "source": tree.join(it), "destination": format!("/{it}"), "options": ["bind", "ro"]});
        spec["mounts"].as_array_mut().unwrap().extend(HEAVY.map(bind));
        fs::write(path, spec.to_string()).unwrap();
        let mut run =
            this.runc(&["run", "--detach", "--no-new-keyring", "--pid-file", "pid", &this.name]);
        assert!(
            run.stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status()
                .unwrap()
                .success()
        );
        this.pid = fs::read_to_string(this.folder.path().join("pid")).unwrap().parse().unwrap();
        this
    }

    pub fn runc(&self, words: &[&str]) -> Command {
        let mut runc = Command::new("runc");
        runc.args(["--root", "state"]).args(words).current_dir(&self.folder);
        runc
    }

    pub fn root(&self) -> PathBuf {
        self.folder.path().join("rootfs")
    }

    pub fn cgroup(&self) -> PathBuf {
        ["unified", ""]
            .map(|it| Path::new("/sys/fs/cgroup").join(it).join(&self.name))
            .into_iter()
            .find(|it| it.exists())
            .unwrap()
    }

    /// Returns the directory that it ended in. runc would wait for any child that kept its output.
    pub fn run(&self, directory: &str, script: &str) -> Option<String> {
        let wrapper = r#"exec 9>&1 </dev/null >/dev/null 2>&1; cd "$1"; eval "$0" 9>&-; pwd >&9"#;
        let ran = self
            .runc(&[
                "exec",
                &self.name,
                "timeout",
                "--foreground",
                "20",
                "bash",
                "-c",
                wrapper,
                script,
                directory,
            ])
            .run();
        Some(String::from_utf8_lossy(&ran.stdout).trim_end().to_owned()).filter(|it| !it.is_empty())
    }

    pub fn cli(&self, verb: &str, words: &[&str]) -> Ran {
        self.daemon.cli(&[&[verb, &self.name, "--json"], words].concat())
    }

    pub fn turn(&self) -> Value {
        self.cli("turn", &["--wait"]).json()
    }

    pub fn settle(&self) {
        wait_until("it keeps still", || self.turn()["verdict"] == "none");
    }

    pub fn freeze(&self, is_frozen: bool) {
        let state = u8::from(is_frozen).to_string();
        fs::write(self.cgroup().join("cgroup.freeze"), &state).unwrap();
        wait_until("it is so", || {
            fs::read_to_string(self.cgroup().join("cgroup.events"))
                .unwrap()
                .contains(&format!("frozen {state}"))
        });
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        self.cli("rm", &[]);
        self.runc(&["delete", "--force", &self.name]).run();
        Command::new("umount").arg("--recursive").arg(self.root()).run();
    }
}
