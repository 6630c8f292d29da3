//! Follows a decode shim's stream, and grants its drains.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use kvgate_protocol::{Leg, shim::Phase};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Fleet, Worker,
    drains::{Peer, Turn, may_drain},
    shim::ShimLink,
};
use crate::Shared;

pub(super) struct Watcher {
    shim: Arc<ShimLink>,
    task: AbortOnDropHandle<()>,
}

impl Watcher {
    /// Makes `current` a running watcher of `shim`, or none if the worker has no shim.
    pub(super) fn renew(
        current: &mut Option<Self>,
        shared: &Arc<Shared>,
        worker: &Arc<Worker>,
        shim: Option<&Arc<ShimLink>>,
    ) {
        let is_right =
            |(it, shim): (&Self, _)| Arc::ptr_eq(&it.shim, shim) && !it.task.is_finished();
        if current.as_ref().zip(shim).is_some_and(is_right) {
            return;
        }
        (*current, *worker.accounts.lock()) = (None, None);
        let phase = if shim.is_some() { Phase::Unspecified } else { Phase::Serving };
        shared.fleet.on_phase(worker, phase);
        *current = shim.map(|shim| {
            let task =
                tokio::spawn(follow(Arc::clone(shared), Arc::clone(worker), Arc::clone(shim)));
            Self { shim: Arc::clone(shim), task: AbortOnDropHandle::new(task) }
        });
    }
}

async fn follow(shared: Arc<Shared>, worker: Arc<Worker>, shim: Arc<ShimLink>) {
    if let Ok(mut stream) = shim.watch().await {
        while let Ok(Some(accounts)) = stream.message().await {
            let phase = accounts.phase();
            *worker.accounts.lock() = Some(accounts);
            // The shim repeats its wish each second, so a grant that is lost is sent again.
            if shared.fleet.on_phase(&worker, phase) == Turn::Granted
                && let Err(error) = shim.grant_drain().await
            {
                tracing::warn!(worker = %worker.url, "cannot grant a shim its drain: {error}");
            }
        }
    }
    *worker.accounts.lock() = None;
    shared.fleet.on_phase(&worker, Phase::Unspecified);
    worker.suspected.notify_one();
}

impl Fleet {
    fn on_phase(&self, worker: &Worker, phase: Phase) -> Turn {
        let (_granting, now) = (self.granting.lock(), Instant::now());
        let mut turn = worker.drain_turn.lock().after(phase, now);
        if matches!(turn, Turn::Wanting { .. }) && may_drain(turn, &self.peers(worker), now) {
            turn = Turn::Granted;
        }
        *worker.drain_turn.lock() = turn;
        match (worker.restarting.swap(turn.is_out(), Relaxed), turn) {
            (false, Turn::Granted | Turn::Out) => {
                tracing::warn!(worker = %worker.url, "a decode worker drains for a restart");
            }
            (true, Turn::Serving) => {
                tracing::info!(worker = %worker.url, "a decode worker is back from its restart");
                worker.suspected.notify_one();
            }
            _ => {}
        }
        turn
    }

    fn peers(&self, worker: &Worker) -> Vec<Peer> {
        // Replicas may know a shim by different addresses, but by one incarnation.
        let identity = |worker: &Worker| {
            let facts = worker.facts.read();
            (facts.models.clone(), facts.shim.as_ref().map(|shim| shim.incarnation.clone()))
        };
        let (models, rank) = identity(worker);
        let roster = self.roster(Leg::Decode);
        let others = roster.workers.iter().filter(|other| other.key != worker.key);
        let peers = others.filter_map(|other| {
            let (its_models, its_rank) = identity(other);
            (its_models == models || !self.has_several_models.load(Relaxed)).then(|| Peer {
                turn: *other.drain_turn.lock(),
                is_available: other.is_available(),
                goes_first: its_rank < rank,
            })
        });
        peers.collect()
    }
}
