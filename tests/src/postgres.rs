//! The suite's PostgreSQL server, which has only a socket.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::PathBuf,
    process::Command,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use rustix::process::Signal;

use crate::{Run, Running, scratch, setting, wait_until};

/// It refuses to run as root.
const NOBODY: u32 = 65534;

static SERVER: Mutex<Option<(Running, tempfile::TempDir)>> = Mutex::new(None);

/// Whether every daemon is to have its catalog there.
pub fn is_everywhere() -> bool {
    std::env::var_os("TURNPOINT_TEST_ON_POSTGRES").is_some()
}

/// The URL of a new, empty one.
pub fn database() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (name, folder) =
        (format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed)), socket_folder());
    let url = |name: &str| format!("postgres:///{name}?user=test&host={}", folder.display());
    run(&url("postgres"), &format!("CREATE DATABASE {name}"));
    url(&name)
}

pub fn run(url: &str, sql: &str) -> String {
    program("psql").args(["-XAt", url, "-c", sql]).run().ok()
}

fn program(name: &str) -> Command {
    let mut command = Command::new(setting("SERVICES").join("bin").join(name));
    command.uid(NOBODY).gid(NOBODY).current_dir("/");
    command
}

fn socket_folder() -> PathBuf {
    let mut server = SERVER.lock().unwrap_or_else(PoisonError::into_inner);
    let (_, folder) = server.get_or_insert_with(|| {
        let folder = scratch();
        let data = folder.path().join("data");
        chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        program("initdb")
            .args(["-U", "test", "-E", "UTF8", "--no-locale", "--no-sync", "-A", "trust"])
            .arg(&data)
            .run()
            .ok();
        let options = ["-F", "-h", "", "-N", "500", "-k"];
        let mut process =
            program("postgres").arg("-D").arg(&data).args(options).arg(folder.path()).start();
        wait_until("PostgreSQL is ready", || {
            assert!(!process.has_ended(), "{}", String::from_utf8_lossy(&process.said()[1]));
            fs::read_to_string(data.join("postmaster.pid")).is_ok_and(|it| it.contains("ready"))
        });
        (process, folder)
    });
    folder.path().into()
}

pub(crate) fn stop() {
    if let Some((process, _folder)) = SERVER.lock().unwrap_or_else(PoisonError::into_inner).take() {
        process.signal(Signal::QUIT);
        process.finish();
    }
}
