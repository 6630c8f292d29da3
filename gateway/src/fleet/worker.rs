//! One worker: what is known of it, and what it has been given.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use kvgate_protocol::{
    Leg,
    http::{Client, Origin},
};
use metrics::gauge;
use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore};

use super::{breaker::Breaker, shim::ShimLink};
use crate::Config;

/// What a worker has said about itself.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    /// The base model first. Empty if it would not tell.
    pub(crate) models: Vec<String>,
    pub(crate) shim: Option<Arc<ShimLink>>,
    /// By data-parallel rank, for dialects that need them.
    pub(crate) engine_ids: BTreeMap<u32, String>,
}

pub(crate) struct Worker {
    pub(crate) url: String,
    pub(crate) role: Leg,
    /// Its place among the workers of its role.
    pub(crate) index: usize,
    pub(crate) client: Client,
    pub(crate) bootstrap_port: u16,
    pub(crate) facts: RwLock<Facts>,
    pub(crate) healthy: AtomicBool,
    /// An operator has taken it out.
    pub(crate) draining: AtomicBool,
    /// Its shim has taken it out, for a restart.
    pub(super) restarting: AtomicBool,
    /// Asks its monitor to check now.
    pub(crate) suspected: Notify,
    /// This gateway's share of a decode worker.
    pub(crate) slots: Arc<Semaphore>,
    /// Releases that may have followed decode's own, and then look like late reads.
    pub(crate) doubtful_releases: AtomicU64,
    pub(super) breaker: Mutex<Breaker>,
    /// Of a decode worker, by prefill worker. Only pairs that have been failing are here.
    pub(super) pairs: Mutex<HashMap<usize, Breaker>>,
    cool_down: Duration,
    counts: [AtomicUsize; 2],
    turn: AtomicUsize,
}

/// What a [`Hold`] counts as.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    Load,
    /// Hand-offs of a prefill worker that are neither fetched nor released.
    Leases,
}

impl Worker {
    pub(super) fn new(
        origin: &Origin,
        role: Leg,
        index: usize,
        bootstrap_port: u16,
        config: &Config,
    ) -> Self {
        Self {
            url: origin.to_string(),
            role,
            index,
            client: Client::new(origin.clone(), config.timeouts.connect),
            bootstrap_port,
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

    fn is_draining(&self) -> bool {
        self.draining.load(Relaxed) || self.restarting.load(Relaxed)
    }

    pub(crate) fn count(&self, count: Count) -> usize {
        self.counts[count as usize].load(Relaxed)
    }

    pub(crate) fn hold(self: &Arc<Self>, count: Count) -> Hold {
        self.counts[count as usize].fetch_add(1, Relaxed);
        Hold { worker: Arc::clone(self), count }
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
    pub(super) fn on_request(&self, prefill: Option<usize>) {
        let now = Instant::now();
        match prefill {
            None => self.breaker.lock().on_request(now, self.cool_down),
            Some(prefill) => {
                self.pairs
                    .lock()
                    .entry(prefill)
                    .and_modify(|it| it.on_request(now, self.cool_down));
            }
        }
    }

    pub(crate) fn on_success(&self, prefill: Option<usize>) {
        self.breaker.lock().on_success();
        if let Some(prefill) = prefill {
            self.pairs.lock().remove(&prefill);
        }
    }

    /// With `prefill`, the fault may be either worker's or their link's, so the pair is blamed.
    pub(crate) fn on_failure(&self, prefill: Option<usize>) {
        let now = Instant::now();
        match prefill {
            None => self.breaker.lock().on_failure(now, self.cool_down),
            Some(prefill) => {
                self.pairs.lock().entry(prefill).or_default().on_failure(now, self.cool_down)
            }
        }
        self.suspected.notify_one();
    }

    fn open_pairs(&self) -> usize {
        self.pairs.lock().values().filter(|breaker| breaker.is_open()).count()
    }

    /// Its entry in `/workers`.
    pub(crate) fn describe(&self) -> Value {
        let (load, leases) = (self.count(Count::Load), self.count(Count::Leases));
        let state = match (self.is_draining(), load + leases) {
            (false, _) => "serving",
            (true, 0) => "drained",
            (true, _) => "draining",
        };
        let facts = self.facts.read().clone();
        json!({
            "url": self.url,
            "worker_type": self.role.name(),
            "is_healthy": self.healthy.load(Relaxed),
            "load": load,
            "leases": leases,
            "state": state,
            "breaker_open": self.breaker.lock().is_open(),
            "pairs_open": self.open_pairs(),
            "models": facts.models,
            "is_shim": facts.shim.is_some(),
        })
    }

    pub(crate) fn publish_gauges(&self) {
        let labels = [("worker", self.url.clone()), ("role", self.role.name().to_owned())];
        gauge!("kvgate_worker_healthy", &labels).set(u8::from(self.healthy.load(Relaxed)));
        gauge!("kvgate_worker_draining", &labels).set(u8::from(self.is_draining()));
        gauge!("kvgate_worker_breaker_open", &labels).set(u8::from(self.breaker.lock().is_open()));
        gauge!("kvgate_worker_pairs_open", &labels).set(self.open_pairs() as f64);
        gauge!("kvgate_worker_load", &labels).set(self.count(Count::Load) as f64);
        gauge!("kvgate_worker_leases", &labels).set(self.count(Count::Leases) as f64);
    }
}

/// Counts one request or one lease against a worker, until it is dropped.
pub(crate) struct Hold {
    worker: Arc<Worker>,
    count: Count,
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
    }
}
