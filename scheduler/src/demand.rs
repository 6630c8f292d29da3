//! How busy each model's workers are, and how many it would take, for an autoscaler.

use std::time::Duration;

use crate::{
    fleet::Fleet,
    ids::{ModelKey, Role, Time},
    pools::ModelWorkers,
    queue::{LineKey, Queue},
};

/// `workers_wanted` is sized to bring the saturation to this level.
const TARGET_SATURATION: f64 = 0.8;
/// A model wants at least one worker for this long after a request, even one that was refused.
const DEMAND_MEMORY: Duration = Duration::from_secs(120);

/// The demand for one role of one model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    /// `None` while no worker has listed a model.
    pub model: Option<ModelKey>,
    /// The role.
    pub role: Role,
    /// Its available workers.
    pub workers: usize,
    /// The requests in this replica's queue for the model, and in these engines' own queues.
    pub requests_waiting: u64,
    /// The tokens of the prompts in this replica's queue.
    pub tokens_waiting: u64,
    /// 1 if the workers are just full, and more if requests wait.
    pub saturation: f64,
    /// How many workers the current load needs.
    pub workers_wanted: usize,
}

pub(crate) fn of(fleet: &Fleet, queue: &Queue, now: Time) -> Vec<Demand> {
    let models = &fleet.pools.models;
    let mut queued = vec![(0, 0); models.len()];
    for (_, line, request) in queue.requests() {
        let LineKey::Workers { scope, .. } = line else { continue };
        let (requests, tokens) = &mut queued[scope.model];
        *requests += 1;
        *tokens += request.prompt.tokens;
    }
    let catalog = &fleet.pools.catalog.models;
    let mut all = Vec::new();
    for (&name, known) in catalog.iter().filter(|(name, _)| name.is_some() || catalog.len() == 1) {
        let is_asked_for =
            known.last_request.is_some_and(|time| now.saturating_sub(time) < DEMAND_MEMORY);
        let position = models.iter().position(|model| model.name == name);
        let is_new = known.roles == [false; 3];
        for role in Role::ALL.into_iter().filter(|&role| is_new || known.roles[role as usize]) {
            let (requests_waiting, tokens_waiting) = position.map_or((0, 0), |index| queued[index]);
            let mut demand = Demand {
                model: name,
                role,
                workers: 0,
                requests_waiting,
                tokens_waiting,
                saturation: 0.0,
                workers_wanted: 0,
            };
            if let Some(index) = position {
                demand.add_workers(fleet, &models[index]);
            }
            let needed = demand.workers as f64 * demand.saturation / TARGET_SATURATION;
            demand.workers_wanted = (needed.ceil() as usize).max(is_asked_for.into());
            all.push(demand);
        }
    }
    all
}

impl Demand {
    fn add_workers(&mut self, fleet: &Fleet, model: &ModelWorkers) {
        let workers = model.workers(self.role).map(|id| &fleet.workers[id]);
        let slots = fleet.config.limits.decode_slots;
        let queued = self.requests_waiting;
        let mut open = 0;
        let mut sum = 0.0;
        for worker in workers.filter(|worker| worker.is_available()) {
            self.workers += 1;
            self.requests_waiting += worker.room.waiting_in_engine();
            open += worker.room.requests;
            sum += worker.room.saturation(self.role, slots);
        }
        // Assume that each queued request will add as much load as an open one does.
        self.saturation =
            sum / self.workers.max(1) as f64 * (1.0 + queued as f64 / open.max(1) as f64);
    }
}
