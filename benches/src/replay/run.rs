//! The events of one play of a trace in virtual time.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    time::Duration,
};

use kvgate_scheduler::{
    Action, Assignment, CacheReport, Decision, Load, PolicyKind, Prefill, RequestId, Role,
    RoutingRequest, Sender, TICK,
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    cache::PrefixCache,
    cluster::{Cluster, GIVE_UP_AFTER, RETRY_PAUSE},
    replica::Replica,
    report::{Report, Times, imbalance, share},
    simulated_worker::Worker,
    trace::{Request, Trace},
};

/// A request of the trace that has workers.
struct Running {
    replica: usize,
    id: RequestId,
    prefill: Option<Load>,
    decode: Load,
    /// Whether the worker that generates also computes the prompt.
    is_alone: bool,
    first_token: Option<Duration>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Prefilled { worker: usize, cached: u64 },
    Transferred { request: usize },
    Milestone { worker: usize, version: u64 },
    Tick { replica: usize },
    Arrival { request: usize },
}

#[derive(Default)]
struct Totals {
    arrivals: usize,
    first_tokens: usize,
    /// The requests that had no token yet at the latest arrival.
    behind: usize,
    to_first_token: Duration,
    computing: Duration,
    computed_on_decode: usize,
    peak_kv_tokens: u64,
}

