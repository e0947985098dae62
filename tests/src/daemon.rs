//! A daemon on a state directory of its own, which is purged at the end.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex, PoisonError},
};

use rustix::process::Signal;

use crate::{Ran, Run, Running, on_microvms, postgres, scratch, setting, through, wait_until, zfs};

static SHARED: Mutex<Option<Arc<Daemon>>> = Mutex::new(None);

pub struct Daemon {
    pub state_dir: PathBuf,
    options: Vec<String>,
    wrapper: Vec<String>,
    process: Mutex<Option<Running>>,
    _scratch: tempfile::TempDir,
}

pub(crate) fn stop_shared() {
    SHARED.lock().unwrap_or_else(PoisonError::into_inner).take();
}

impl Daemon {
    /// The suite's daemon, which imports the test tree only once.
    pub fn shared() -> Arc<Self> {
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        shared.get_or_insert_with(|| Self::start_in(None, &[])).clone()
    }

    /// One with a small pool, for a test that needs a daemon to itself.
    pub fn start(options: &[&str]) -> Arc<Self> {
        Self::start_in(None, &[&["--pool-size", "256M"], options].concat())
    }

    pub fn start_in(state_dir: Option<&Path>, options: &[&str]) -> Arc<Self> {
        Self::launch(state_dir, &[], options, zfs())
    }

    /// Whatever the suite's filesystem is.
    pub fn start_on_btrfs(state_dir: &Path) -> Arc<Self> {
        Self::launch(Some(state_dir), &[], &["--pool-size", "256M"], None)
    }

    /// See [`through`].
    pub fn start_through(wrapper: &[String], options: &[&str]) -> Arc<Self> {
        Self::launch(None, wrapper, options, zfs())
    }

    fn launch(
        state_dir: Option<&Path>,
        wrapper: &[String],
        options: &[&str],
        zfs: Option<String>,
    ) -> Arc<Self> {
        let scratch = scratch();
        let state_dir = state_dir.map_or_else(|| scratch.path().join("state"), Path::to_owned);
        let mut options = Vec::from_iter(options.iter().map(|&option| String::from(option)));
        if let Some(dataset) = zfs {
            while let Some(at) = options.iter().position(|option| option.starts_with("--pool-")) {
                options.drain(at..at + 2);
            }
            if !options.iter().any(|option| option == "--zfs") {
                options.extend(["--zfs".into(), dataset]);
            }
        }
        if on_microvms() && !options.iter().any(|option| option == "--guest-deadline") {
            options.extend(["--guest-deadline".into(), "20m".into()]);
        }
        if postgres::is_everywhere() {
            options.extend(["--catalog".into(), postgres::database()]);
        }
        let daemon = Self {
            state_dir,
            options,
            wrapper: wrapper.into(),
            process: Mutex::default(),
            _scratch: scratch,
        };
        daemon.restart();
        Arc::new(daemon)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(setting("BIN"));
        command.env("TURNPOINT_STATE_DIR", &self.state_dir).args(arguments);
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        self.command(arguments).run()
    }

    pub fn pid(&self) -> i32 {
        self.process.lock().unwrap().as_ref().unwrap().pid()
    }

    pub fn stop(&self, signal: Signal) -> Option<Ran> {
        let process = self.process.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        process.signal(signal);
        Some(process.finish())
    }

    /// Kills it first if it is running.
    pub fn restart(&self) {
        self.restart_from(&setting("BIN"));
    }

    pub fn restart_from(&self, binary: &Path) {
        self.stop(Signal::KILL);
        let mut serve = through(&self.wrapper, binary);
        let mut process =
            serve.arg("serve").arg("--state-dir").arg(&self.state_dir).args(&self.options).start();
        wait_until("the daemon is ready", || {
            process.has_ended() || self.cli(&["status"]).code == Some(0)
        });
        assert!(!process.has_ended(), "the daemon did not start: {}", process.finish().stderr);
        *self.process.lock().unwrap() = Some(process);
    }

