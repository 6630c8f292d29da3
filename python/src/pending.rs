//! Something under way, for Python to poll or wait for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

/// How soon a wait notices Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Outcome {
    json: Mutex<Option<String>>,
    known: Condvar,
}

impl Outcome {
    pub(crate) fn set(&self, json: String) {
        *self.json.lock() = Some(json);
        self.known.notify_all();
    }

    fn wait(&self, time: Duration) -> Option<String> {
        let mut json = self.json.lock();
        self.known.wait_while_for(&mut json, |json| json.is_none(), time);
        json.clone()
    }
}

#[pyclass(frozen, module = "kvtransfer._native")]
pub(crate) struct Pending {
    pub(crate) outcome: Arc<Outcome>,
    pub(crate) cancelled: CancellationToken,
}

#[pymethods]
impl Pending {
    /// The outcome as JSON, or `None` if it has not come within `seconds`.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<String>> {
        let limit = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let start = Instant::now();
        loop {
            let left = limit.saturating_sub(start.elapsed());
            let outcome = py.detach(|| self.outcome.wait(left.min(SIGNAL_INTERVAL)));
            if outcome.is_some() || left <= SIGNAL_INTERVAL {
                return Ok(outcome);
            }
            py.check_signals()?;
        }
    }

    fn cancel(&self) {
        self.cancelled.cancel();
    }
}
