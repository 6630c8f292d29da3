//! A cluster in virtual time. The schedulers are the gateway's own, and the workers are a [`Model`].

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
    time::Duration,
};

use kvgate_protocol::{ClientRequest, Route, json::JsonError};
use kvgate_scheduler::{
    self as scheduler, Action, CacheReport, CheckResult, Decision, Load, PolicyKind, Prompt,
    RequestId, Role, RoutingRequest, Scheduler, Sender, TICK, WorkerId,
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    Model, Report, Times, Trace,
    batch::Batch,
    model::Prefill,
    trace::{BLOCK_TOKENS, Request},
};

/// What a trace is played against.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The settings of each replica's scheduler.
    pub scheduler: scheduler::Config,
    /// At least 1.
    pub prefill_workers: usize,
    /// At least 1.
    pub decode_workers: usize,
    /// Gateways that share nothing. Each request goes to one of them at random.
    pub replicas: usize,
    /// The workers.
    pub model: Model,
    /// How many times faster than in the trace requests arrive.
    pub load: f64,
    /// Seeds every random choice.
    pub seed: u64,
}

/// A trace, read as the gateway would read its requests.
pub struct Simulator<'a> {
    trace: &'a Trace,
    routing: Vec<RoutingRequest>,
}

impl<'a> Simulator<'a> {
    /// Hashes the prompts, which all runs share.
    pub fn new(trace: &'a Trace) -> Result<Self, JsonError> {
        let routing = |request: &Request| {
            let parsed = ClientRequest::parse(Route::Chat, request.body("model"))?;
            Ok(RoutingRequest {
                prompt: Prompt::hashed(parsed.prompt_seeds(), &parsed.prompt_parts()),
                // A trace names no users. Its first block is often a system prompt.
                session: request.hash_ids.iter().take(2).next_back().copied(),
                ..RoutingRequest::default()
            })
        };
        Ok(Self { trace, routing: trace.0.iter().map(routing).collect::<Result<_, _>>()? })
    }

    /// Plays the whole trace.
    pub fn run(&self, cluster: &Cluster) -> Report {
        let mut run = Run::new(&self.trace.0, cluster);
        for (request, routing) in self.trace.0.iter().zip(&self.routing) {
            run.advance_to(request.arrival(cluster.load));
            run.arrive(routing);
        }
        run.advance_to(Duration::MAX);
        let tallies: Vec<_> = run.prefills.iter().map(|worker| worker.cache.tally).collect();
        Report {
            policy: Some(cluster.scheduler.routing.prefill.name()),
            prefill_workers: Some(cluster.prefill_workers),
            decode_workers: Some(cluster.decode_workers),
            ..Report::of(self.trace, &tallies, run.times)
        }
    }
}

/// One gateway.
struct Replica {
    scheduler: Scheduler,
    prefill_ids: Vec<WorkerId>,
    /// Each worker's place among those of its role.
    index_of: HashMap<WorkerId, usize>,
    /// The queued requests' places in the trace.
    queued: HashMap<RequestId, usize>,
    is_tick_due: bool,
}

impl Replica {
    fn new(cluster: &Cluster, seed: u64) -> Self {
        let mut scheduler = Scheduler::new(cluster.scheduler.clone(), seed);
        let mut index_of = HashMap::new();
        let mut add = |role, index| {
            let fleet = scheduler.fleet_mut();
            let id = fleet.add_worker(&format!("{} {index}", cluster.seed), role);
            fleet.on_check(id, CheckResult::Passed);
            index_of.insert(id, index);
            id
        };
        let prefill_ids =
            (0..cluster.prefill_workers).map(|index| add(Role::Prefill, index)).collect();
        for index in 0..cluster.decode_workers {
            add(Role::Decode, index);
        }
        Self { scheduler, prefill_ids, index_of, queued: HashMap::new(), is_tick_due: false }
    }
}

/// A request of the trace that has workers.
struct Running {
    replica: usize,
    id: RequestId,
    prefill: Option<Load>,
    decode: Load,
    first_token: Option<Duration>,
}

