//! Chooses a request's workers, one role at a time.

use rand::{SeedableRng, rngs::SmallRng, seq::IteratorRandom};

use crate::{
    config::Routing,
    decision::{Load, Prefill, Refusal, SkipReason},
    fleet::Fleet,
    ids::{Role, Time, WorkerId},
    policy::{Candidates, Context, PrefixIndex, Target},
    pools::{Group, Scope},
    request::{PrefillNeed, RoutingRequest},
    worker::{Worker, Workers},
};

/// How good a worker is for a request, best first. A request takes only the best tier that has any
/// worker, and waits if all of those are full. So breakers steer traffic away, but they never turn a
/// cluster that might answer into one that cannot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Good,
    /// It has failed this request.
    Tried,
    /// Its breaker is open, or that of its pair, or it has failed its last check.
    Failing,
    StandIn,
}

/// The workers of one role, as one request sees them.
struct View<'a> {
    workers: &'a Workers,
    scope: Scope,
    request: &'a RoutingRequest,
    now: Time,
    pair_allows: &'a dyn Fn(WorkerId, &Worker) -> bool,
}

impl View<'_> {
    /// `None` if the worker cannot have the request at all.
    fn tier(&self, id: WorkerId) -> Option<Tier> {
        let worker = &self.workers[id];
        if !self.scope.includes(worker) {
            None
        } else if !worker.is_available() {
            worker.can_stand_in().then_some(Tier::StandIn)
        } else if worker.health.is_suspect()
            || !worker.health.breaker_allows(self.now)
            || !(self.pair_allows)(id, worker)
        {
            Some(Tier::Failing)
        } else if self.request.tried.contains(&id) {
            Some(Tier::Tried)
        } else {
            Some(Tier::Good)
        }
    }

    fn best_tier(&self, targets: &[Target]) -> Option<Tier> {
        let mut best = None;
        for tier in targets.iter().filter_map(|target| self.tier(target.worker)) {
            best = Some(best.map_or(tier, |best| tier.min(best)));
            if tier == Tier::Good {
                break;
            }
        }
        best
    }
}

/// The state that the policies of all pools share.
pub(crate) struct Placement {
    rng: SmallRng,
    prefill_index: PrefixIndex,
    decode_index: PrefixIndex,
}

impl Placement {
    pub(crate) fn new(routing: &Routing, seed: u64) -> Self {
        Self {
            rng: SmallRng::seed_from_u64(seed),
            prefill_index: PrefixIndex::new(routing.index_bytes),
            decode_index: PrefixIndex::new(routing.index_bytes),
        }
    }

    /// A role whose policy and index size stay the same keeps what it has learnt.
    pub(crate) fn set_routing(&mut self, old: &Routing, new: &Routing) {
        for (role, index) in
            [(Role::Prefill, &mut self.prefill_index), (Role::Decode, &mut self.decode_index)]
        {
            if old.policy(role) != new.policy(role) || old.index_bytes != new.index_bytes {
                *index = PrefixIndex::new(new.index_bytes);
            }
        }
    }

    pub(crate) fn on_pools_changed(&mut self, fleet: &Fleet) {
        let pools = fleet.pools.pools.iter();
        self.prefill_index.set_targets(pools.clone().map(|pool| pool.prefill.targets.len()).sum());
        self.decode_index.set_targets(pools.map(|pool| pool.decode.targets.len()).sum());
    }

    /// Takes room at a decode worker. `None` if the request has to wait, as it does without
    /// `may_start`.
    pub(crate) fn take_decode(
        &mut self,
        fleet: &mut Fleet,
        scope: Scope,
        request: &RoutingRequest,
        may_start: bool,
        now: Time,
    ) -> Result<Option<Load>, Refusal> {
        let Fleet { config, workers, pools, .. } = fleet;
        let pool = &mut pools.pools[scope.pool];
        let prefills = &pool.prefill.targets;
        let pair_allows = |_, decode: &Worker| match request.prefill {
            PrefillNeed::DoneBy(prefill) => decode.pairs.allows(prefill, now),
            _ => has_partner(decode, prefills, workers, now),
        };
        let view = View { workers, scope, request, now, pair_allows: &pair_allows };
        let tier = view.best_tier(&pool.decode.targets).ok_or(Refusal::NoWorker(Role::Decode))?;
        let may_skip_prefill =
            config.routing.decode_without_prefill || config.routing.prefill_min_tokens > 0;
        if request.prefill == PrefillNeed::Wanted && !may_skip_prefill {
            let view = View { pair_allows: &|_, _| true, ..view };
            let has_prefill = prefills.iter().any(|target| view.tier(target.worker).is_some());
            has_prefill.then_some(()).ok_or(Refusal::NoWorker(Role::Prefill))?;
        }
        if !may_start {
            return Ok(None);
        }
        let is_eligible = |id| {
            workers[id].room.has_slot(config.limits.decode_slots) && view.tier(id) == Some(tier)
        };
        let load = self.pick(&mut pool.decode, Role::Decode, &view, &is_eligible);
        Ok(load.map(|load| take(fleet, load, now)))
    }

