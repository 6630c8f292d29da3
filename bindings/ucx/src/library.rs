//! Loading `libucp`, and its errors.

use std::{ffi::CStr, fmt, sync::OnceLock};

use kvgate_ucx_sys::{self as sys, Ucp};

const OLDEST: Version = Version { major: 1, minor: 13 };

/// Why a UCX call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The library is missing, or lacks a function.
    #[error("cannot load UCX: {0}")]
    Load(String),
    /// The library is older than the bindings.
    #[error("UCX {0} is too old: {OLDEST} or later is needed")]
    TooOld(Version),
    /// UCX returned an error status.
    #[error("UCX could not {action}: {status}")]
    Status {
        /// What was being done.
        action: &'static str,
        /// UCX's name for the status.
        status: String,
    },
    /// The endpoint has been closed.
    #[error("the UCX endpoint is closed")]
    Closed,
    /// The peer has left too many operations unfinished.
    #[error("the UCX endpoint has too many unfinished operations")]
    Backlog,
    /// A range reaches outside its mapping.
    #[error("a range lies outside the mapped memory")]
    OutOfBounds,
}

/// A UCX release, without its patch number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The first number.
    pub major: u32,
    /// The second number.
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The process's `libucp`. It is never unloaded: UCX keeps threads and signal handlers.
pub struct Library {
    pub(crate) api: Ucp,
    version: Version,
}

impl Library {
    /// Loads the library on the first call, by the dynamic linker's usual search.
    pub fn load() -> Result<&'static Self, Error> {
        static LIBRARY: OnceLock<Result<Library, Error>> = OnceLock::new();
        LIBRARY.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self, Error> {
        // SAFETY: the name is that of UCX's stable ABI, which the bindings describe.
        let api = unsafe { Ucp::new("libucp.so.0") }.map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            Error::Load(cause.unwrap_or_else(|| error.to_string()))
        })?;
        // SAFETY: UCX returns a static C string.
        let text = unsafe { CStr::from_ptr(api.ucp_get_version_string()) }.to_string_lossy();
        let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
        let version =
            Version { major: numbers.next().unwrap_or(0), minor: numbers.next().unwrap_or(0) };
        if version < OLDEST {
            return Err(Error::TooOld(version));
        }
        Ok(Self { api, version })
    }

    /// The version that was loaded.
    pub fn version(&self) -> Version {
        self.version
    }

    pub(crate) fn check(
        &self,
        action: &'static str,
        status: sys::ucs_status_t,
    ) -> Result<(), Error> {
        if status == sys::UCS_OK { Ok(()) } else { Err(self.error(action, status)) }
    }

    pub(crate) fn error(&self, action: &'static str, status: sys::ucs_status_t) -> Error {
        // SAFETY: UCX returns a static C string for any value.
        let status = unsafe { CStr::from_ptr(self.api.ucs_status_string(status)) };
        Error::Status { action, status: status.to_string_lossy().into_owned() }
    }
}
