//! What all sources of workers have in common.

use futures_util::future::BoxFuture;
use kvgate_stored::FileError;

use crate::config::WorkerSpec;

/// Why a source could not list its workers.
#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    /// The workers file is bad.
    #[error(transparent)]
    File(#[from] FileError),
    /// A DNS name has no answer.
    #[error("cannot resolve {0}: {1}")]
    Dns(String, String),
    /// The API server cannot be found, or refuses.
    #[error("Kubernetes: {0}")]
    Kubernetes(String),
}

pub(super) trait Source: Send {
    /// All its workers: at once the first time, and after that when they may have changed.
    fn next(&mut self) -> BoxFuture<'_, Result<Vec<WorkerSpec>, DiscoveryError>>;
}
