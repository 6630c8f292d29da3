//! What a worker has been given, and whether it can take more.

use std::time::Duration;

use super::{
    progress::{EngineProgress, Progress},
    rivals::Rivals,
};
use crate::{
    decision::Load,
    ids::{Role, Time},
    policy::DECODE_OVERHEAD,
};

/// An engine is full when more requests than this wait at each of its ranks. A few waiting requests
/// are normal: they keep it busy between two reports, and a decode also counts requests as waiting
/// while their blocks are transferred.
const WAITING_MAX: usize = 8;
/// It is also full when any request waits and this share of its KV cache is in use.
const KV_USAGE_MAX: f64 = 0.95;
/// Keeps sums of loads in range, whatever an engine reports.
const COUNT_MAX: usize = 1_000_000;
/// A prefill worker is saturated with one prompt being computed and one waiting.
const PREFILL_SLOTS: usize = 2;

/// With fewer open requests than this, their age may come from one long prompt, and says little
/// about the queue.
const QUEUE_MIN: u32 = 3;
/// A new request waits about twice the mean age of those in a steady queue, and longer in one that grows.
const WAIT_PER_MEAN_AGE: u32 = 3;
/// The mean work of a worker's requests is a moving average over about this many requests.
const MEAN_WINDOW: u64 = 16;

/// What an engine says about its load, which includes other replicas' requests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineLoad {
    /// The requests that it is computing.
    pub running: usize,
    /// The requests in its own queue.
    pub waiting: usize,
    /// The share of its KV cache that is in use.
    pub kv_usage: f64,
    /// Its data-parallel ranks.
    pub ranks: usize,
}

impl EngineLoad {
    fn in_range(self) -> Self {
        Self {
            running: self.running.min(COUNT_MAX),
            waiting: self.waiting.min(COUNT_MAX),
            kv_usage: self.kv_usage.clamp(0.0, 1.0),
            ranks: self.ranks.clamp(1, COUNT_MAX),
        }
    }
}

/// The shim that stands before a decode worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shim {
    /// The requests that it gives its engine at once, from all gateways together.
    pub slots: usize,
    /// An id that changes each time the shim starts. Replicas may know a shim by different
    /// addresses, but they all see the same incarnation.
    pub incarnation: String,
}

/// The open requests of one data-parallel rank.
#[derive(Clone, Copy, Default)]
struct RankLoad {
    requests: u32,
    /// Their work, in tokens.
    work: u64,
    /// The sum of the times at which they were sent.
    sent: Duration,
}

#[derive(Default)]
pub(crate) struct Room {
    pub(crate) requests: usize,
    pub(crate) requests_total: u64,
    pub(crate) leases: usize,
    by_rank: Vec<RankLoad>,
    /// The count and the work of a decode worker's requests that its engine does not have yet,
    /// because they wait for prefill's reply.
    at_prefill: (usize, u64),
    mean_work: u64,
    engine: Option<EngineLoad>,
    pub(crate) progress: Progress,
    rivals: Rivals,
    /// The work of other replicas' requests at each rank, at the engine's last report.
    foreign_work: u64,
    /// The requests that others had given each rank, at the engine's last report.
    pub(crate) foreign_requests: f64,
    /// While its engine is full, or has just been: the most requests that it is given.
    engine_limit: Option<usize>,
    /// The most tokens that the cache of one of its ranks holds, if its engine has said.
    pub(crate) cache_tokens: Option<u64>,
    pub(crate) shim: Option<Shim>,
    /// The shim has refused a slot, since other replicas use it too. While this is set, exactly one
    /// [`SlotRequest::WhenFree`](crate::SlotRequest) is on its way.
    pub(crate) is_shim_full: bool,
    /// The shim has granted a slot that no request has yet. It is taken or cancelled at once.
    pub(crate) has_spare_slot: bool,
}

impl Room {
    pub(crate) fn has_slot(&self, decode_slots: usize) -> bool {
        self.requests < self.slots(decode_slots)
            && self.engine_has_room()
            && (!self.is_shim_full || self.has_spare_slot)
    }

    fn slots(&self, decode_slots: usize) -> usize {
        self.shim.as_ref().map_or(decode_slots, |shim| shim.slots.min(decode_slots))
    }

    pub(crate) fn engine_has_room(&self) -> bool {
        self.engine_limit.is_none_or(|limit| self.requests < limit)
    }

    pub(crate) fn is_limited_by_engine(&self) -> bool {
        self.engine_limit.is_some()
    }

    /// Takes an engine's report, and with `may_limit` caps the requests sent to a full engine.
    ///
    /// The cap counts this replica's own requests, so a request that ends makes room for the next
    /// without waiting for a report. The cap is raised step by step. Otherwise the whole queue
    /// would move into the engine, where it can no longer be reordered.
    pub(crate) fn on_engine_load(&mut self, load: Option<EngineLoad>, may_limit: bool) {
        let load = load.map(EngineLoad::in_range);
        let own = self.requests - self.at_prefill.0.min(self.requests);
        let foreign = |load: EngineLoad| {
            (load.running + load.waiting).saturating_sub(own) as f64 / load.ranks as f64
        };
        self.foreign_requests = load.map_or(0.0, foreign);
        self.foreign_work = (self.foreign_requests * self.mean_work as f64) as u64;
        self.rivals.on_report(
            own as f64 / load.map_or(1, |load| load.ranks) as f64,
            self.foreign_requests,
        );
        self.engine = load;
        self.engine_limit = load.filter(|_| may_limit).and_then(|load| {
            let allowed = if load.kv_usage >= KV_USAGE_MAX { 0 } else { WAITING_MAX * load.ranks };
            if load.waiting > allowed {
                return Some(self.requests.saturating_sub(load.waiting - allowed));
            }
            let is_in_use = |&limit: &usize| 2 * self.requests >= limit;
            let step = if load.waiting == 0 {
                (self.requests / 4).max(WAITING_MAX)
            } else {
                allowed - load.waiting
            };
            self.engine_limit.filter(is_in_use).map(|_| self.requests + step)
        });
    }

