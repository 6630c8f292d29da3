//! One worker: what is known of it, and what it has been given.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use kvgate_protocol::{Leg, dialect::DEFAULT_BOOTSTRAP_PORT, http::Client, shim::Accounts};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{Wish, breaker::Breaker, drains::Turn, pairs::Pairs, shim::ShimLink};
use crate::{Config, discovery::Member, kv_events::Cache, policy::worker_key};

/// What a worker has said about itself.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    /// The base model first. Empty if it would not tell.
    pub(crate) models: Arc<[String]>,
    pub(crate) shim: Option<Arc<ShimLink>>,
    /// By data-parallel rank, for dialects that need them.
    pub(crate) engine_ids: BTreeMap<u32, String>,
}

pub(crate) struct Worker {
    pub(crate) url: String,
    pub(crate) role: Leg,
    pub(crate) key: u64,
    pub(crate) member: Member,
    pub(crate) client: Client,
    pub(crate) bootstrap_port: u16,
    pub(crate) facts: RwLock<Facts>,
    pub(crate) healthy: AtomicBool,
    /// Why its last check failed.
    pub(super) ailment: Mutex<Option<String>>,
    /// Cancelled once its first check is over.
    pub(crate) checked: CancellationToken,
    /// An operator has taken it out.
    pub(crate) draining: AtomicBool,
    /// Its shim has taken it out, for a restart.
    pub(super) restarting: AtomicBool,
    /// No source names it any more.
    pub(super) leaving: AtomicBool,
    /// Though it is leaving it serves if no other can, since its successor is not checked yet.
    pub(super) stands_in: AtomicBool,
    /// Its shim's last word.
    pub(super) drain_turn: Mutex<Turn>,
    pub(super) accounts: Mutex<Option<Accounts>>,
    /// What it has cached, while its KV events are followed.
    pub(crate) cache: Mutex<Option<Cache>>,
    /// The tokens that its open requests weigh.
    pub(super) work: AtomicU64,
    pub(super) late_reads: AtomicU64,
    /// Asks its monitor to check now.
    pub(crate) suspected: Notify,
    /// This gateway's share of a decode worker.
    pub(crate) slots: Arc<Semaphore>,
    /// Releases that may have followed decode's own, and then look like late reads.
    pub(crate) doubtful_releases: AtomicU64,
    pub(super) breaker: Mutex<Breaker>,
    pub(super) pairs: Mutex<Pairs>,
    cool_down: Duration,
    counts: [AtomicUsize; 2],
    pub(super) turn: AtomicUsize,
}

/// What a [`Hold`] counts as.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    Load,
    /// Hand-offs of a prefill worker that are neither fetched nor released.
    Leases,
}

impl Worker {
    pub(super) fn new(member: Member, config: &Config) -> Self {
        let (origin, tls) = (member.url.clone(), config.worker_tls.clone());
        Self {
            url: origin.to_string(),
            role: member.role,
            key: worker_key(&format!("{} {origin}", member.role.name())),
            client: Client::with_tls(origin, config.timeouts.connect, tls),
            bootstrap_port: member.bootstrap_port.unwrap_or(DEFAULT_BOOTSTRAP_PORT),
            member,
            checked: CancellationToken::new(),
            leaving: AtomicBool::new(false),
            stands_in: AtomicBool::new(false),
            drain_turn: Mutex::new(Turn::Serving),
            accounts: Mutex::default(),
            ailment: Mutex::default(),
            cache: Mutex::default(),
            work: AtomicU64::new(0),
            late_reads: AtomicU64::new(0),
            facts: RwLock::default(),
            healthy: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            restarting: AtomicBool::new(false),
            suspected: Notify::new(),
            slots: Arc::new(Semaphore::new(config.limits.decode_slots)),
            doubtful_releases: AtomicU64::new(0),
            breaker: Mutex::default(),
            pairs: Mutex::default(),
            cool_down: config.health_interval,
            counts: Default::default(),
            turn: AtomicUsize::new(0),
        }
    }

    pub(crate) fn is_available(&self) -> bool {
        self.healthy.load(Relaxed) && !self.is_draining()
    }

    pub(super) fn is_draining(&self) -> bool {
        self.is_taken_out() || self.leaving.load(Relaxed)
    }

    fn is_taken_out(&self) -> bool {
        self.draining.load(Relaxed) || self.restarting.load(Relaxed)
    }

    pub(super) fn can_stand_in(&self) -> bool {
        self.stands_in.load(Relaxed) && self.healthy.load(Relaxed) && !self.is_taken_out()
    }

    pub(crate) fn has_model(&self, wish: &Wish) -> bool {
        wish.model.as_ref().is_none_or(|model| self.facts.read().models.contains(model))
    }

    pub(crate) fn count(&self, count: Count) -> usize {
        self.counts[count as usize].load(Relaxed)
    }

    pub(crate) fn hold(self: &Arc<Self>, count: Count) -> Hold {
        self.counts[count as usize].fetch_add(1, Relaxed);
        Hold { worker: Arc::clone(self), count, work: 0, cached: 0 }
    }

    /// The data-parallel rank whose turn it is, if there are several, and its engine id if known.
    pub(crate) fn next_rank(&self, ranks: u32) -> (Option<u32>, Option<String>) {
        let (turn, facts) = (self.turn.fetch_add(1, Relaxed), self.facts.read());
        let known = &facts.engine_ids;
        match known.iter().nth(turn % known.len().max(1)) {
            Some((&rank, id)) => ((known.len() > 1).then_some(rank), Some(id.clone())),
            None => ((ranks > 1).then(|| (turn % ranks as usize) as u32), None),
        }
    }

    /// Notes that a request goes to it, with a hand-off from `prefill` if that is given.
    pub(super) fn on_request(&self, prefill: Option<u64>) {
        let now = Instant::now();
        match prefill {
            None => self.breaker.lock().on_request(now, self.cool_down),
            Some(prefill) => self.pairs.lock().on_request(prefill, now, self.cool_down),
        }
    }

    pub(crate) fn on_first_event(&self, prefill: u64, time: Duration, tokens: u64) {
        self.pairs.lock().on_first_event(prefill, (time, tokens), Instant::now(), self.cool_down);
    }

    pub(crate) fn on_success(&self, prefill: Option<u64>) {
        self.breaker.lock().on_success();
        if let Some(prefill) = prefill {
            self.pairs.lock().on_success(prefill);
        }
    }

    /// With `prefill`, the fault may be either worker's or their link's, so the pair is blamed.
    pub(crate) fn on_failure(&self, prefill: Option<u64>) {
        let now = Instant::now();
        match prefill {
            None => self.breaker.lock().on_failure(now, self.cool_down),
            Some(prefill) => self.pairs.lock().on_failure(prefill, now, self.cool_down),
        }
        self.suspected.notify_one();
    }
}

/// Counts one request or one lease against a worker, until it is dropped.
pub(crate) struct Hold {
    worker: Arc<Worker>,
    count: Count,
    work: u64,
    /// The prompt's tokens that the worker is thought to have.
    pub(crate) cached: u64,
}

impl Hold {
    pub(super) fn with_work(mut self, work: u64, cached: u64) -> Self {
        self.worker.work.fetch_add(work, Relaxed);
        (self.work, self.cached) = (work, cached);
        self
    }
}

impl Deref for Hold {
    type Target = Arc<Worker>;

    fn deref(&self) -> &Arc<Worker> {
        &self.worker
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.worker.counts[self.count as usize].fetch_sub(1, Relaxed);
        self.worker.work.fetch_sub(self.work, Relaxed);
    }
}