pub(super) struct Run<'a> {
    trace: &'a Trace,
    /// The trace's requests, as a gateway sees them.
    routing: &'a [RoutingRequest],
    cluster: &'a Cluster,
    rng: SmallRng,
    now: Duration,
    /// When the workers' loads were last read.
    reported: Option<Duration>,
    replicas: Vec<Replica>,
    workers: Vec<Worker>,
    /// When each request of the trace was first sent.
    sent: Vec<Option<Duration>>,
    /// When each open session began, by the request that is its current turn.
    session_starts: HashMap<usize, Duration>,
    /// By the place in the trace.
    running: HashMap<usize, Running>,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    times: Times,
    totals: Totals,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        trace: &'a Trace,
        routing: &'a [RoutingRequest],
        cluster: &'a Cluster,
    ) -> Self {
        let mut rng = SmallRng::seed_from_u64(cluster.seed);
        let worker = |role| {
            let cache = PrefixCache::new(cluster.model.cache_tokens_of(role), trace.block_tokens());
            Worker { role, cache, ..Worker::default() }
        };
        let roles = Role::ALL.into_iter().flat_map(|role| vec![role; cluster.shape.count(role)]);
        let arrivals = trace.requests.iter().enumerate();
        let arrivals = arrivals.filter(|(_, it)| !(cluster.is_closed_loop && it.is_later_turn));
        let arrival = |(request, it): (_, &Request)| {
            Reverse((it.arrival(cluster.load), Event::Arrival { request }))
        };
        Self {
            trace,
            routing,
            cluster,
            replicas: (0..cluster.replicas).map(|_| Replica::new(cluster, rng.random())).collect(),
            rng,
            now: Duration::ZERO,
            reported: None,
            workers: roles.map(worker).collect(),
            sent: vec![None; trace.requests()],
            session_starts: HashMap::new(),
            running: HashMap::new(),
            events: arrivals.map(arrival).collect(),
            times: Times::new(cluster),
            totals: Totals::default(),
        }
    }

    fn on_arrival(&mut self, request: usize) {
        if self.sent[request].is_none() {
            self.sent[request] = Some(self.now);
            self.times.last_arrival = self.now;
            self.totals.arrivals += 1;
            self.totals.behind = self.totals.arrivals - self.totals.first_tokens;
        }
        let routing = &self.routing[request];
        let replica = self.rng.random_range(0..self.replicas.len());
        let policies = self.cluster.scheduler.routing.policies();
        let with_reports = policies.contains(&PolicyKind::KvAware).then(|| RoutingRequest {
            cache_reports: self.cache_reports(replica, request),
            ..routing.clone()
        });
        let Replica { scheduler, queued, .. } = &mut self.replicas[replica];
        let Ok(id) = scheduler.arrive(Sender::default()) else { return self.on_refused(request) };
        match scheduler.schedule(id, with_reports.as_ref().unwrap_or(routing), self.now) {
            Some(decision) => self.on_decision(replica, id, request, decision),
            None => drop(queued.insert(id, request)),
        }
        self.take_actions(replica);
    }

    /// The time since the request was first sent.
    fn elapsed(&self, request: usize) -> Duration {
        self.now - self.sent[request].unwrap_or(self.now)
    }

    fn on_refused(&mut self, request: usize) {
        if self.cluster.is_closed_loop && self.elapsed(request) < GIVE_UP_AFTER {
            self.after(RETRY_PAUSE, Event::Arrival { request });
        }
    }

    /// In a closed loop, the answer to `request` lets its session go on, or ends it.
    fn on_answered(&mut self, request: usize) {
        let Some(sessions) = &mut self.times.sessions else { return };
        let start = self.session_starts.remove(&request).or(self.sent[request]).unwrap_or(self.now);
        match self.trace.requests[request].next_turn {
            Some((request, pause)) => {
                self.session_starts.insert(request, start);
                self.after(pause, Event::Arrival { request });
            }
            None => sessions.push(self.now - start),
        }
    }

    /// Plays the trace until every request has ended.
    pub(super) fn play(mut self) -> Report {
        while let Some(Reverse((due, event))) = self.events.pop() {
            self.on_event(due, event);
        }
        let behind = self.totals.behind.saturating_sub(self.workers.len());
        let Self { cluster, workers, totals, now, .. } = self;
        let (prefills, others) = workers.split_at(cluster.shape.prefill);
        let tallies =
            |workers: &[Worker]| Vec::from_iter(workers.iter().map(|worker| worker.cache.tally));
        let utilisation = |workers: &[Worker]| {
            let busy =
                workers.iter().map(|worker| (worker.computing + worker.batch.busy).as_secs_f64());
            share(busy.sum(), workers.len() as f64 * now.as_secs_f64())
        };
        let mean_ms = |time: Duration| share(time.as_secs_f64() * 1e3, totals.first_tokens as f64);
        let routing = &cluster.scheduler.routing;
        Report {
            policy: Some(
                if prefills.is_empty() { routing.regular } else { routing.prefill }.name(),
            ),
            prefill_workers: Some(cluster.shape.prefill),
            decode_workers: Some(cluster.shape.decode),
            regular_workers: Some(cluster.shape.regular),
            overloaded: Some(20 * behind > totals.arrivals),
            imbalance: imbalance(&tallies(if prefills.is_empty() { others } else { prefills })),
            ttft_computing_ms: mean_ms(totals.computing),
            ttft_queueing_ms: mean_ms(totals.to_first_token.saturating_sub(totals.computing)),
            prefill_utilisation: utilisation(prefills),
            decode_utilisation: utilisation(others),
            decode_peak_kv_tokens: Some(totals.peak_kv_tokens),
            computed_on_decode: share(totals.computed_on_decode as f64, totals.first_tokens as f64),
            ..Report::of(self.trace, cluster.load, &tallies(&workers), self.times)
        }
    }

    fn request(&self, request: usize) -> &'a Request {
        &self.trace.requests[request]
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.events.push(Reverse((self.now.saturating_add(delay), event)));
    }

    fn on_event(&mut self, due: Duration, event: Event) {
        if matches!(event, Event::Milestone { worker, version } if version != self.workers[worker].version)
        {
            return;
        }
        self.report_loads_before(due);
        self.now = due;
        match event {
            Event::Prefilled { worker, cached } => self.on_prefilled(worker, cached),
            Event::Transferred { request } => self.on_transferred(request),
            Event::Milestone { worker, .. } => self.on_milestone(worker),
            Event::Tick { replica } => {
                self.replicas[replica].is_tick_due = false;
                self.replicas[replica].scheduler.on_tick(due);
                self.take_actions(replica);
            }
            Event::Arrival { request } => self.on_arrival(request),
        }
    }

    /// Gives the replicas what they would last have read from the engines by `time`.
    fn report_loads_before(&mut self, time: Duration) {
        let Some(interval) = self.cluster.engine_load_interval else { return };
        let last = interval.mul_f64(time.div_duration_f64(interval).floor().min(1e15)).min(time);
        if self.reported.replace(last) == Some(last) {
            return;
        }
        let routing = &self.cluster.scheduler.routing;
        let workers = self.workers.iter().enumerate();
        for (index, worker) in workers.filter(|(_, it)| routing.heeds_engine_load(it.role)) {
            let (load, progress) = worker.report(last, &self.cluster.model);
            for Replica { scheduler, workers, .. } in &mut self.replicas {
                scheduler.fleet_mut().on_engine_load(workers[index], Some(load));
                scheduler.fleet_mut().on_engine_progress(workers[index], progress, last);
            }
        }
    }

    fn cache_reports(&self, replica: usize, request: usize) -> Vec<CacheReport> {
        let Request { input_length, hash_ids, .. } = self.request(request);
        let workers = self.workers.iter().zip(&self.replicas[replica].workers);
        let reporting = workers.filter(|(worker, _)| {
            self.cluster.scheduler.routing.policy(worker.role) == PolicyKind::KvAware
        });
        let reports = reporting.map(|(worker, &id)| CacheReport {
            worker: id,
            rank: 0,
            cached: worker.cache.cached(hash_ids, *input_length),
            is_complete: true,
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
        // Modelled workers never fail, so ticks matter only for the queue's timeout and for latency
        // targets.
        let config = &self.cluster.scheduler;
        let needs_ticks =
            config.limits.queue_timeout < Duration::MAX || config.routing.targets.are_set();
        if needs_ticks && !queued.is_empty() && !std::mem::replace(is_tick_due, true) {
            self.after(TICK, Event::Tick { replica });
        }
    }

    fn on_decision(&mut self, replica: usize, id: RequestId, request: usize, decision: Decision) {
        let Decision::Assigned(Assignment { decode, prefill, .. }) = decision else {
            self.replicas[replica].scheduler.finish(id, 0, self.now);
            return self.on_refused(request);
        };
        let prefill = match prefill {
            Prefill::On(load) => Some(load),
            _ => None,
        };
        let worker = prefill.as_ref().map(|load| self.replicas[replica].index_of[&load.worker()]);
        let is_alone = prefill.is_none();
        let running = Running { replica, id, prefill, decode, is_alone, first_token: None };
        self.running.insert(request, running);
        match worker {
            Some(worker) => self.add_prompt(worker, request),
            None => self.send_to_decode(request),
        }
    }

    fn add_prompt(&mut self, worker: usize, request: usize) {
        self.workers[worker].prompts.push_back(request);
        if self.workers[worker].prompts.len() == 1 {
            self.begin_prompt(worker);
        }
    }

    fn begin_prompt(&mut self, index: usize) {
        let Some(&request) = self.workers[index].prompts.front() else { return };
        let Request { hash_ids, input_length, .. } = self.request(request);
        let model = &self.cluster.model;
        let worker = &mut self.workers[index];
        let cached = worker.cache.begin(hash_ids, *input_length);
        let time = model.prefill_time(cached, *input_length);
        self.totals.computing += time;
        if worker.role == Role::Prefill {
            worker.computing += time;
            return self.after(time, Event::Prefilled { worker: index, cached });
        }
        self.totals.computed_on_decode += usize::from(worker.role == Role::Decode);
        let chunks = (input_length - cached).div_ceil(model.chunk_tokens.unwrap_or(u64::MAX));
        worker.batch.begin_prompt(request, time, chunks.max(1), self.now, model);
        self.on_batch_changed(index);
    }

    fn on_prefilled(&mut self, worker: usize, cached: u64) {
        let Some(request) = self.workers[worker].prompts.pop_front() else { return };
        let Request { hash_ids, input_length, .. } = self.request(request);
        self.workers[worker].cache.store(hash_ids);
        self.workers[worker].finished += 1;
        if let Some(running) = self.running.get_mut(&request)
            && let Some(load) = running.prefill.take()
        {
            let scheduler = &mut self.replicas[running.replica].scheduler;
            scheduler.fleet_mut().on_prefilled(
                &load,
                Some(cached as f64 / *input_length as f64),
                self.now,
            );
            scheduler.release(load, self.now);
        }
        self.send_to_decode(request);
        self.begin_prompt(worker);
    }

    fn decode_of(&self, request: usize) -> usize {
        let running = &self.running[&request];
        self.replicas[running.replica].index_of[&running.decode.worker()]
    }

    fn send_to_decode(&mut self, request: usize) {
        let worker = self.decode_of(request);
        self.workers[worker].waiting.push_back(request);
        self.admit(worker);
    }

    /// A request that is too large for the worker's memory runs when it is alone.
    fn admit(&mut self, index: usize) {
        let model = &self.cluster.model;
        while let Some(&request) = self.workers[index].waiting.front() {
            let Request { hash_ids, input_length, output_length, .. } = self.request(request);
            let worker = &mut self.workers[index];
            let kv_tokens = worker.kv_tokens + input_length + output_length;
            if worker.kv_tokens > 0 && model.kv_tokens.is_some_and(|limit| kv_tokens > limit) {
                return;
            }
            worker.waiting.pop_front();
            worker.kv_tokens = kv_tokens;
            worker.prompt_tokens += input_length;
            self.totals.peak_kv_tokens = self.totals.peak_kv_tokens.max(kv_tokens);
            if self.running[&request].is_alone {
                self.add_prompt(index, request);
            } else {
                worker.fetching += 1;
                let time =
                    model.transfer_time(worker.cache.begin_transfer(hash_ids, *input_length));
                self.totals.computing += time;
                self.after(time, Event::Transferred { request });
            }
        }
    }

    fn on_transferred(&mut self, request: usize) {
        let worker = self.decode_of(request);
        let tokens = self.request(request).input_length;
        self.workers[worker].fetching -= 1;
        self.workers[worker].batch.add(request, tokens, self.now, &self.cluster.model);
        self.on_batch_changed(worker);
    }

    fn on_milestone(&mut self, worker: usize) {
        let Some(request) =
            self.workers[worker].batch.reach_milestone(self.now, &self.cluster.model)
        else {
            return;
        };
        let elapsed = self.elapsed(request);
        let Some(running) = self.running.get_mut(&request) else { return };
        match running.first_token.replace(elapsed) {
            None => self.on_first_token(worker, request, elapsed),
            Some(first_token) => self.on_last_token(worker, request, first_token, elapsed),
        }
    }

    fn on_first_token(&mut self, index: usize, request: usize, elapsed: Duration) {
        let Request { hash_ids, input_length, output_length, .. } = self.request(request);
        self.totals.first_tokens += 1;
        self.totals.to_first_token += elapsed;
        let worker = &mut self.workers[index];
        worker.cache.store(hash_ids);
        worker.batch.keep(request, output_length - 1);
        if worker.prompts.pop_front_if(|first| *first == request).is_some() {
            worker.batch.end_prompt(*input_length);
            self.begin_prompt(index);
        }
        self.on_batch_changed(index);
    }

    fn on_last_token(
        &mut self,
        worker: usize,
        request: usize,
        first_token: Duration,
        elapsed: Duration,
    ) {
        let Request { input_length, output_length, .. } = self.request(request);
        self.workers[worker].batch.remove(*input_length);
        self.workers[worker].kv_tokens -= input_length + output_length;
        self.workers[worker].prompt_tokens -= input_length;
        self.workers[worker].finished += 1;
        self.on_answered(request);
        self.on_batch_changed(worker);
        self.admit(worker);
        let per_token = self.times.add(first_token, elapsed, *output_length);
        let Some(Running { replica, id, decode, .. }) = self.running.remove(&request) else {
            return;
        };
        let scheduler = &mut self.replicas[replica].scheduler;
        per_token.inspect(|&time| scheduler.fleet_mut().on_token_time(decode.worker(), time));
        scheduler.release(decode, self.now);
        scheduler.finish(id, *output_length, self.now);
        self.take_actions(replica);
    }

    fn on_batch_changed(&mut self, worker: usize) {
        let Worker { batch, version, .. } = &mut self.workers[worker];
        *version += 1;
        if let Some(due) = batch.next_milestone(&self.cluster.model) {
            self.events.push(Reverse((due, Event::Milestone { worker, version: *version })));
        }
    }
}
