use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a daemon is serving {0} already; stop it first")]
    Locked(PathBuf),
    #[error("{0} holds other files, and is not a state directory; choose a new or empty one")]
    Foreign(PathBuf),
    #[error("anyone may write to {0}; choose a state directory of its own")]
    Exposed(PathBuf),
    #[error("the sandbox has crashed")]
    Gone,
    /// What was stored is not what is there now.
    #[error("{0}")]
    Corrupt(String),
    /// A later release stored it.
    #[error("{0}")]
    Newer(String),
    /// The host lacks something, or is not one that a checkpoint fits.
    #[error("{0}")]
    Unfit(String),
    #[error("the microVM's guest did not answer in time; `serve --guest-deadline` gives it longer")]
    Silent,
    /// The shim's own account, or a guest's.
    #[error("{0}")]
    Shim(String),
    #[error("cannot save the processes: {0}")]
    Unsaveable(String),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error(transparent)]
    Files(#[from] turnpoint_filesystem::Error),
    #[error(transparent)]
    Image(#[from] turnpoint_oci::Error),
    #[error(transparent)]
    Host(#[from] turnpoint_shim::Error),
    #[error(transparent)]
    Inspector(#[from] turnpoint_inspector::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_no_space(&self) -> bool {
        use turnpoint_filesystem::Error as Files;
        use turnpoint_oci::Error as Image;
        match self {
            Self::Files(Files::NoSpace(_)) | Self::Image(Image::Files(Files::NoSpace(_))) => true,
            Self::Io { cause, .. }
            | Self::Image(Image::Cache(cause))
            | Self::Files(Files::Io { cause, .. }) => {
                matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
            }
            _ => false,
        }
    }

    /// The failure of a system call, or of a reader or writer that the engine was given.
    pub fn cause(&self) -> Option<&io::Error> {
        match self {
            Self::Io { cause, .. } | Self::Files(turnpoint_filesystem::Error::Io { cause, .. }) => {
                Some(cause)
            }
            _ => None,
        }
    }

    pub fn is_bad_root(&self) -> bool {
        matches!(self, Self::Files(turnpoint_filesystem::Error::BadRoot(_)))
    }
}

pub trait Context<T> {
    /// `action` completes "cannot …".
    fn context(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action.into(), cause: cause.into() })
    }
}