    /// Decides who computes the prompt of a request that has room at `decode`.
    pub(crate) fn take_prefill(
        &mut self,
        fleet: &mut Fleet,
        scope: Scope,
        request: &RoutingRequest,
        decode: &Load,
        now: Time,
    ) -> Result<Prefill, Refusal> {
        let Fleet { config, workers, pools, .. } = fleet;
        let lacking = request.prompt.tokens.saturating_sub(decode.cached);
        let (partner, prefill) = match request.prefill {
            PrefillNeed::None => return Ok(Prefill::Skipped(SkipReason::Request)),
            PrefillNeed::DoneBy(partner) => (partner, Prefill::Done),
            PrefillNeed::Wanted if lacking < config.routing.prefill_min_tokens => {
                return Ok(Prefill::Skipped(SkipReason::Short));
            }
            PrefillNeed::Wanted => {
                let group = &mut pools.pools[scope.pool].prefill;
                let pairs = &workers[decode.worker].pairs;
                let pair_allows = |prefill, _: &Worker| pairs.allows(prefill, now);
                let view = View { workers, scope, request, now, pair_allows: &pair_allows };
                let load = view.best_tier(&group.targets).and_then(|tier| {
                    self.pick(group, Role::Prefill, &view, &|id| view.tier(id) == Some(tier))
                });
                match load {
                    Some(load) if pairs.would_recompute(load.worker, now) => {
                        return Ok(Prefill::Skipped(SkipReason::BrokenLink));
                    }
                    Some(load) => (load.worker, Prefill::On(take(fleet, load, now))),
                    None if config.routing.decode_without_prefill => {
                        return Ok(Prefill::Skipped(SkipReason::NoPrefill));
                    }
                    None => return Err(Refusal::NoWorker(Role::Prefill)),
                }
            }
        };
        fleet.workers[decode.worker].pairs.on_request(partner, now, fleet.config.cool_down);
        Ok(prefill)
    }

    /// Any decode worker of the best tier, whether it has room or not.
    pub(crate) fn any_decode(
        &mut self,
        fleet: &Fleet,
        scope: Scope,
        request: &RoutingRequest,
        now: Time,
    ) -> Option<WorkerId> {
        let pair_allows = |_, decode: &Worker| match request.prefill {
            PrefillNeed::DoneBy(prefill) => decode.pairs.allows(prefill, now),
            _ => true,
        };
        let view = View { workers: &fleet.workers, scope, request, now, pair_allows: &pair_allows };
        let targets = &fleet.pools.pools[scope.pool].decode.targets;
        let tier = view.best_tier(targets)?;
        let workers = targets.iter().map(|target| target.worker);
        workers.filter(|&id| view.tier(id) == Some(tier)).choose(&mut self.rng)
    }

    fn pick(
        &mut self,
        group: &mut Group,
        role: Role,
        view: &View<'_>,
        is_eligible: &dyn Fn(WorkerId) -> bool,
    ) -> Option<Load> {
        let Group { targets, policy } = group;
        let candidates = Candidates {
            targets,
            is_eligible: &|index| is_eligible(targets[index].worker),
            load: &|index| view.workers[targets[index].worker].room.work(targets[index].rank),
        };
        let index = match role {
            Role::Prefill => &mut self.prefill_index,
            Role::Decode => &mut self.decode_index,
        };
        let mut context = Context { request: view.request, index, rng: &mut self.rng };
        let pick = policy.pick(&candidates, &mut context)?;
        let Target { worker, rank, .. } = targets[pick.index];
        let work = pick.work(role, &view.request.prompt);
        Some(Load { worker, role, rank, ranks: 1, work, cached: pick.cached })
    }
}

/// False if this decode worker avoids every available prefill worker, and there is any.
fn has_partner(decode: &Worker, prefills: &[Target], workers: &Workers, now: Time) -> bool {
    if decode.pairs.all_are_sound() {
        return true;
    }
    let ids = prefills.iter().map(|prefill| prefill.worker);
    let mut available = ids.filter(|&id| workers[id].is_available()).peekable();
    available.peek().is_none() || available.any(|id| decode.pairs.allows(id, now))
}

fn take(fleet: &mut Fleet, mut load: Load, now: Time) -> Load {
    let worker = &mut fleet.workers[load.worker];
    load.ranks = worker.ranks(&fleet.config);
    worker.room.add(&load);
    worker.health.on_request(now, fleet.config.cool_down);
    load
}
