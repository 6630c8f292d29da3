//! Loading `libucp`, and its errors.

use std::{
    ffi::{CStr, OsString},
    fmt,
    mem::MaybeUninit,
    ptr,
    sync::OnceLock,
};

use kvgate_ucx_sys::{self as sys, Ucp};

use crate::{exit::InUse, loopback_route};

/// The environment variable that gives the path of `libucp`, in place of the usual search.
pub const LIBRARY_VARIABLE: &str = "KVTRANSFER_UCX_LIBRARY";
const OLDEST: Version = Version::new(1, 13, 0);
/// Older versions need a CUDA context on every thread that calls them.
const OLDEST_FOR_CUDA: Version = Version::new(1, 19, 0);

/// Why a UCX call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The library is missing, or lacks a function.
    #[error("cannot load UCX: {0}")]
    Load(String),
    /// The library is older than the bindings.
    #[error("UCX {0} is too old: {OLDEST} or later is needed")]
    TooOld(Version),
    /// The library is too old for GPU memory.
    #[error(
        "GPU memory needs UCX {OLDEST_FOR_CUDA} or later, and this is {0}: name a newer libucp in {LIBRARY_VARIABLE}"
    )]
    TooOldForCuda(Version),
    /// The context has no memory domain for GPU memory.
    #[error(
        "this UCX cannot use CUDA memory: name a libucp that was built with CUDA in \
         {LIBRARY_VARIABLE}, and check that a GPU is visible and that UCX_TLS allows cuda_copy"
    )]
    NoCuda,
    /// The mapping was registered with another context than the worker's.
    #[error("the destination is registered with another UCX context")]
    ForeignMapping,
    /// A peer's key is cut short or malformed.
    #[error("the peer's UCX key is malformed")]
    MalformedKey,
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
    /// The process is exiting, so UCX must not be called.
    #[error("the process is exiting")]
    Exiting,
    /// The peer has left too many operations unfinished.
    #[error("the UCX endpoint has too many unfinished operations")]
    Backlog,
    /// A range reaches outside its mapping.
    #[error("a range lies outside the mapped memory")]
    OutOfBounds,
}

/// A UCX release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The first number.
    pub major: u32,
    /// The second number.
    pub minor: u32,
    /// The third number.
    pub patch: u32,
}

impl Version {
    /// The release `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// The process's `libucp`. It is never unloaded: UCX keeps threads and signal handlers.
pub struct Library {
    pub(crate) api: Ucp,
    /// For functions of the `libucs` that it loaded, whose file may have any name.
    pub(crate) handle: libloading::Library,
    version: Version,
}

impl Library {
    /// Loads the library on the first call: the file that [`LIBRARY_VARIABLE`] names, or else
    /// `libucp.so.0` by the dynamic linker's usual search.
    pub fn load() -> Result<&'static Self, Error> {
        static LIBRARY: OnceLock<Result<Library, Error>> = OnceLock::new();
        LIBRARY.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    /// The path in [`LIBRARY_VARIABLE`], if it has one.
    pub fn chosen_path() -> Option<OsString> {
        std::env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty())
    }

    fn open() -> Result<Self, Error> {
        let _in_use = InUse::begin()?;
        let path = Self::chosen_path().unwrap_or_else(|| "libucp.so.0".into());
        let load_error = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            Error::Load(cause.unwrap_or_else(|| error.to_string()))
        };
        // SAFETY: the file is UCX's library, whose stable ABI the bindings describe.
        let handle = keeping_sighup_handler(|| unsafe { libloading::Library::new(&path) });
        let handle = handle.map_err(load_error)?;
        // SAFETY: as above.
        let api = unsafe { Ucp::new(&path) }.map_err(load_error)?;
        // SAFETY: UCX returns a static C string.
        let text = unsafe { CStr::from_ptr(api.ucp_get_version_string()) }.to_string_lossy();
        let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
        let mut next_number = || numbers.next().unwrap_or(0);
        let version = Version::new(next_number(), next_number(), next_number());
        if version < OLDEST {
            return Err(Error::TooOld(version));
        }
        // Without this only loopback fails, with UCX's own message. Other hosts can still be reached.
        let _ = loopback_route::repair(&handle, version);
        Ok(Self { api, handle, version })
    }

    /// The version that was loaded.
    pub fn version(&self) -> Version {
        self.version
    }

    pub(crate) fn check_version_for_cuda(&self) -> Result<(), Error> {
        if self.version < OLDEST_FOR_CUDA {
            Err(Error::TooOldForCuda(self.version))
        } else {
            Ok(())
        }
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

/// Runs `load`, and then puts back the process's own SIGHUP handler.
///
/// As it loads, UCX takes that signal to raise its log level. A server reloads its settings on it.
fn keeping_sighup_handler<T>(load: impl FnOnce() -> T) -> T {
    let mut handler = MaybeUninit::uninit();
    // SAFETY: this only reads the current action into `handler`.
    let is_saved = unsafe { libc::sigaction(libc::SIGHUP, ptr::null(), handler.as_mut_ptr()) } == 0;
    let loaded = load();
    if is_saved {
        // SAFETY: `handler` holds the action that was in force a moment ago.
        unsafe { libc::sigaction(libc::SIGHUP, handler.as_ptr(), ptr::null_mut()) };
    }
    loaded
}
