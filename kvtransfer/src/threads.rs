//! Runs copying and hashing on a bounded number of threads, away from the runtime's own.

use std::{num::NonZero, sync::LazyLock, thread};

use tokio::sync::Semaphore;

/// More threads would only contend for the memory bus.
const THREADS_MAX: usize = 8;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
static HASHING: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(cores().min(THREADS_MAX)));

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    *CORES
}

/// Runs `job` when one of the process's hashing threads is free. `None` if the runtime has stopped.
pub(crate) async fn run_hashing<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let _permit = HASHING.acquire().await.ok()?;
    tokio::task::spawn_blocking(job).await.ok()
}
