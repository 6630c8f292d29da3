//! Chooses a request's workers, one role at a time.

mod admission;
mod backlog;
mod local_prefill;
mod options;
mod view;

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IteratorRandom};
use rustc_hash::FxHashSet;
use twox_hash::XxHash3_64;

pub(crate) use self::admission::Admission;
use self::{backlog::tokens_ahead, local_prefill::LocalPrefill, options::Choice, view::View};
use crate::{
    config::Routing,
    decision::{Load, Prefill, Refusal, SkipReason},
    fleet::Fleet,
    ids::{Role, Time, WorkerId},
    policy::{Candidates, Context, Match, Pick, PrefixIndex, Residents, Target, decode_work},
    pools::{Group, Pool, Scope},
    request::{PrefillNeed, RoutingRequest},
    worker::{Room, Worker},
};

/// After a request finds no room, other replicas are assumed to compete for room for this long.
const CONTENTION_TIME: Duration = Duration::from_secs(30);
/// A pool's prefill is overloaded if at most `1 / IDLE_ONE_IN` of its targets are idle.
const IDLE_ONE_IN: usize = 4;

/// The state that the policies of all pools share.
pub(crate) struct Placement {
    rng: SmallRng,
    /// By role.
    indexes: [PrefixIndex; 3],
    residents: [Residents; 3],
    contended_until: Time,
    /// These two buffers are reused, so that a request does not allocate.
    choices: Vec<Choice>,
    found: Match,
}

impl Placement {
    pub(crate) fn new(routing: &Routing, seed: u64) -> Self {
        let index_seed = XxHash3_64::oneshot(&seed.to_le_bytes());
        Self {
            rng: SmallRng::seed_from_u64(seed),
            indexes: Role::ALL.map(|_| PrefixIndex::new(routing.index_bytes, index_seed)),
            residents: Default::default(),
            contended_until: Time::ZERO,
            choices: Vec::new(),
            found: Match::default(),
        }
    }

    /// A role whose policy and index size stay the same keeps what it has learnt.
    pub(crate) fn set_routing(&mut self, old: &Routing, new: &Routing) {
        for (role, index) in Role::ALL.into_iter().zip(&mut self.indexes) {
            if old.policy(role) != new.policy(role) || old.index_bytes != new.index_bytes {
                *index = PrefixIndex::new(new.index_bytes, self.rng.random());
            }
        }
    }

    pub(crate) fn on_pools_changed(&mut self, fleet: &Fleet) {
        for (role, index) in Role::ALL.into_iter().zip(&mut self.indexes) {
            let groups = fleet.pools.models.iter().flat_map(|model| model.groups(role));
            let tags =
                FxHashSet::from_iter(groups.flat_map(|group| &group.targets).map(Target::tag));
            index.targets = tags.len();
            self.residents[role as usize].retain(|tag| tags.contains(&tag));
        }
    }

    /// Lets the prefix indexes forget what the engines have evicted.
    pub(crate) fn sweep(&mut self, fleet: &Fleet) {
        for (role, index) in Role::ALL.into_iter().zip(&mut self.indexes) {
            let groups = fleet.pools.models.iter().flat_map(|model| model.groups(role));
            index.sweep(groups.flat_map(|group| &group.targets).filter_map(|target| {
                Some((target.tag(), fleet.workers.get(target.worker)?.room.cache_tokens?))
            }));
        }
    }

    /// Reserves room at a decode or regular worker. `None` if the request has to wait, which it
    /// always does when `may_start` is false.
    pub(crate) fn take_decode(
        &mut self,
        fleet: &mut Fleet,
        scope: Scope,
        request: &RoutingRequest,
        admission: Option<Admission>,
        may_start: bool,
        now: Time,
    ) -> Result<Option<Load>, Refusal> {
        let Fleet { config, workers, pools, .. } = fleet;
        let model = &mut pools.models[scope.model];
        let view = View { workers, scope, request, now, pair_allows: &|_, _| true };
        options::find(&mut self.choices, model, &view, &config.routing)?;
        if !may_start {
            return Ok(None);
        }
        if self.choices.len() > 1 {
            let index = &self.indexes[Role::Prefill as usize];
            options::sort(&mut self.choices, model, &view, &config.routing, index, &mut self.rng);
        }
        let is_contended = now < self.contended_until;
        let load = (0..self.choices.len()).find_map(|position| {
            let choice = Some(self.choices[position]).filter(|choice| !choice.is_held)?;
            let (role, group, prefills) = match choice.pool.map(|pool| &mut model.pools[pool]) {
                Some(pool) => (Role::Decode, &mut pool.decode, &pool.prefill.targets[..]),
                None => (Role::Regular, &mut model.regular, &[][..]),
            };
            let pair_allows = |_, decode: &Worker| view.can_pair(decode, prefills);
            let view = View { pair_allows: &pair_allows, ..view };
            let work = decode_work(&request.prompt);
            let is_eligible = |Target { worker: id, rank, .. }| {
                let Worker { room, pace, .. } = &workers[id];
                room.has_slot(config.limits.decode_slots)
                    && pace.reserved_until <= now
                    && admission.is_none_or(|admission| {
                        admission.fits_decode(room, rank, work, is_contended)
                    })
                    && view.tier(id) == Some(choice.tier)
            };
            self.pick(group, role, &view, &is_eligible, &Room::full_work)
        });
        if load.is_none() {
            self.contended_until = now + CONTENTION_TIME;
        }
        Ok(load.map(|load| take(fleet, load, now)))
    }

