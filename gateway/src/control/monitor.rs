//! One task for each worker, which checks it again and again.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use kvgate_scheduler::{CheckResult, HealthChange, Model, ModelKey, PolicyKind, Role, Shim};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{
    breaker_log::BreakerLog,
    check::{Check, CheckError},
    engine_load,
    kv_events::Subscription,
    late_reads::LateReadWatcher,
    shim_watcher::ShimWatcher,
    transfer_counts,
};
use crate::{
    config::{Config, LiveConfig},
    dispatch::{Dispatcher, WorkerRegistry, report_tokens},
    engines::{Engine, ListedModel},
    upstream::{Links, Worker, WorkerInfo},
};

/// The time between checks of a worker that is down, or whose requests fail.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);
/// After this many failed checks in a row, the time between them grows to the usual interval.
const EAGER_RECHECKS: u32 = 40;
/// Checks are made in this many batches an interval, since waking up costs more than a check.
const BATCHES: u32 = 16;
/// A check is given up after this many timeouts, and the next check takes a new connection.
const TIMEOUTS_PER_CHECK: u32 = 3;
/// A server that has closed its port gets this many rechecks to send the replies that it has ready.
const CHECKS_FOR_LAST_REPLIES: u32 = 8;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Why a worker that is up gets no requests.
const NO_MODELS: &str = "its /v1/models has failed";
const NO_BUILD: &str = "it has failed to tell its version, and was given no revision";

/// What all monitors share.
#[derive(Clone)]
pub(crate) struct Monitors {
    pub(crate) config: LiveConfig,
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) links: Arc<Links>,
}

impl Monitors {
    /// Keeps a monitor running for each worker, and does the upkeep.
    pub(crate) async fn run(self, registry: Arc<WorkerRegistry>) {
        let mut running = HashMap::new();
        let mut breakers = BreakerLog::default();
        let mut upkeep = interval(UPKEEP_INTERVAL);
        upkeep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = registry.until_changed() => {
                    let workers = registry.workers();
                    let ids: HashSet<_> = workers.iter().map(|worker| worker.id).collect();
                    running.retain(|id, _| ids.contains(id));
                    for worker in workers {
                        running.entry(worker.id).or_insert_with(|| self.start(worker));
                    }
                }
                _ = upkeep.tick() => self.upkeep(&registry, &mut breakers),
            }
        }
    }

    /// Drops what is drained or idle, and logs the breakers that have changed.
    fn upkeep(&self, registry: &WorkerRegistry, breakers: &mut BreakerLog) {
        registry.remove_drained_workers();
        let workers = registry.workers().into_iter();
        let workers: HashMap<_, _> = workers.map(|worker| (worker.id, worker)).collect();
        let now = Instant::now().into_std();
        for worker in workers.values() {
            worker.client.close_idle();
            worker.transfers.lock().sweep(|id| workers.contains_key(&id), now);
        }
        breakers.update(&workers, &self.dispatcher);
        self.dispatcher.forget_idle_tenants();
    }

    fn start(&self, worker: Arc<Worker>) -> AbortOnDropHandle<()> {
        let monitor = Monitor {
            shared: self.clone(),
            worker,
            failures: 0,
            was_gone: false,
            late_reads: LateReadWatcher::default(),
            shim_watcher: None,
            kv_events: Vec::new(),
            engine_load: None,
            transfer_counts: None,
        };
        AbortOnDropHandle::new(tokio::spawn(monitor.run()))
    }
}

struct Monitor {
    shared: Monitors,
    worker: Arc<Worker>,
    /// The checks in a row that have failed, or have left its models unknown.
    failures: u32,
    /// Whether it has been down since its last good check.
    was_gone: bool,
    late_reads: LateReadWatcher,
    shim_watcher: Option<ShimWatcher>,
    /// One for each data-parallel rank, or none.
    kv_events: Vec<Subscription>,
    engine_load: Option<AbortOnDropHandle<()>>,
    transfer_counts: Option<AbortOnDropHandle<()>>,
}

