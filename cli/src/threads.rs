//! The gateway's threads, each with a runtime of its own.
//!
//! A request stays on one thread from the client's socket to the worker's. A shared runtime would
//! wake a second thread for each token, which costs about 40% more CPU.

use std::{future::pending, io, sync::OnceLock, thread};

use tokio::runtime::{Builder, Handle};

static RUNTIMES: OnceLock<Vec<Handle>> = OnceLock::new();

/// Starts `count` threads, which last as long as the process.
pub(crate) fn start(count: usize) -> io::Result<Vec<Handle>> {
    let start_one = |_| {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let thread = thread::Builder::new().name("kvgate-serve".into());
        thread.spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(handle)
    };
    let handles = (0..count).map(start_one).collect::<io::Result<_>>()?;
    Ok(RUNTIMES.get_or_init(|| handles).clone())
}

/// The number of tasks that are alive on the gateway's threads.
pub(crate) fn tasks() -> usize {
    RUNTIMES.get().into_iter().flatten().map(|runtime| runtime.metrics().num_alive_tasks()).sum()
}