struct PrefillWorker {
    cache: Prefill,
    /// The first is being computed.
    queue: VecDeque<usize>,
}

#[derive(Clone, Default)]
struct DecodeWorker {
    batch: Batch,
    /// Counts the changes to the batch. Each makes the event of the next milestone obsolete.
    version: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Prefilled { worker: usize },
    Transferred { request: usize },
    Milestone { worker: usize, version: u64 },
    Tick { replica: usize },
}

struct Run<'a> {
    requests: &'a [Request],
    cluster: &'a Cluster,
    rng: SmallRng,
    now: Duration,
    replicas: Vec<Replica>,
    prefills: Vec<PrefillWorker>,
    decodes: Vec<DecodeWorker>,
    arrivals: usize,
    /// By the place in the trace.
    running: HashMap<usize, Running>,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    times: Times,
}

impl<'a> Run<'a> {
    fn new(requests: &'a [Request], cluster: &'a Cluster) -> Self {
        let mut rng = SmallRng::seed_from_u64(cluster.seed);
        let prefill =
            |_| PrefillWorker { cache: Prefill::new(cluster.model), queue: VecDeque::new() };
        Self {
            requests,
            cluster,
            replicas: (0..cluster.replicas).map(|_| Replica::new(cluster, rng.random())).collect(),
            rng,
            now: Duration::ZERO,
            prefills: (0..cluster.prefill_workers).map(prefill).collect(),
            decodes: vec![DecodeWorker::default(); cluster.decode_workers],
            arrivals: 0,
            running: HashMap::new(),
            events: BinaryHeap::new(),
            times: Times::default(),
        }
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.events.push(Reverse((self.now.saturating_add(delay), event)));
    }

    fn advance_to(&mut self, time: Duration) {
        while self.events.peek().is_some_and(|Reverse((due, _))| *due <= time)
            && let Some(Reverse((due, event))) = self.events.pop()
        {
            self.now = due;
            match event {
                Event::Prefilled { worker } => self.on_prefilled(worker),
                Event::Transferred { request } => self.on_transferred(request),
                Event::Milestone { worker, version } if version == self.decodes[worker].version => {
                    self.on_milestone(worker);
                }
                Event::Milestone { .. } => {}
                Event::Tick { replica } => {
                    self.replicas[replica].is_tick_due = false;
                    self.replicas[replica].scheduler.on_tick(due);
                    self.take_actions(replica);
                }
            }
        }
        self.now = time;
    }

    fn arrive(&mut self, routing: &RoutingRequest) {
        let request = self.arrivals;
        self.arrivals += 1;
        let replica = self.rng.random_range(0..self.replicas.len());
        let with_reports =
            (self.cluster.scheduler.routing.prefill == PolicyKind::KvAware).then(|| {
                RoutingRequest {
                    cache_reports: self.cache_reports(replica, request),
                    ..routing.clone()
                }
            });
        let Replica { scheduler, queued, .. } = &mut self.replicas[replica];
        let Ok(id) = scheduler.arrive(Sender::default()) else { return };
        match scheduler.schedule(id, with_reports.as_ref().unwrap_or(routing), self.now) {
            Some(decision) => self.on_decision(replica, id, request, decision),
            None => drop(queued.insert(id, request)),
        }
        self.take_actions(replica);
    }

    fn cache_reports(&self, replica: usize, request: usize) -> Vec<CacheReport> {
        let Request { input_length, hash_ids, .. } = &self.requests[request];
        let workers = self.prefills.iter().zip(&self.replicas[replica].prefill_ids);
        let reports = workers.map(|(prefill, &worker)| {
            let cached = (*input_length).min(prefill.cache.hits(hash_ids) as u64 * BLOCK_TOKENS);
            CacheReport { worker, rank: 0, cached, is_complete: true }
        });
        reports.collect()
    }

