//! The workers, and the choice among them.

mod breaker;
mod drains;
mod monitor;
mod shim;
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

use http::StatusCode;
use kvgate_protocol::{ApiError, Leg};
use parking_lot::Mutex;

pub(crate) use self::{
    monitor::Monitor,
    shim::{ShimError, ShimSlot},
    worker::{Count, Hold, Worker},
};
use crate::{
    Config,
    policy::{Candidates, Policy},
};

pub(crate) struct Fleet {
    prefill: Group,
    decode: Group,
    /// With one model, names are the engines' business: SGLang takes any, and adapters come and go.
    has_several_models: AtomicBool,
    /// By decode worker. One lock, so that two drains are never granted on the same view.
    turns: Mutex<Vec<drains::Turn>>,
}

/// The workers of one role.
struct Group {
    role: Leg,
    workers: Vec<Arc<Worker>>,
    policy: Box<dyn Policy>,
}

/// What a request asks of its workers.
#[derive(Default)]
pub(crate) struct Wish {
    /// Set only if several models are served.
    pub(crate) model: Option<String>,
    /// Workers that have failed it already.
    pub(crate) tried: Vec<Arc<Worker>>,
}

impl Fleet {
    pub(crate) fn new(config: &Config) -> Self {
        let group = |role, members: Vec<_>, policy: crate::policy::PolicyKind| {
            let new =
                |(index, (origin, port))| Arc::new(Worker::new(origin, role, index, port, config));
            Group {
                role,
                workers: members.into_iter().enumerate().map(new).collect(),
                policy: policy.build(),
            }
        };
        let prefill = config.prefill.iter().map(|it| (&it.origin, it.bootstrap_port)).collect();
        let decode = config.decode.iter().map(|origin| (origin, 0)).collect();
        Self {
            prefill: group(Leg::Prefill, prefill, config.prefill_policy),
            decode: group(Leg::Decode, decode, config.decode_policy),
            has_several_models: AtomicBool::new(false),
            turns: Mutex::new(vec![drains::Turn::Serving; config.decode.len()]),
        }
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &Arc<Worker>> {
        self.prefill.workers.iter().chain(&self.decode.workers)
    }

    pub(crate) fn available(&self, role: Leg) -> impl Iterator<Item = &Arc<Worker>> {
        let group = if role == Leg::Prefill { &self.prefill } else { &self.decode };
        group.workers.iter().filter(|worker| worker.is_available())
    }

    /// The wish of a request that names `model`, or none.
    pub(crate) fn wish(&self, model: impl FnOnce() -> Option<String>) -> Result<Wish, ApiError> {
        if !self.has_several_models.load(Relaxed) {
            return Ok(Wish::default());
        }
        let model =
            model().ok_or_else(|| ApiError::invalid("model: several are served, so name one"))?;
        if !self.decode.workers.iter().any(|worker| worker.facts.read().models.contains(&model)) {
            return Err(ApiError::no_model());
        }
        Ok(Wish { model: Some(model), tried: Vec::new() })
    }

    fn on_models_changed(&self) {
        let several = |group: &Group| {
            let lists = group.workers.iter().map(|worker| worker.facts.read().models.clone());
            lists.filter(|list| !list.is_empty()).collect::<HashSet<_>>().len() > 1
        };
        self.has_several_models.store(several(&self.prefill) || several(&self.decode), Relaxed);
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
            let allowed =
                |prefill: &Worker| pairs.get(&prefill.index).is_none_or(|it| it.allows(now));
            pairs.is_empty()
                || prefill
                    .map_or_else(|| self.available(Leg::Prefill).any(|it| allowed(it)), allowed)
        };
        let decode = self.decode.pick(wish, now, &has_partner)?;
        if let Some(prefill) = prefill {
            decode.on_request(Some(prefill.index));
        }
        Ok(decode)
    }

    pub(crate) fn pick_prefill(&self, wish: &Wish, decode: &Worker) -> Result<Hold, ApiError> {
        let now = Instant::now();
        let suits = |prefill: &Worker| {
            decode.pairs.lock().get(&prefill.index).is_none_or(|it| it.allows(now))
        };
        let prefill = self.prefill.pick(wish, now, &suits)?;
        decode.on_request(Some(prefill.index));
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
        let serves = |it: &Worker| {
            it.is_available()
                && wish.model.as_ref().is_none_or(|model| it.facts.read().models.contains(model))
        };
        let closed = |it: &Worker| serves(it) && it.breaker.lock().allows(now) && pair_allows(it);
        let untried =
            |it: &Worker| closed(it) && !wish.tried.iter().any(|tried| std::ptr::eq(&**tried, it));
        let has_room = |it: &Worker| untried(it) && it.slots.available_permits() > 0;

        let demands: [&dyn Fn(&Worker) -> bool; 4] = [&has_room, &untried, &closed, &serves];
        let picked = demands.into_iter().find_map(|demand| {
            self.policy.pick(&Candidates {
                count: self.workers.len(),
                is_eligible: &|index| demand(&self.workers[index]),
                load: &|index| self.workers[index].count(Count::Load),
            })
        });
        let worker = &self.workers[picked.ok_or_else(|| self.none_available())?];
        worker.on_request(None);
        Ok(worker.hold(Count::Load))
    }

    fn none_available(&self) -> ApiError {
        let message = format!("no {} worker is available", self.role.name());
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message).on(self.role)
    }
}
