//! The workers, and the choice among them.

mod breaker;
mod drains;
mod monitor;
mod pairs;
mod roll;
mod shim;
mod status;
mod watcher;
mod worker;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use arc_swap::ArcSwap;
use http::StatusCode;
use kvgate_protocol::{ApiError, Leg, http::Origin};
use parking_lot::Mutex;

pub(crate) use self::{
    roll::{Roll, WORKERS_MAX},
    shim::{ShimError, ShimSlot},
    worker::{Count, Hold, Worker},
};
use crate::{
    Routing,
    policy::{Candidates, Policy, PolicyKind, Query},
};

pub(crate) struct Fleet {
    prefill: Group,
    decode: Group,
    /// With one model, names are the engines' business: SGLang takes any, and adapters come and go.
    has_several_models: AtomicBool,
    /// Held while a drain is weighed, so that two are never granted on the same view.
    granting: Mutex<()>,
}

/// The workers of one role.
struct Group {
    role: Leg,
    roster: ArcSwap<Roster>,
    chooser: ArcSwap<Chooser>,
}

#[derive(Default)]
struct Roster {
    workers: Vec<Arc<Worker>>,
    /// Theirs, side by side, for the policies that go through all of them.
    keys: Vec<u64>,
}

struct Chooser {
    settings: (PolicyKind, usize),
    policy: Box<dyn Policy>,
}

impl Chooser {
    fn new(routing: &Routing, role: Leg) -> Self {
        let (kind, index_bytes) = (routing.policy(role), routing.index_bytes);
        Self { settings: (kind, index_bytes), policy: kind.build(index_bytes) }
    }
}

/// What a request asks of its workers.
#[derive(Default)]
pub(crate) struct Wish {
    /// Set only if several models are served.
    pub(crate) model: Option<String>,
    /// Workers that have failed it already.
    pub(crate) tried: Vec<Arc<Worker>>,
    pub(crate) query: Query,
}

impl Fleet {
    pub(crate) fn new(routing: &Routing) -> Self {
        let [prefill, decode] = [Leg::Prefill, Leg::Decode].map(|role| Group {
            role,
            roster: ArcSwap::default(),
            chooser: ArcSwap::from_pointee(Chooser::new(routing, role)),
        });
        Self {
            prefill,
            decode,
            has_several_models: AtomicBool::new(false),
            granting: Mutex::new(()),
        }
    }

    /// A policy that stays the same keeps what it has learnt.
    pub(crate) fn set_policies(&self, routing: &Routing) {
        for group in [&self.prefill, &self.decode] {
            let chooser = Chooser::new(routing, group.role);
            if chooser.settings != group.chooser.load().settings {
                group.chooser.store(Arc::new(chooser));
            }
        }
    }

    fn set_workers(&self, all: &[Arc<Worker>]) {
        for group in [&self.prefill, &self.decode] {
            let workers: Vec<_> = all.iter().filter(|it| it.role == group.role).cloned().collect();
            let keys = workers.iter().map(|worker| worker.key).collect();
            group.roster.store(Arc::new(Roster { workers, keys }));
        }
        self.on_models_changed();
    }

    fn roster(&self, role: Leg) -> Arc<Roster> {
        (if role == Leg::Prefill { &self.prefill } else { &self.decode }).roster.load_full()
    }

    pub(crate) fn workers(&self) -> Vec<Arc<Worker>> {
        [&self.roster(Leg::Prefill).workers[..], &self.roster(Leg::Decode).workers].concat()
    }

    pub(crate) fn at(&self, origin: &Origin) -> Vec<Arc<Worker>> {
        self.workers().into_iter().filter(|worker| worker.client.origin() == origin).collect()
    }

    pub(crate) fn available(&self, role: Leg) -> Vec<Arc<Worker>> {
        self.roster(role).workers.iter().filter(|worker| worker.is_available()).cloned().collect()
    }

    pub(crate) async fn until_checked(&self) {
        for worker in self.workers() {
            worker.checked.cancelled().await;
        }
    }

