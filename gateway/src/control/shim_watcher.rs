//! Follows a decode shim's stream of reports, and tells it when the scheduler grants its drain.

use std::sync::Arc;

use kvgate_protocol::shim::Phase;
use kvgate_scheduler::{DrainState, ShimPhase};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    dispatch::Dispatcher,
    upstream::{ShimLink, Worker},
};

pub(super) struct ShimWatcher {
    shim: Arc<ShimLink>,
    task: AbortOnDropHandle<()>,
}

impl ShimWatcher {
    /// Makes `current` a running watcher of the worker's shim, or `None` if it has no shim.
    pub(super) fn renew(
        current: &mut Option<Self>,
        dispatcher: &Arc<Dispatcher>,
        worker: &Arc<Worker>,
    ) {
        let shim = worker.shim();
        let is_current = match (&*current, &shim) {
            (Some(watcher), Some(shim)) => {
                Arc::ptr_eq(&watcher.shim, shim) && !watcher.task.is_finished()
            }
            (watcher, shim) => watcher.is_none() && shim.is_none(),
        };
        if is_current {
            return;
        }
        *current = None;
        *worker.memory.lock() = None;
        set_phase(
            dispatcher,
            worker,
            if shim.is_some() { ShimPhase::Silent } else { ShimPhase::Serving },
        );
        *current = shim.map(|shim| {
            let task = follow(Arc::clone(dispatcher), Arc::clone(worker), Arc::clone(&shim));
            Self { shim, task: AbortOnDropHandle::new(tokio::spawn(task)) }
        });
    }
}

async fn follow(dispatcher: Arc<Dispatcher>, worker: Arc<Worker>, shim: Arc<ShimLink>) {
    if let Ok(mut stream) = shim.watch().await {
        while let Ok(Some(accounts)) = stream.message().await {
            let phase = match accounts.phase() {
                Phase::Serving => ShimPhase::Serving,
                Phase::WantsDrain => ShimPhase::WantsDrain,
                Phase::Draining | Phase::Drained => ShimPhase::Draining,
                Phase::Unspecified => ShimPhase::Silent,
            };
            worker.liveness.set_about_to_restart(accounts.is_drain_ending);
            *worker.memory.lock() = Some(accounts);
            // The shim repeats its request each second, so a grant that is lost is sent again.
            if set_phase(&dispatcher, &worker, phase) == DrainState::Granted
                && let Err(error) = shim.grant_drain().await
            {
                tracing::warn!(worker = %worker.url, "cannot grant a shim its drain: {error}");
            }
        }
    }
    *worker.memory.lock() = None;
    set_phase(&dispatcher, &worker, ShimPhase::Silent);
    worker.request_check();
}

fn set_phase(dispatcher: &Arc<Dispatcher>, worker: &Worker, phase: ShimPhase) -> DrainState {
    if phase != ShimPhase::Draining {
        worker.liveness.set_about_to_restart(false);
    }
    let (before, after) =
        dispatcher.update_fleet(|fleet, now| fleet.on_shim_phase(worker.id, phase, now));
    if !before.is_out() && after.is_out() {
        tracing::warn!(worker = %worker.url, "a decode worker drains for a restart");
    } else if before.is_out() && after == DrainState::Serving {
        tracing::info!(worker = %worker.url, "a decode worker is back from its restart");
        worker.request_check();
    }
    after
}