    fn take_actions(&mut self, replica: usize) {
        while let Some(action) = self.replicas[replica].scheduler.poll_action() {
            if let Action::Wake(id, decision) = action
                && let Some(request) = self.replicas[replica].queued.remove(&id)
            {
                self.on_decision(replica, id, request, decision);
            }
        }
        let Replica { queued, is_tick_due, .. } = &mut self.replicas[replica];
        // Modelled workers never fail, so a tick can only end a wait that has a time limit.
        let can_time_out = self.cluster.scheduler.limits.queue_timeout < Duration::MAX;
        if can_time_out && !queued.is_empty() && !std::mem::replace(is_tick_due, true) {
            self.after(TICK, Event::Tick { replica });
        }
    }

    fn on_decision(&mut self, replica: usize, id: RequestId, request: usize, decision: Decision) {
        let Decision::Assigned(assignment) = decision else {
            return self.replicas[replica].scheduler.finish(id, 0, self.now);
        };
        let prefill = match assignment.prefill {
            scheduler::Prefill::On(load) => Some(load),
            _ => None,
        };
        let worker = prefill.as_ref().map(|load| self.replicas[replica].index_of[&load.worker()]);
        let running =
            Running { replica, id, prefill, decode: assignment.decode, first_token: None };
        self.running.insert(request, running);
        let Some(worker) = worker else { return self.on_transferred(request) };
        self.prefills[worker].queue.push_back(request);
        if self.prefills[worker].queue.len() == 1 {
            self.begin_prefill(worker);
        }
    }

    fn begin_prefill(&mut self, worker: usize) {
        let PrefillWorker { cache, queue } = &mut self.prefills[worker];
        let Some(&request) = queue.front() else { return };
        let Request { hash_ids, input_length, .. } = &self.requests[request];
        let (_, time) = cache.begin(hash_ids, *input_length);
        self.after(time, Event::Prefilled { worker });
    }

    fn on_prefilled(&mut self, worker: usize) {
        let Some(request) = self.prefills[worker].queue.pop_front() else { return };
        let Request { hash_ids, input_length, .. } = &self.requests[request];
        self.prefills[worker].cache.store(hash_ids);
        if let Some(running) = self.running.get_mut(&request)
            && let Some(load) = running.prefill.take()
        {
            self.replicas[running.replica].scheduler.release(load, self.now);
        }
        self.after(self.cluster.model.transfer_time(*input_length), Event::Transferred { request });
        self.begin_prefill(worker);
    }

    fn on_transferred(&mut self, request: usize) {
        let running = &self.running[&request];
        let worker = self.replicas[running.replica].index_of[&running.decode.worker()];
        let tokens = self.requests[request].input_length;
        self.decodes[worker].batch.add(request, tokens, self.now, &self.cluster.model);
        self.on_batch_changed(worker);
    }

    fn on_milestone(&mut self, worker: usize) {
        let batch = &mut self.decodes[worker].batch;
        let Some(index) = batch.reach_milestone(self.now) else { return };
        let Some(mut running) = self.running.remove(&index) else { return };
        let request = &self.requests[index];
        let elapsed = self.now - request.arrival(self.cluster.load);
        let Some(first_token) = running.first_token else {
            running.first_token = Some(elapsed);
            batch.keep(index, request.output_length - 1);
            self.running.insert(index, running);
            return self.on_batch_changed(worker);
        };
        batch.remove(request.input_length);
        self.on_batch_changed(worker);
        self.times.add(first_token, elapsed, request.output_length);
        let scheduler = &mut self.replicas[running.replica].scheduler;
        scheduler.release(running.decode, self.now);
        scheduler.finish(running.id, 0, self.now);
        self.take_actions(running.replica);
    }

    fn on_batch_changed(&mut self, worker: usize) {
        let DecodeWorker { batch, version } = &mut self.decodes[worker];
        *version += 1;
        if let Some(due) = batch.next_milestone(&self.cluster.model) {
            self.events.push(Reverse((due, Event::Milestone { worker, version: *version })));
        }
    }
}
