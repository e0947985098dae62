#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    Failed { action: String, cause: String },
    /// It is the processes' own state that is in the way, and not a fault of the host.
    #[error("{0}")]
    Unsaveable(String),
    #[error(
        "{found}; Turnpoint needs CRIU 4.2.1 or later: `cargo xtask setup` installs it, and \
         `--criu PATH` chooses another"
    )]
    UnfitCriu { found: String },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(action: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::Failed { action: action.into(), cause: cause.into() }
    }
}

pub trait Context<T> {
    /// `action` completes "cannot …".
    fn context(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|error| {
            let mut cause = error.to_string();
            for deeper in std::iter::successors(error.source(), |error| error.source()) {
                if !cause.contains(&deeper.to_string()) {
                    cause = format!("{cause}: {deeper}");
                }
            }
            Error::new(action, cause)
        })
    }
}
