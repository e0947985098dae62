use tonic::{Code, Status, metadata::MetadataValue};
use turnpoint_engine::ImageError;
use turnpoint_model::{BadName, ManifestError, TurnNumber};

/// Each variant has its value of the `turnpoint-reason` trailer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Exists(String),
    #[error("the sandbox has crashed; `turnpoint restore` brings it back")]
    NotRunning,
    #[error("the sandbox has crashed, and was not recovered: {0}")]
    NotRecovered(String),
    #[error(
        "the host is drained for a shutdown; try again once it is back, or after `turnpoint drain --cancel`"
    )]
    Drained,
    #[error("{0}")]
    Rewound(String),
    #[error(
        "turn {0} is not durable: {1}; try again, or go on without it with `turnpoint gate --waive`"
    )]
    NotDurable(TurnNumber, String),
    #[error("turn {0} was still being saved at the gate's deadline of {1:?}; try again")]
    Overdue(TurnNumber, std::time::Duration),
    #[error("{0}")]
    NoSpace(String),
    #[error("{0}")]
    Refused(String),
    #[error("another client has taken this agent over")]
    Fenced,
    #[error("{0}")]
    Escalated(String),
    #[error(
        "this needs a token that is known and has not expired; `turnpoint token create` makes one"
    )]
    Unauthenticated,
    #[error("{0}")]
    Denied(String),
    #[error("the sandbox has gone to another host; try again")]
    Moved,
    /// The catalog, the remote store or another host is away.
    #[error("{0}")]
    Unavailable(String),
    /// A refusal, because something stored is not as it was.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn collected(turn: TurnNumber) -> Self {
        Self::NotFound(format!(
            "the checkpoint of turn {turn} has been collected; `turnpoint pin` keeps one from that"
        ))
    }

    pub(crate) fn kind(&self) -> (Code, &'static str) {
        match self {
            Self::Invalid(_) => (Code::InvalidArgument, "INVALID"),
            Self::NotFound(_) => (Code::NotFound, "NOT_FOUND"),
            Self::Exists(_) => (Code::AlreadyExists, "EXISTS"),
            Self::Rewound(_) => (Code::FailedPrecondition, "REWOUND"),
            Self::NotRecovered(_) => (Code::FailedPrecondition, "NOT_RECOVERED"),
            Self::NotRunning => (Code::FailedPrecondition, "NOT_RUNNING"),
            Self::NotDurable(..) | Self::Overdue(..) => (Code::FailedPrecondition, "NOT_DURABLE"),
            Self::Drained => (Code::Unavailable, "DRAINED"),
            Self::Moved => (Code::Unavailable, "MOVED"),
            Self::Unavailable(_) => (Code::Unavailable, "UNAVAILABLE"),
            Self::NoSpace(_) => (Code::ResourceExhausted, "NO_SPACE"),
            Self::Refused(_) => (Code::FailedPrecondition, "REFUSED"),
            Self::Damaged(_) => (Code::DataLoss, "CORRUPT"),
            Self::Fenced => (Code::FailedPrecondition, "FENCED"),
            Self::Escalated(_) => (Code::FailedPrecondition, "ESCALATED"),
            Self::Unauthenticated => (Code::Unauthenticated, "UNAUTHENTICATED"),
            Self::Denied(_) => (Code::PermissionDenied, "DENIED"),
            Self::Failed(_) => (Code::Internal, "FAILED"),
        }
    }

    pub(crate) fn http_status(&self) -> u16 {
        match self {
            Self::Invalid(_) => 400,
            Self::Unauthenticated => 401,
            Self::Denied(_) => 403,
            Self::NotFound(_) => 404,
            Self::NotDurable(..) | Self::Overdue(..) | Self::Drained | Self::NoSpace(_) => 503,
            Self::Moved | Self::Unavailable(_) => 503,
            Self::Failed(_) => 500,
            _ => 409,
        }
    }

    pub(crate) fn superseded() -> Self {
        turnpoint_catalog::Error::Stale.into()
    }
}

impl From<turnpoint_engine::Error> for Error {
    fn from(error: turnpoint_engine::Error) -> Self {
        if let Some(remote) = error.cause().and_then(of_the_store) {
            return remote.into();
        }
        let words = error.to_string();
        match error {
            turnpoint_engine::Error::Gone => Self::NotRunning,
            turnpoint_engine::Error::Corrupt(_) => Self::Damaged(words),
            turnpoint_engine::Error::Newer(_) | turnpoint_engine::Error::Unfit(_) => {
                Self::Refused(words)
            }
            turnpoint_engine::Error::Image(ImageError::Bad(_)) => Self::Invalid(words),
            turnpoint_engine::Error::Image(ImageError::NotFound(_)) => Self::NotFound(words),
            turnpoint_engine::Error::Image(ImageError::LoginRefused(_)) => Self::Refused(words),
            _ if error.is_no_space() => Self::NoSpace(words),
            _ if error.is_bad_root() => Self::Invalid(words),
            _ => Self::Failed(words),
        }
    }
}

impl From<turnpoint_catalog::Error> for Error {
    fn from(error: turnpoint_catalog::Error) -> Self {
        use turnpoint_catalog::Error as Catalog;
        let words = error.to_string();
        match error {
            Catalog::Exists(_) => Self::Exists(words),
            Catalog::Manifest(_, ManifestError::Corrupt(_)) => Self::Damaged(words),
            Catalog::Stale | Catalog::Manifest(..) | Catalog::Newer | Catalog::Refused(_) => {
                Self::Refused(words)
            }
            Catalog::Moved => Self::Moved,
            Catalog::Unreachable(_) => Self::Unavailable(words),
            Catalog::NoSpace => Self::NoSpace(words),
            Catalog::Database(_) => Self::Failed(words),
        }
    }
}

impl From<&turnpoint_remote::Error> for Error {
    fn from(error: &turnpoint_remote::Error) -> Self {
        match error {
            turnpoint_remote::Error::Unreachable(_) => Self::Unavailable(error.to_string()),
            turnpoint_remote::Error::Damaged(..) => Self::Damaged(error.to_string()),
            _ => Self::Refused(error.to_string()),
        }
    }
}

impl From<turnpoint_remote::Error> for Error {
    fn from(error: turnpoint_remote::Error) -> Self {
        (&error).into()
    }
}

/// For a copy to or from the remote store.
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        turnpoint_engine::Error::Io { action: "copy a part of a checkpoint".into(), cause }.into()
    }
}

fn of_the_store(cause: &std::io::Error) -> Option<&turnpoint_remote::Error> {
    cause.get_ref()?.downcast_ref()
}

impl From<BadName> for Error {
    fn from(error: BadName) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Failed(format!("the daemon has a bug: {error}"))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (code, reason) = error.kind();
        let mut status = Self::new(code, error.to_string());
        status
            .metadata_mut()
            .insert(turnpoint_proto::REASON_KEY, MetadataValue::from_static(reason));
        status
    }
}