    /// Decides who computes the prompt of a request that has room at `decode`.
    pub(crate) fn take_prefill(
        &mut self,
        fleet: &mut Fleet,
        scope: Scope,
        request: &RoutingRequest,
        admission: Option<Admission>,
        decode: &Load,
        now: Time,
    ) -> Result<Prefill, Refusal> {
        let Fleet { config, workers, pools, .. } = fleet;
        // The pools may have changed while a shim was asked.
        let place = pools.place_of(decode.worker).filter(|place| place.model == scope.model);
        let Some(pool) = place.ok_or(Refusal::NoWorker(Role::Decode))?.pool else {
            return Ok(Prefill::Skipped(SkipReason::Regular));
        };
        let pool = &mut pools.models[scope.model].pools[pool];
        match request.prefill {
            PrefillNeed::None | PrefillNeed::NoModel => {
                return Ok(Prefill::Skipped(SkipReason::Request));
            }
            PrefillNeed::DoneBy(partner) => {
                workers[decode.worker].pairs.on_request(partner, now, config.cool_down);
                return Ok(Prefill::Done);
            }
            PrefillNeed::Wanted => {}
        }
        let routing = &config.routing;
        let may_skip = !pool.pairing.needs_prefill;
        if may_skip && request.has_given_up_handoffs {
            return Ok(Prefill::Skipped(SkipReason::BrokenLink));
        }
        let lacking = request.prompt.tokens.saturating_sub(decode.cached);
        if may_skip && lacking < routing.prefill_min_tokens {
            return Ok(Prefill::Skipped(SkipReason::Short));
        }
        let worker = &workers[decode.worker];
        let local = LocalPrefill::assess(routing, pool, worker, decode, lacking, now);
        if let Some(local) = local.filter(LocalPrefill::needs_no_prefill) {
            local.begin(&mut workers[decode.worker], now);
            return Ok(Prefill::Skipped(SkipReason::Cached));
        }

        // Do not pair two workers that are both suspected of silence: a failure would not show
        // which is at fault.
        let is_trial = worker.silence.is_suspect(now);
        let pair_allows = |id, prefill: &Worker| {
            worker.pairs.allows(id, now) && !(is_trial && prefill.silence.is_suspect(now))
        };
        let view = View { workers, scope, request, now, pair_allows: &pair_allows };
        let Some((load, too_late)) = self.pick_prefill(pool, &view, admission) else {
            return match may_skip && view.may_do_without(&pool.prefill.targets, routing) {
                true => Ok(Prefill::Skipped(SkipReason::NoPrefill)),
                false => Err(Refusal::NoWorker(Role::Prefill)),
            };
        };
        if may_skip && worker.pairs.is_broken(load.worker, now) {
            return Ok(Prefill::Skipped(SkipReason::BrokenLink));
        }
        let work = workers[load.worker].room.work(load.rank) + load.work;
        if let Some(local) = local.filter(|local| local.beats_prefill(work)) {
            local.begin(&mut workers[decode.worker], now);
            return Ok(Prefill::Skipped(SkipReason::Slack));
        }
        if let Some(wait) = too_late {
            return Err(Refusal::TooLate(wait));
        }
        workers[decode.worker].pairs.on_request(load.worker, now, config.cool_down);
        // Where the legs run together, decode's engine holds the request during its prefill too.
        let awaited_by = (!pool.pairing.needs_prefill).then_some((decode.worker, decode.work));
        if awaited_by.is_some() {
            workers[decode.worker].room.begin_prefill(decode.work);
        }
        Ok(Prefill::On(take(fleet, Load { awaited_by, ..load }, now)))
    }