    /// All that is on the host for its sandboxes: folders, trees, snapshots and cgroups.
    pub fn footprint(&self) -> Vec<PathBuf> {
        let folders = ["instances", "images", "blobs", "pool/trees", "pool/snapshots"];
        let folders = &folders[..folders.len() - usize::from(zfs().is_some())];
        let entries =
            folders.iter().flat_map(|folder| fs::read_dir(self.state_dir.join(folder)).unwrap());
        let mut paths: Vec<_> =
            entries.map(|entry| entry.unwrap().path()).chain(self.cgroups()).collect();
        // The cache of imports is no sandbox's.
        let is_cached = |name: &String| {
            name.contains("/base-") && !name.contains('@') || name.contains("@import-")
        };
        let datasets = zfs().map(|_| self.datasets()).into_iter().flatten().skip(1);
        paths.extend(datasets.filter(|name| !is_cached(name)).map(PathBuf::from));
        paths.sort();
        paths
    }

    /// On ZFS: its own dataset, and then all that is under that.
    pub fn datasets(&self) -> Vec<String> {
        let record = fs::read(self.state_dir.join("pool.zfs")).unwrap();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
        let mut list = Command::new("zfs");
        list.args(["list", "-Hr", "-t", "all", "-o", "name", record["dataset"].as_str().unwrap()]);
        list.run().ok().lines().map(String::from).collect()
    }

    /// The files of its state directory that hold this text, the pool's raw image and the
    /// inside of packs included; and its log.
    pub fn places_with(&self, text: &str) -> Vec<String> {
        Command::new("sync").args(["-f", "pool"]).current_dir(&self.state_dir).run().ok();
        // A snapshot's files are all in the image, if there is one.
        let skipped = self.state_dir.join("pool.img").exists().then_some("--exclude-dir=pool");
        let mut grep = Command::new("grep");
        let found = grep
            .args(["-rlF", "-D", "skip", text, "."])
            .args(skipped)
            .current_dir(&self.state_dir)
            .run();
        assert!(found.stderr.is_empty(), "{found:?}");
        let log = self.process.lock().unwrap().as_ref().unwrap().said().concat();
        let logged = String::from_utf8_lossy(&log).contains(text).then(|| "the log".into());
        let mut places = Vec::from_iter(
            String::from_utf8_lossy(&found.stdout).lines().map(String::from).chain(logged),
        );
        let images = fs::read_dir(self.state_dir.join("images")).unwrap().flatten();
        for file in images.flat_map(|image| fs::read_dir(image.path()).unwrap().flatten()) {
            let content = zstd::decode_all(fs::File::open(file.path()).unwrap()).unwrap();
            if content.windows(text.len()).any(|window| window == text.as_bytes()) {
                places.push(format!(
                    "./{}",
                    file.path().strip_prefix(&self.state_dir).unwrap().display()
                ));
            }
        }
        places.sort();
        places.dedup();
        places
    }

    #[track_caller]
    pub fn assert_nowhere(&self, text: &str) {
        assert_eq!(self.places_with(text), [""; 0]);
    }

    /// Its shims, and CRIU under them, log to its state directory.
    pub fn wait_until_no_helper_is_left(&self) {
        let is_one = |entry: fs::DirEntry| {
            fs::read_link(entry.path().join("fd/2"))
                .is_ok_and(|log| log.starts_with(&self.state_dir))
        };
        wait_until("no shim or CRIU is left", || {
            !fs::read_dir("/proc").unwrap().flatten().any(is_one)
        });
    }

    /// The parent of its instances' cgroups, in each hierarchy.
    pub fn parent_cgroups(&self) -> Vec<PathBuf> {
        let digest = blake3::hash(self.state_dir.as_os_str().as_encoded_bytes());
        let name = format!("turnpoint-{:.12}", digest.to_hex().as_str());
        let root = Path::new("/sys/fs/cgroup");
        let hierarchies = fs::read_dir(root).unwrap().flatten().map(|entry| entry.path());
        let places = hierarchies.filter(|it| !it.is_symlink()).chain([root.into()]);
        places.map(|place| place.join(&name)).filter(|path| path.exists()).collect()
    }

    pub fn cgroups(&self) -> Vec<PathBuf> {
        let entries = self.parent_cgroups().into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let log = self.stop(Signal::KILL).map(|ran| ran.stderr).unwrap_or_default();
        let purged = self.cli(&["purge", "--yes"]);
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "{log}");
            purged.ok();
        }
    }
}
