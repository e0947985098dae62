//! Says what was being done when a system call failed.

use std::{io, os::unix::ffi::OsStrExt, path::Path};

use turnpoint_model::printable;

use crate::{Error, Result};

pub trait Context<T> {
    /// `action` completes "cannot …".
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;

    /// For the common "cannot VERB PATH".
    fn on(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action(), cause: cause.into() })
    }

    fn on(self, verb: &str, path: &Path) -> Result<T> {
        self.doing(|| format!("{verb} {}", shown(path)))
    }
}

pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

/// For a removal, which has nothing left to do if its target is gone.
pub fn unless_missing(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Turns "no space left on device" into an error that says what to do.
pub fn explain_full<T>(result: Result<T>, why: impl FnOnce() -> String) -> Result<T> {
    result.map_err(|error| match error {
        Error::Io { action, cause } if is_out_of_space(&cause) => {
            Error::NoSpace(format!("cannot {action}: {}", why()))
        }
        other => other,
    })
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
