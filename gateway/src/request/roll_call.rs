//! Finds out which workers have died together with a stream's own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvgate_scheduler::WorkerId;
use tokio::time::{sleep, timeout};

use crate::{dispatch::Dispatcher, upstream::Worker};

/// A worker that has not passed a check within this time is taken for dead.
const CHECK_TIME_MAX: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Has these workers checked at once, and returns those that do not pass. All streams that ask at
/// about the same time share one check of each worker.
pub(super) async fn missing(dispatcher: &Dispatcher, workers: &[Arc<Worker>]) -> Vec<WorkerId> {
    let start = Instant::now();
    workers.iter().for_each(|worker| worker.request_check());
    let has_passed = |worker: &Worker| worker.liveness.was_alive_after(start);
    let is_down =
        |worker: &Worker| !dispatcher.with_fleet(|fleet, _| fleet.is_available(worker.id));
    let all_are_checked = async {
        while !workers.iter().all(|worker| has_passed(worker) || is_down(worker)) {
            sleep(POLL_INTERVAL).await;
        }
    };
    let _ = timeout(CHECK_TIME_MAX, all_are_checked).await;
    workers.iter().filter(|worker| !has_passed(worker)).map(|worker| worker.id).collect()
}