impl Monitor {
    async fn run(mut self) {
        // The first wait is shortened at random, so that a large fleet is not checked all at once.
        let mut share = rand::random_range(0.5..1.0);
        loop {
            let config = self.shared.config.load_full();
            self.check(&config).await;
            let interval = config.health_interval;
            let pause = RECHECK_INTERVAL * self.failures.saturating_sub(EAGER_RECHECKS).max(1);
            let earliest = Instant::now() + pause.min(interval);
            if self.failures == 0 {
                let wait = interval.mul_f64(std::mem::replace(&mut share, 1.0));
                let due = on_grid(Instant::now() + wait, interval / BATCHES);
                let _ = timeout_at(due, self.worker.until_check_requested()).await;
            }
            sleep_until(earliest).await;
        }
    }

    /// A slow check counts as missed each time that its timeout passes, but it goes on: a late
    /// answer still shows that the worker is alive.
    async fn check(&mut self, config: &Config) {
        let worker = Arc::clone(&self.worker);
        let links = Arc::clone(&self.shared.links);
        let may_be_new = self.failures > 0 || !worker.is_checked();
        let check =
            Check { worker: &worker, config, links: &links, may_be_new, was_gone: self.was_gone };
        let began = Instant::now().into_std();
        let mut running = pin!(check.run());
        for _ in 0..TIMEOUTS_PER_CHECK {
            worker.liveness.take_has_served();
            match timeout(config.health_timeout, &mut running).await {
                Ok(Ok(info)) => {
                    worker.liveness.on_check_passed(began);
                    return self.on_passed(info, config).await;
                }
                Ok(Err(error)) => return self.on_failed(&error),
                Err(_) => self.on_failed(&CheckError::Timeout),
            }
        }
    }

    async fn on_passed(&mut self, info: WorkerInfo, config: &Config) {
        self.failures = if info.awaits_models { self.failures.saturating_add(1) } else { 0 };
        self.was_gone = false;
        let problem = match &info {
            WorkerInfo { awaits_models: true, models, .. } if models.is_empty() => Some(NO_MODELS),
            WorkerInfo { awaits_models: true, .. } => Some(NO_BUILD),
            _ => None,
        };
        self.apply(info, config);
        self.on_result(CheckResult::Passed, problem.map(str::to_owned));
        let worker = &self.worker;
        if worker.role() == Role::Prefill
            && let Some(status) =
                self.shared.dispatcher.with_fleet(|fleet, now| fleet.status(worker.id, now))
        {
            self.late_reads.after_check(worker, &status, config).await;
        }
    }

    fn on_failed(&mut self, error: &CheckError) {
        self.failures = self.failures.saturating_add(1);
        match error.result(self.worker.liveness.take_has_served()) {
            Some(result) => {
                if result == CheckResult::Refused {
                    self.worker.on_gone();
                }
                self.on_result(result, Some(error.to_string()));
                let is_closed =
                    result == CheckResult::Refused && self.failures >= CHECKS_FOR_LAST_REPLIES;
                if is_closed && self.worker.stated_engine().is_some_and(|it| it.hangs_when_closed) {
                    self.worker.liveness.set_lost(true);
                }
            }
            None => self.worker.on_checked(),
        }
    }

    fn on_result(&mut self, result: CheckResult, problem: Option<String>) {
        let worker = &self.worker;
        let role = worker.role().name();
        worker.problem.lock().clone_from(&problem);
        let change =
            self.shared.dispatcher.update_fleet(|fleet, _| fleet.on_check(worker.id, result));
        worker.on_checked();
        let Some(change) = change else { return };
        self.was_gone |= change != HealthChange::Up;
        let is_lost = change == HealthChange::Lost;
        match problem.filter(|_| change != HealthChange::Up) {
            None => tracing::info!(worker = %worker.url, "a {role} worker is up"),
            Some(problem) => {
                tracing::warn!(worker = %worker.url, moves_requests = is_lost, "a {role} worker is down: {problem}");
            }
        }
        worker.liveness.set_lost(is_lost);
    }

