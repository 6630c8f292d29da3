//! Why a call fails.

use crate::version::{OLDEST, OLDEST_FOR_CUDA, Version};

/// The environment variable that gives the path of `libucp`, in place of the usual search.
pub const LIBRARY_VARIABLE: &str = "KVTRANSFER_UCX_LIBRARY";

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
