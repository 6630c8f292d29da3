//! Loading `libibverbs`, and its errors.

use std::{ffi::c_int, io, ptr::NonNull, sync::OnceLock};

use kvgate_rdma_sys::Verbs;

/// Why a verbs call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The library is missing, or lacks a function.
    #[error("cannot load libibverbs: {0}")]
    Load(String),
    /// The kernel has no device, or no installed provider drives it.
    #[error("there is no RDMA device (see `ibv_devices`, and install ibverbs-providers)")]
    NoDevice,
    /// No active port fits the selection.
    #[error("no active RDMA port matches {wanted}; there are: {found}")]
    NoMatch {
        /// What was asked for.
        wanted: String,
        /// The ports and GIDs that exist.
        found: String,
    },
    /// The library or the kernel refused.
    #[error("verbs could not {0}: {1}")]
    Call(&'static str, io::Error),
    /// The device cannot register so much in one piece.
    #[error("a region of {asked} bytes is over the device's maximum of {maximum}")]
    RegionTooLarge {
        /// The region's size.
        asked: u64,
        /// The device's `max_mr_size`.
        maximum: u64,
    },
    /// The caller broke a rule of this crate.
    #[error("{0}")]
    Misuse(&'static str),
    /// The peer's memory is not registered under that key, or not there.
    #[error("the peer's device refused the read")]
    RemoteAccess {
        /// The token of the chain that was refused.
        chain: u64,
    },
    /// A work request failed, and the queue pair with it.
    #[error("the queue pair failed: {0}")]
    Completion(String),
}

/// The process's `libibverbs`. It is never unloaded, because its provider plug-ins cannot be.
pub(crate) fn verbs() -> Result<&'static Verbs, Error> {
    static LIBRARY: OnceLock<Result<Verbs, String>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| {
        // SAFETY: the name is that of the stable ABI, which the bindings describe.
        unsafe { Verbs::new("libibverbs.so.1") }.map_err(|error| {
            std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
        })
    });
    library.as_ref().map_err(|cause| Error::Load(cause.clone()))
}

/// Checks the result of a call that returns null and sets `errno` on failure.
pub(crate) fn check_pointer<T>(action: &'static str, pointer: *mut T) -> Result<NonNull<T>, Error> {
    NonNull::new(pointer).ok_or_else(|| Error::Call(action, io::Error::last_os_error()))
}

/// Checks the result of a call that returns an error number, or -1 with `errno`, on failure.
pub(crate) fn check(action: &'static str, status: c_int) -> Result<(), Error> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::Call(action, io::Error::last_os_error())),
        number => Err(Error::Call(action, io::Error::from_raw_os_error(number.saturating_abs()))),
    }
}
