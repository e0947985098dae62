//! The real CRIU, behind a script with which a test can hold it back or make it fail.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{scratch, wait_until};

const SCRIPT: &str = r#"#!/bin/bash
here=$(dirname "$0")
if [ "$2" = swrk ]; then
    # It is started ahead of its request.
    until read -t 0 -u "$3"; do sleep 0.01; done
fi
if [ "$1" != --version ]; then
    while [ -e "$here/hold" ]; do : >"$here/holding"; sleep 0.01; done
    [ -e "$here/fail" ] && : >"$here/failed" && exit 1
fi
exec /usr/local/lib/turnpoint/criu "$@"
"#;

pub struct SteeredCriu(tempfile::TempDir);

impl Default for SteeredCriu {
    fn default() -> Self {
        let this = Self(scratch());
        // Another process writes it: a descriptor open here could leak into a thread's fork, and
        // keep the script from being run.
        let source = this.0.path().join("source");
        fs::write(&source, SCRIPT).unwrap();
        assert!(
            std::process::Command::new("cp")
                .arg(source)
                .arg(this.path())
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(this.path(), fs::Permissions::from_mode(0o755)).unwrap();
        this
    }
}

impl SteeredCriu {
    pub fn path(&self) -> String {
        self.0.path().join("criu").display().to_string()
    }

    /// While it is on, every dump and restore waits before it starts.
    pub fn hold(&self, on: bool) {
        self.set("holding", false);
        self.set("hold", on);
    }

    pub fn wait_until_holding(&self) {
        wait_until("CRIU is held", || self.0.path().join("holding").exists());
    }

    pub fn fail(&self, on: bool) {
        self.set("fail", on);
    }

    pub fn wait_until_failed(&self) {
        wait_until("CRIU has failed", || self.0.path().join("failed").exists());
    }

    fn set(&self, flag: &str, on: bool) {
        let path = self.0.path().join(flag);
        if on { fs::write(path, "").unwrap() } else { _ = fs::remove_file(path) }
    }
}
