//! What a node shares with its pools and tasks.

use std::sync::Arc;

use kvtransfer::Faults;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    errors::{Error, raise},
    process::Process,
};

pub(crate) struct Shared {
    pub(crate) process: &'static Process,
    pub(crate) node: Mutex<Option<Arc<kvtransfer::Node>>>,
    pub(crate) faults: Faults,
    pub(crate) tasks: TaskTracker,
    pub(crate) closing: CancellationToken,
}

impl Shared {
    pub(crate) fn node(&self) -> PyResult<Arc<kvtransfer::Node>> {
        self.node.lock().clone().ok_or_else(|| raise::<Error>("the node is closed"))
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(task, self.process.runtime.handle());
    }
}
