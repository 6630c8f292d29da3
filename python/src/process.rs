//! What all the nodes of a process share: a runtime, and one ledger, which the shim finds by pid.

use kvtransfer::Ledger;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::errors::{Error, TransportError, raise};

/// The TCP transport copies on these threads, one for each of its sockets to a peer. They sleep
/// when there is no transfer.
const THREADS_MAX: usize = 4;

pub(crate) struct Process {
    pid: u32,
    pub(crate) runtime: Runtime,
    pub(crate) ledger: Ledger,
}

impl Process {
    pub(crate) fn is_current(&self) -> bool {
        self.pid == std::process::id()
    }

    /// A child of `fork` has none of its parent's threads, so it gets its own.
    pub(crate) fn current() -> PyResult<&'static Self> {
        static CURRENT: Mutex<Option<&Process>> = Mutex::new(None);
        let mut current = CURRENT.lock();
        let pid = std::process::id();
        if let Some(process) = current.filter(|process| process.is_current()) {
            return Ok(process);
        }
        let threads =
            std::thread::available_parallelism().map_or(1, usize::from).clamp(2, THREADS_MAX);
        let mut builder = Builder::new_multi_thread();
        let runtime =
            builder.worker_threads(threads).thread_name("kvtransfer").enable_all().build()?;
        // The engine allocates the memory and decides how much, so the ledger sets no budget.
        let ledger = Ledger::new(u64::MAX);
        let serving = {
            let _inside = runtime.enter();
            ledger
                .serve()
                .map_err(|error| raise::<TransportError>(format!("no ledger socket: {error}")))?
        };
        runtime.spawn(serving);
        Ok(*current.insert(Box::leak(Box::new(Self { pid, runtime, ledger }))))
    }
}

/// This process's ledger, as JSON.
#[pyfunction]
pub(crate) fn ledger() -> PyResult<String> {
    serde_json::to_string(&Process::current()?.ledger.snapshot()).map_err(raise::<Error>)
}
