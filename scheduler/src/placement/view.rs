//! Ranks the workers for one request.

use crate::{
    config::Routing,
    ids::{Time, WorkerId},
    policy::Target,
    pools::Scope,
    request::{PrefillNeed, RoutingRequest},
    worker::{Worker, Workers},
};

/// How good a worker is for a request, best first. A request uses only the best tier that has any
/// worker, and waits if all workers of that tier are full. So an open breaker steers traffic away
/// from a worker, but that worker is still tried if there is no better one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Good,
    /// It has failed this request.
    Tried,
    /// Its breaker is open, or that of its pair, or it has failed its last check, or it gives no
    /// output.
    Failing,
    StandIn,
    /// For a pool: it has no prefill worker.
    NoPrefill,
}

/// The workers of one role, as one request sees them.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) workers: &'a Workers,
    pub(super) scope: Scope,
    pub(super) request: &'a RoutingRequest,
    pub(super) now: Time,
    pub(super) pair_allows: &'a dyn Fn(WorkerId, &Worker) -> bool,
}

impl View<'_> {
    /// `None` if the worker cannot have the request at all.
    pub(super) fn tier(&self, id: WorkerId) -> Option<Tier> {
        let worker = &self.workers[id];
        if !self.request.allows(id, worker.role, worker.pairing.revision)
            || !self.scope.includes(id, worker)
        {
            None
        } else if !worker.is_available() {
            worker.can_stand_in().then_some(Tier::StandIn)
        } else if worker.health.is_suspect()
            || !worker.health.breaker_allows(self.now)
            || !worker.silence.allows(self.now)
            || !(self.pair_allows)(id, worker)
        {
            Some(Tier::Failing)
        } else if self.request.tried.contains(&id) {
            Some(Tier::Tried)
        } else {
            Some(Tier::Good)
        }
    }

    pub(super) fn best_tier(&self, targets: &[Target]) -> Option<Tier> {
        let mut best = None;
        for tier in targets.iter().filter_map(|target| self.tier(target.worker)) {
            best = Some(best.map_or(tier, |best| tier.min(best)));
            if tier == Tier::Good {
                break;
            }
        }
        best
    }

    /// Whether a decode worker may compute the prompt when none of `prefills` can. It may if
    /// `decode_without_prefill` is set, if the request is bound to this revision, or if a prefill
    /// worker is up and only lacks the request's adapter.
    pub(super) fn may_do_without(&self, prefills: &[Target], routing: &Routing) -> bool {
        routing.decode_without_prefill
            || self.request.revision.is_some()
            || prefills.iter().any(|target| {
                let worker = &self.workers[target.worker];
                worker.is_available() && !self.scope.includes(target.worker, worker)
            })
    }

    /// Whether a decode worker has a sound partner for this request among `prefills`.
    pub(super) fn can_pair(&self, decode: &Worker, prefills: &[Target]) -> bool {
        if let PrefillNeed::DoneBy(prefill) = self.request.prefill {
            return decode.pairs.allows(prefill, self.now);
        }
        if decode.pairs.all_are_sound() {
            return true;
        }
        let ids = prefills.iter().map(|prefill| prefill.worker);
        let mut available = ids.filter(|&id| self.workers[id].is_available()).peekable();
        available.peek().is_none() || available.any(|id| decode.pairs.allows(id, self.now))
    }
}
