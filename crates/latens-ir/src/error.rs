//! Failures, and the user's line that they belong to.

use std::error::Error as StdError;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// The result of a `latens` call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The root cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes, ranks or axes do not fit.
    Shape,
    /// The op does not take that dtype, or the value does not fit it.
    DType,
    /// An index is out of range.
    Index,
    /// An argument is outside the op's domain.
    InvalidArgument,
    /// A factorisation failed.
    Linalg,
    /// The memory could not be had.
    OutOfMemory,
    /// The device is missing or has failed, or tensors are on different devices.
    Device,
    /// A file could not be read or written.
    Io,
    /// A bug in `latens`.
    Internal,
    /// The user's own error.
    Other,
}

/// A public op, and the user's line that called it.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// The op's name.
    pub op: &'static str,
    /// The call.
    pub location: &'static Location<'static>,
}

impl Site {
    /// The site of the caller's call to `op`.
    #[track_caller]
    pub fn here(op: &'static str) -> Site {
        Site { op, location: Location::caller() }
    }
}

/// Any failure of `latens`. It is cheap to clone, and `Debug` prints the same text as `Display`.
#[derive(Clone)]
pub struct Error(Arc<Repr>);

enum Repr {
    Direct { kind: ErrorKind, detail: Detail, site: Option<Site> },
    Deferred(AsyncError),
}

#[derive(Clone)]
enum Detail {
    Message(String),
    Foreign(Arc<dyn StdError + Send + Sync>),
}

impl Error {
    /// An error with a message.
    ///
    /// ```
    /// # use latens_ir::{Error, ErrorKind};
    /// let error = Error::new(ErrorKind::Shape, "the batch is empty");
    /// assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Shape, "the batch is empty"));
    /// ```
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Self::direct(kind, Detail::Message(message.into()), None)
    }

    /// Wraps any other error, with kind [`ErrorKind::Other`].
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Error {
        Self::direct(ErrorKind::Other, Detail::Foreign(error.into().into()), None)
    }

    /// The root cause.
    pub fn kind(&self) -> ErrorKind {
        match &*self.0 {
            Repr::Direct { kind, .. } => *kind,
            Repr::Deferred(error) => error.cause.kind(),
        }
    }

    /// The user's line that recorded the failing op, if an op failed.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.site().map(|site| site.location)
    }

    /// The details of a failure that came back later than the call that caused it.
    pub fn as_async(&self) -> Option<&AsyncError> {
        match &*self.0 {
            Repr::Direct { .. } => None,
            Repr::Deferred(error) => Some(error),
        }
    }

    /// Attributes the error to `site`, unless it has one.
    #[doc(hidden)]
    #[cold]
    pub fn at(self, site: Site) -> Error {
        match &*self.0 {
            Repr::Direct { kind, detail, site: None } => Self::direct(*kind, detail.clone(), Some(site)),
            _ => self,
        }
    }

    /// The same failure, reported after the call at `site` had returned.
    #[doc(hidden)]
    pub fn deferred(self, site: Site) -> Error {
        if self.as_async().is_some() {
            return self;
        }
        Error(Arc::new(Repr::Deferred(AsyncError { site, cause: self.at(site) })))
    }

    fn direct(kind: ErrorKind, detail: Detail, site: Option<Site>) -> Error {
        Error(Arc::new(Repr::Direct { kind, detail, site }))
    }

    /// What went wrong, without where.
    #[doc(hidden)]
    pub fn message(&self) -> String {
        match &*self.0 {
            Repr::Direct { kind, detail, .. } => Self::direct(*kind, detail.clone(), None).to_string(),
            Repr::Deferred(error) => error.cause.message(),
        }
    }

    #[doc(hidden)]
    pub fn site(&self) -> Option<Site> {
        match &*self.0 {
            Repr::Direct { site, .. } => *site,
            Repr::Deferred(error) => Some(error.site),
        }
    }
}

/// Builds an [`Error`] from a kind's name and a format string.
#[macro_export]
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`err!`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::err!($($error)+));
        }
    };
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Repr::Deferred(error) => fmt::Display::fmt(error, f),
            Repr::Direct { detail, site, .. } => {
                if let Some(site) = site {
                    write!(f, "{} at {}: ", site.op, site.location)?;
                }
                match detail {
                    Detail::Message(message) => f.write_str(message),
                    Detail::Foreign(error) => fmt::Display::fmt(error, f),
                }
            }
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &*self.0 {
            Repr::Deferred(error) => error.source(),
            Repr::Direct { detail: Detail::Foreign(error), .. } => error.source(),
            Repr::Direct { .. } => None,
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Self::direct(ErrorKind::Io, Detail::Foreign(Arc::new(error)), None)
    }
}

/// A failure that was found after the call that recorded the op had returned.
#[derive(Clone, thiserror::Error)]
#[error(
    "{cause}\nThis failure was deferred. To get it at the call, use \
     set_async_level(AsyncLevel::Sync) or set LATENS_ASYNC_LEVEL=0."
)]
pub struct AsyncError {
    site: Site,
    #[source]
    cause: Error,
}

impl AsyncError {
    /// The name of the op that failed.
    pub fn op(&self) -> &'static str {
        self.site.op
    }

    /// The user's line that recorded it.
    pub fn location(&self) -> &'static Location<'static> {
        self.site.location
    }

    /// The error that the call would have returned at level 0.
    pub fn cause(&self) -> &Error {
        &self.cause
    }
}

impl fmt::Debug for AsyncError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