    /// Passes on what a good check has found.
    fn apply(&mut self, info: WorkerInfo, config: &Config) {
        let worker = &self.worker;
        let engine = worker.engine_by(&info.models);
        let models = (!info.awaits_models).then(|| names_served(&info.models, engine));
        let ranks = info.ranks;
        if worker.global_rank(0) != info.first_rank.unwrap_or(0) {
            self.kv_events.clear();
        }
        let shim = info
            .shim
            .as_ref()
            .map(|shim| Shim { slots: shim.slots, incarnation: shim.incarnation.clone() });
        if worker.info.read().models != info.models {
            let base_models = info.models.iter().filter(|model| model.parent.is_none());
            self.shared.dispatcher.add_model_names(base_models.map(|model| &model.id));
        }
        let earlier = worker.info.read().build.clone();
        if earlier.is_known() && info.build.is_known() && earlier != info.build {
            tracing::info!(worker = %worker.url, build = %info.build, "a worker reports another build");
        }
        let pairing = worker.pairing(&info.revision);
        let is_locked = info.is_locked;
        self.shared.dispatcher.update_fleet(|fleet, now| {
            // Under the scheduler's lock, so that a request which waits for this sees both change.
            *worker.info.write() = info;
            fleet.set_pairing(worker.id, pairing);
            fleet.set_ignores_model_name(worker.id, engine.ignores_model_name);
            report_tokens(worker, fleet, now);
            match models {
                _ if is_locked => fleet.on_listing_refused(worker.id),
                Some(models) => fleet.set_models(worker.id, models),
                None => fleet.on_listing_failed(worker.id),
            }
            fleet.set_ranks(worker.id, ranks);
            fleet.set_shim(worker.id, shim);
        });
        if worker.role().generates() {
            ShimWatcher::renew(&mut self.shim_watcher, &self.shared.dispatcher, worker);
        }
        let follows_events = config.scheduler.routing.policy(worker.role()) == PolicyKind::KvAware;
        let ranks = if follows_events { ranks.unwrap_or(config.scheduler.ranks) } else { 0 };
        self.kv_events.truncate(ranks as usize);
        let missing = self.kv_events.len() as u32..ranks;
        self.kv_events
            .extend(missing.map(|rank| Subscription::start(worker, rank, config.kv_event_ports)));
        if engine_load::interval_for(worker, config).is_some() {
            let Monitors { config, dispatcher, .. } = self.shared.clone();
            let task = engine_load::follow(config, dispatcher, Arc::clone(worker));
            keep_running(&mut self.engine_load, task);
        }
        if worker.counts_transfers() && config.engine_load_interval.is_some() {
            let Monitors { config, dispatcher, .. } = self.shared.clone();
            let task = transfer_counts::follow(config, dispatcher, Arc::clone(worker));
            keep_running(&mut self.transfer_counts, task);
        }
    }
}

/// Starts `task`, unless the previous one still runs.
fn keep_running(
    handle: &mut Option<AbortOnDropHandle<()>>,
    task: impl Future<Output = ()> + Send + 'static,
) {
    if handle.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
        *handle = Some(AbortOnDropHandle::new(tokio::spawn(task)));
    }
}

fn names_served(listed: &[ListedModel], engine: &Engine) -> Vec<Model> {
    let model = |name: &str, is_adapter| Model { name: ModelKey::of(name), is_adapter };
    let own = listed.iter().map(|listed| model(&listed.id, listed.parent.is_some()));
    let alias = |listed: &ListedModel| (engine.adapter_alias)(listed.parent.as_ref()?, &listed.id);
    own.chain(listed.iter().filter_map(alias).map(|alias| model(&alias, true))).collect()
}

/// Rounds `time` up to a multiple of `step`, so that monitors wake together.
fn on_grid(time: Instant, step: Duration) -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let step = step.max(Duration::from_millis(1));
    *ORIGIN + step.mul_f64((time - *ORIGIN).div_duration_f64(step).ceil())
}