    /// The wish of a request that names `model`, or none.
    pub(crate) fn wish(&self, model: impl FnOnce() -> Option<String>) -> Result<Wish, ApiError> {
        if !self.has_several_models.load(Relaxed) {
            return Ok(Wish::default());
        }
        let model =
            model().ok_or_else(|| ApiError::invalid("model: several are served, so name one"))?;
        let wish = Wish { model: Some(model), ..Wish::default() };
        let is_served = self.roster(Leg::Decode).workers.iter().any(|it| it.has_model(&wish));
        is_served.then_some(wish).ok_or_else(ApiError::no_model)
    }

    fn on_models_changed(&self) {
        let several = |role| {
            let roster = self.roster(role);
            let lists = roster.workers.iter().map(|worker| Arc::clone(&worker.facts.read().models));
            lists.filter(|list| !list.is_empty()).collect::<HashSet<_>>().len() > 1
        };
        self.has_several_models.store(several(Leg::Prefill) || several(Leg::Decode), Relaxed);
    }

    /// A decode worker for a hand-off from `prefill`, or else from any prefill worker.
    pub(crate) fn pick_decode(
        &self,
        wish: &Wish,
        prefill: Option<&Worker>,
    ) -> Result<Hold, ApiError> {
        let now = Instant::now();
        let has_partner = |decode: &Worker| {
            let pairs = decode.pairs.lock();
            let suits = |it: &Arc<Worker>| it.is_available() && pairs.allows(it.key, now);
            match prefill {
                Some(prefill) => pairs.allows(prefill.key, now),
                None => {
                    pairs.all_are_sound() || self.roster(Leg::Prefill).workers.iter().any(suits)
                }
            }
        };
        let decode = self.decode.pick(wish, now, &has_partner)?;
        if let Some(prefill) = prefill {
            decode.on_request(Some(prefill.key));
        }
        Ok(decode)
    }

    pub(crate) fn pick_prefill(&self, wish: &Wish, decode: &Worker) -> Result<Hold, ApiError> {
        let now = Instant::now();
        let suits = |prefill: &Worker| decode.pairs.lock().allows(prefill.key, now);
        let prefill = self.prefill.pick(wish, now, &suits)?;
        decode.on_request(Some(prefill.key));
        Ok(prefill)
    }
}

impl Group {
    /// Lowers its demands until a worker meets them. So breakers steer traffic away, but never turn
    /// a cluster that might answer into one that cannot.
    fn pick(
        &self,
        wish: &Wish,
        now: Instant,
        pair_allows: &dyn Fn(&Worker) -> bool,
    ) -> Result<Hold, ApiError> {
        let (roster, chooser) = (self.roster.load(), self.chooser.load());
        let Roster { workers, keys } = &**roster;
        let serves = |it: &Worker| it.is_available() && it.has_model(wish);
        let closed = |it: &Worker| serves(it) && it.breaker.lock().allows(now) && pair_allows(it);
        let untried =
            |it: &Worker| closed(it) && !wish.tried.iter().any(|tried| std::ptr::eq(&**tried, it));
        let has_room = |it: &Worker| untried(it) && it.slots.available_permits() > 0;
        let stands_in = |it: &Worker| it.can_stand_in() && it.has_model(wish);

        // `serves` comes again, since a newcomer may have ended the standing in just now.
        let demands: [&dyn Fn(&Worker) -> bool; 6] =
            [&has_room, &untried, &closed, &serves, &stands_in, &serves];
        let pick = demands.into_iter().find_map(|demand| {
            let candidates = Candidates {
                keys,
                is_eligible: &|index| demand(&workers[index]),
                load: &|index| workers[index].work.load(Relaxed),
                luck: rand::random(),
            };
            chooser.policy.pick(&candidates, &wish.query)
        });
        let pick = pick.ok_or_else(|| self.none_available())?;
        let work = match self.role {
            Leg::Prefill => pick.prefill_work(&wish.query),
            _ => pick.decode_work(&wish.query),
        };
        let worker = &workers[pick.index];
        worker.on_request(None);
        Ok(worker.hold(Count::Load).with_work(work, pick.cached))
    }

    fn none_available(&self) -> ApiError {
        let message = format!("no {} worker is available", self.role.name());
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message).on(self.role)
    }
}