    /// Picks a prefill worker. If its queue is too long to admit the request, the expected wait is
    /// returned too.
    fn pick_prefill(
        &mut self,
        Pool { prefill: group, prefills: model, .. }: &mut Pool,
        view: &View<'_>,
        admission: Option<Admission>,
    ) -> Option<(Load, Option<Duration>)> {
        let tier = view.best_tier(&group.targets)?;
        let ahead = |room: &Room, rank| tokens_ahead(model, room, rank, view.now);
        let is_eligible = |target: Target| view.tier(target.worker) == Some(tier);
        let load = self.pick(group, Role::Prefill, view, &is_eligible, &ahead)?;
        let load = Load { ahead: ahead(&view.workers[load.worker].room, load.rank), ..load };
        // While several workers are idle, a late answer harms nobody and beats a refusal.
        let is_overloaded = || {
            let is_idle = |it: &&Target| {
                ahead(&view.workers[it.worker].room, it.rank) == 0 && is_eligible(**it)
            };
            group.targets.iter().filter(is_idle).count() <= group.targets.len() / IDLE_ONE_IN
        };
        // Behind another proxy, the end of a prefill is not seen, so its queue is not known.
        let admission = admission.filter(|_| !view.request.is_forwarded);
        let too_late = admission.zip(model.latency.get()).and_then(|(admission, pace)| {
            let [wait, computing] = [load.ahead, load.work].map(|tokens| tokens as f64 * pace);
            let is_refused = !admission.fits_prefill(wait, computing, view.now) && is_overloaded();
            Duration::try_from_secs_f64(wait).ok().filter(|_| is_refused)
        });
        Some((load, too_late))
    }

    /// Whether the prompt continues a conversation that this replica has seen. A prompt that was
    /// not hashed counts as one.
    pub(crate) fn is_in_progress(&self, request: &RoutingRequest) -> bool {
        let blocks = &request.prompt.blocks;
        blocks.is_empty() || self.indexes.iter().any(|index| index.deepest_holder(blocks).is_some())
    }

    /// Records that the prompt goes to the worker of `load`. Call it only once the assignment is
    /// final.
    pub(crate) fn remember(&mut self, fleet: &Fleet, request: &RoutingRequest, load: &Load) {
        if fleet.config.routing.policy(load.role).reads_prompt() {
            let (worker, prompt) = (&fleet.workers[load.worker], &request.prompt);
            let tag = Target::new(load.worker, worker.key, load.rank).tag();
            let index = &mut self.indexes[load.role as usize];
            // Decode's caches are not tracked for crowding, since an eviction there costs only a
            // transfer.
            if let Some(capacity) = worker.room.cache_tokens.filter(|_| load.role != Role::Decode) {
                index.look_up(&prompt.blocks, &mut self.found);
                if let Some(anchor) = self.found.anchor(&prompt.blocks) {
                    let residents = &mut self.residents[load.role as usize];
                    residents.record(tag, capacity, anchor.hash, prompt.tokens);
                }
            }
            index.record(prompt, tag);
        }
    }

    /// Any decode worker of the best tier that could take the request's hand-off, whether it has
    /// room or not.
    pub(crate) fn any_decode(
        &mut self,
        fleet: &Fleet,
        scope: Scope,
        request: &RoutingRequest,
        now: Time,
    ) -> Option<WorkerId> {
        let PrefillNeed::DoneBy(prefill) = request.prefill else { return None };
        let place = fleet.pools.place_of(prefill)?;
        let targets = &fleet.pools.models[place.model].pools[place.pool?].decode.targets;
        let pair_allows = |_, decode: &Worker| decode.pairs.allows(prefill, now);
        let view = View { workers: &fleet.workers, scope, request, now, pair_allows: &pair_allows };
        let tier = view.best_tier(targets)?;
        let workers = targets.iter().map(|target| target.worker);
        workers.filter(|&id| view.tier(id) == Some(tier)).choose(&mut self.rng)
    }

    /// `full_load` gives a rank's load with that of the other replicas.
    fn pick(
        &mut self,
        group: &mut Group,
        role: Role,
        view: &View<'_>,
        is_eligible: &dyn Fn(Target) -> bool,
        full_load: &dyn Fn(&Room, u32) -> u64,
    ) -> Option<Load> {
        let Group { targets, policy } = group;
        let room = |index: usize| &view.workers[targets[index].worker].room;
        let candidates = Candidates {
            targets,
            is_eligible: &|index| is_eligible(targets[index]),
            load: &|index| room(index).work(targets[index].rank),
            full_load: &|index| full_load(room(index), targets[index].rank),
            cache_tokens: &|index| room(index).cache_tokens,
        };
        let index = &self.indexes[role as usize];
        let mut context = Context {
            request: view.request,
            index,
            residents: &self.residents[role as usize],
            role,
            rng: &mut self.rng,
        };
        let pick @ Pick { cached, reason, .. } = policy.pick(&candidates, &mut context)?;
        let Target { worker, rank, .. } = targets[pick.index];
        let work = pick.work(role, &view.request.prompt);
        Some(Load {
            worker,
            role,
            rank,
            ranks: 1,
            work,
            cached,
            reason,
            since: view.now,
            ahead: 0,
            awaited_by: None,
            wait: None,
        })
    }
}

fn take(fleet: &mut Fleet, mut load: Load, now: Time) -> Load {
    let worker = &mut fleet.workers[load.worker];
    load.ranks = worker.ranks(&fleet.config);
    worker.room.add(&load);
    worker.health.on_request(now, fleet.config.cool_down);
    load
}
