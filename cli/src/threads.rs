//! The gateway's threads, each with a runtime of its own.
//!
//! A request then stays on one thread from socket to socket. Relaying a token is so little work
//! that waking a second thread for it, as a shared runtime does, costs two fifths more.

use std::{future::pending, io, sync::OnceLock, thread};

use tokio::runtime::{Builder, Handle};

static STARTED: OnceLock<Vec<Handle>> = OnceLock::new();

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
    Ok(STARTED.get_or_init(|| handles).clone())
}

/// The tasks on those threads.
pub(crate) fn tasks() -> usize {
    STARTED.get().into_iter().flatten().map(|runtime| runtime.metrics().num_alive_tasks()).sum()
}