    /// Call it after [`Self::on_engine_load`], with the same reading.
    pub(crate) fn on_engine_progress(&mut self, report: EngineProgress, now: Time) {
        let load = self.engine.unwrap_or_default().in_range();
        let before = self.progress.replace(report);
        let own = self.work_in_engine();
        if let Some(kv_tokens) = self.progress.kv_tokens().filter(|_| self.foreign_requests > 0.0) {
            let all = kv_tokens + DECODE_OVERHEAD * (load.running + load.waiting) as u64;
            self.foreign_work = all.saturating_sub(own) / load.ranks as u64;
        }
        let is_busy = load.running + load.waiting > 0;
        self.progress.learn(before, own / load.ranks as u64 + self.foreign_work, is_busy, now);
    }

    /// Uses the gateway's measurement of the time per token, if the engine does not report its own.
    pub(crate) fn on_token_time(&mut self, time: Duration) {
        if !self.progress.has_token_gaps() {
            let own = self.work_in_engine() / self.by_rank.len().max(1) as u64;
            self.progress.step_time.add(own + self.foreign_work, time);
        }
    }

    fn work_in_engine(&self) -> u64 {
        self.by_rank.iter().map(|rank| rank.work).sum::<u64>().saturating_sub(self.at_prefill.1)
    }

    /// The sequences and the KV of all replicas at a rank that generates.
    pub(crate) fn full_work(&self, rank: u32) -> u64 {
        self.work(rank) + self.foreign_work
    }

    /// What other replicas may have added to each rank since the last report, if requests wait.
    pub(crate) fn unseen_work(&self) -> f64 {
        self.rivals.unseen_requests() * self.mean_work as f64
    }

    /// A request with this much decode work is at prefill, and has not been sent to this worker
    /// yet.
    pub(crate) fn begin_prefill(&mut self, work: u64) {
        self.at_prefill = (self.at_prefill.0 + 1, self.at_prefill.1 + work);
    }

    pub(crate) fn end_prefill(&mut self, work: u64) {
        self.at_prefill = (self.at_prefill.0 - 1, self.at_prefill.1 - work);
    }

    pub(crate) fn waiting_in_engine(&self) -> u64 {
        self.engine.map_or(0, |load| load.waiting as u64)
    }

    /// 1 if it is just full, by its slots, by its KV cache or by its engine's queue.
    pub(crate) fn saturation(&self, role: Role, decode_slots: usize) -> f64 {
        let slots = if role.generates() { self.slots(decode_slots) } else { PREFILL_SLOTS };
        let load = self.engine.unwrap_or_default();
        let by_queue = self
            .engine_limit
            .map_or(0.0, |_| 1.0 + load.waiting as f64 / load.running.max(1) as f64);
        (self.requests as f64 / slots.max(1) as f64).max(load.kv_usage).max(by_queue)
    }

    pub(crate) fn work(&self, rank: u32) -> u64 {
        self.by_rank.get(rank as usize).map_or(0, |load| load.work)
    }

    /// How long a new request would wait at a prefill worker, going by those that wait there now.
    /// Unlike [`Self::work`], this shows a worker that has evicted the prompts it was thought to have.
    pub(crate) fn observed_wait(&self, rank: u32, now: Time) -> Duration {
        let load = self.by_rank.get(rank as usize).filter(|load| load.requests >= QUEUE_MIN);
        let mean_age = load.map(|load| now.saturating_sub(load.sent / load.requests));
        mean_age.unwrap_or_default() * WAIT_PER_MEAN_AGE
    }

    /// Whether it has nothing besides the request that it was just given, as far as is known here.
    pub(crate) fn has_only_one_request(&self) -> bool {
        self.requests == 1 && self.engine.is_none_or(|load| load.running + load.waiting == 0)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.requests == 0 && self.leases == 0
    }

    pub(crate) fn add(&mut self, load: &Load) {
        let rank = load.rank as usize;
        if self.by_rank.len() <= rank {
            self.by_rank.resize(rank + 1, RankLoad::default());
        }
        let total = &mut self.by_rank[rank];
        total.requests += 1;
        total.work += load.work;
        total.sent += load.since;
        self.requests += 1;
        self.requests_total += 1;
        self.rivals.on_request(load.ranks);
        let window = self.requests_total.min(MEAN_WINDOW);
        self.mean_work = (self.mean_work * (window - 1) + load.work) / window;
    }

    pub(crate) fn remove(&mut self, load: &Load) {
        let total = &mut self.by_rank[load.rank as usize];
        total.requests -= 1;
        total.work -= load.work;
        total.sent -= load.since;
        self.requests -= 1;
    }
}
