//! A cluster in virtual time. The policies are the gateway's own; the workers are a [`Model`].

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Duration,
};

use kvgate_gateway::policy::{self, Candidates, Pick, Policy, PolicyKind, Query, worker_key};
use kvgate_protocol::json::{JsonError, Object};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    Model, Report, Times, Trace,
    model::Prefill,
    trace::{BLOCK_TOKENS, Request},
};

/// What a trace is played against.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// Prefill's policy. Decode's is `least_load`.
    pub policy: PolicyKind,
    /// At least 1.
    pub prefill_workers: usize,
    /// At least 1.
    pub decode_workers: usize,
    /// Gateways that share nothing. Each request goes to one by chance.
    pub replicas: usize,
    /// What each may spend on remembering prompts.
    pub index_bytes: usize,
    /// The workers.
    pub model: Model,
    /// How many times faster than in the trace requests arrive.
    pub load: f64,
    /// For all chance.
    pub seed: u64,
}

/// A trace, read as the gateway would read its requests.
pub struct Simulator<'a> {
    trace: &'a Trace,
    queries: Vec<Query>,
}

impl<'a> Simulator<'a> {
    /// Does the work that all runs share.
    pub fn new(trace: &'a Trace) -> Result<Self, JsonError> {
        let query = |request: &Request| {
            let mut query = Query::of_prompt(&Object::parse(request.body("model"))?);
            // A trace names no users. Its first block is often a system prompt.
            query.session = request.hash_ids.iter().take(2).next_back().copied();
            Ok(query)
        };
        Ok(Self { trace, queries: trace.0.iter().map(query).collect::<Result<_, _>>()? })
    }

    /// Plays the whole trace.
    pub fn run(&mut self, cluster: &Cluster) -> Report {
        let mut run = Run::new(&self.trace.0, cluster);
        for (request, query) in self.trace.0.iter().zip(&mut self.queries) {
            let now = request.arrival(cluster.load);
            run.advance_to(now);
            run.arrive(now, query);
        }
        run.advance_to(Duration::MAX);
        let tallies: Vec<_> = run.prefills.iter().map(|(worker, _)| worker.tally).collect();
        Report {
            policy: Some(cluster.policy.name()),
            prefill_workers: Some(cluster.prefill_workers),
            decode_workers: Some(cluster.decode_workers),
            ..Report::of(self.trace, &tallies, run.times)
        }
    }
}

/// One replica's view of one role.
struct Chooser {
    policy: Box<dyn Policy>,
    keys: Vec<u64>,
    loads: Vec<u64>,
}

impl Chooser {
    fn new(kind: PolicyKind, workers: usize, cluster: &Cluster) -> Self {
        let key = |index| worker_key(&format!("{} {index}", cluster.seed));
        let keys = (0..workers).map(key).collect();
        Self { policy: kind.build(cluster.index_bytes), keys, loads: vec![0; workers] }
    }

    fn take(&mut self, query: &Query, luck: u64, work: fn(Pick, &Query) -> u64) -> Share {
        let load = &|index: usize| self.loads[index];
        let candidates = Candidates { keys: &self.keys, is_eligible: &|_| true, load, luck };
        let pick = self.policy.pick(&candidates, query).unwrap_or(Pick { index: 0, cached: 0 });
        let share = Share { worker: pick.index, work: work(pick, query) };
        self.loads[share.worker] += share.work;
        share
    }

    fn give_back(&mut self, share: Share) {
        self.loads[share.worker] -= share.work;
    }
}

#[derive(Clone, Copy)]
struct Share {
    worker: usize,
    work: u64,
}

#[derive(Clone, Copy)]
struct Flight {
    replica: usize,
    prefill: Share,
    decode: Share,
    first_token: Option<Duration>,
}

/// A decode worker's batch. Its steps go on evenly between the changes to it.
#[derive(Clone, Default)]
struct Batch {
    /// Each request, by the step of its next milestone: its first token, and then its last.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    steps: f64,
    as_of: Duration,
    tokens: u64,
    /// Tells the one pending event from those that a change has overtaken.
    changes: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Prefilled { request: usize },
    Transferred { request: usize },
    Milestone { decode: usize, changes: u64 },
}

struct Run<'a> {
    requests: &'a [Request],
    cluster: &'a Cluster,
    rng: SmallRng,
    /// For prefill and for decode.
    replicas: Vec<[Chooser; 2]>,
    /// Each with its queue, whose head is being computed.
    prefills: Vec<(Prefill, VecDeque<usize>)>,
    decodes: Vec<Batch>,
    flights: Vec<Flight>,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    times: Times,
}

impl<'a> Run<'a> {
    fn new(requests: &'a [Request], cluster: &'a Cluster) -> Self {
        let roles = [
            (cluster.policy, cluster.prefill_workers),
            (PolicyKind::LeastLoad, cluster.decode_workers),
        ];
        let replica = |_| roles.map(|(kind, workers)| Chooser::new(kind, workers, cluster));
        let prefill = |_| (Prefill::new(cluster.model), VecDeque::new());
        Self {
            requests,
            cluster,
            rng: SmallRng::seed_from_u64(cluster.seed),
            replicas: (0..cluster.replicas).map(replica).collect(),
            prefills: (0..cluster.prefill_workers).map(prefill).collect(),
            decodes: vec![Batch::default(); cluster.decode_workers],
            flights: Vec::new(),
            events: BinaryHeap::new(),
            times: Times::default(),
        }
    }

    fn advance_to(&mut self, time: Duration) {
        while self.events.peek().is_some_and(|Reverse((at, _))| *at <= time)
            && let Some(Reverse((now, event))) = self.events.pop()
        {
            match event {
                Event::Prefilled { request } => self.on_prefilled(now, request),
                Event::Transferred { request } => self.on_transferred(now, request),
                Event::Milestone { decode, changes } if changes == self.decodes[decode].changes => {
                    self.on_milestone(now, decode);
                }
                Event::Milestone { .. } => {}
            }
        }
    }

    fn arrive(&mut self, now: Duration, query: &mut Query) {
        let (index, replica) = (self.flights.len(), self.rng.random_range(0..self.replicas.len()));
        let (request, [prefills, decodes]) = (&self.requests[index], &mut self.replicas[replica]);
        if self.cluster.policy == PolicyKind::KvAware {
            let reports =
                self.prefills.iter().zip(&prefills.keys).map(|((prefill, _), &worker)| {
                    let cached = request
                        .input_length
                        .min(prefill.hits(&request.hash_ids) as u64 * BLOCK_TOKENS);
                    policy::Report { worker, cached, is_whole: true }
                });
            query.reports = reports.collect();
        }
        let decode = decodes.take(query, self.rng.random(), Pick::decode_work);
        let prefill = prefills.take(query, self.rng.random(), Pick::prefill_work);
        query.reports = Vec::new();
        self.flights.push(Flight { replica, prefill, decode, first_token: None });
        let (_, queue) = &mut self.prefills[prefill.worker];
        queue.push_back(index);
        if queue.len() == 1 {
            self.begin_prefill(now, prefill.worker);
        }
    }

    fn begin_prefill(&mut self, now: Duration, worker: usize) {
        let (prefill, queue) = &mut self.prefills[worker];
        let Some(&request) = queue.front() else { return };
        let Request { hash_ids, input_length, .. } = &self.requests[request];
        let (_, time) = prefill.begin(hash_ids, *input_length);
        self.events.push(Reverse((now.saturating_add(time), Event::Prefilled { request })));
    }

    fn on_prefilled(&mut self, now: Duration, request: usize) {
        let Flight { replica, prefill: share, .. } = self.flights[request];
        let Request { hash_ids, input_length, .. } = &self.requests[request];
        let (prefill, queue) = &mut self.prefills[share.worker];
        prefill.store(hash_ids);
        queue.pop_front();
        self.replicas[replica][0].give_back(share);
        let landed = now.saturating_add(self.cluster.model.transfer_time(*input_length));
        self.events.push(Reverse((landed, Event::Transferred { request })));
        self.begin_prefill(now, share.worker);
    }

    fn on_transferred(&mut self, now: Duration, request: usize) {
        let decode = self.flights[request].decode.worker;
        let batch = &mut self.decodes[decode];
        let step = self.cluster.model.step_time(batch.tokens);
        let stepped = batch.steps + (now - batch.as_of).div_duration_f64(step);
        // An idle worker begins a step at once. A busy one ends the step that it is in.
        batch.steps = if batch.due.is_empty() { batch.steps.ceil() } else { stepped };
        batch.due.push(Reverse((batch.steps.ceil() as u64 + 1, request)));
        batch.tokens += self.requests[request].input_length;
        self.on_batch_changed(now, decode);
    }

    fn on_milestone(&mut self, now: Duration, decode: usize) {
        let batch = &mut self.decodes[decode];
        let Some(Reverse((step, index))) = batch.due.pop() else { return };
        let (request, flight) = (&self.requests[index], &mut self.flights[index]);
        let elapsed = now - request.arrival(self.cluster.load);
        batch.steps = step as f64;
        if let Some(first_token) = flight.first_token {
            self.times.add(first_token, elapsed, request.output_length);
            self.replicas[flight.replica][1].give_back(flight.decode);
            batch.tokens -= request.input_length;
        } else {
            flight.first_token = Some(elapsed);
            batch.due.push(Reverse((step + request.output_length - 1, index)));
        }
        self.on_batch_changed(now, decode);
    }

    fn on_batch_changed(&mut self, now: Duration, decode: usize) {
        let batch = &mut self.decodes[decode];
        (batch.as_of, batch.changes) = (now, batch.changes + 1);
        let Some(&Reverse((step, _))) = batch.due.peek() else { return };
        let seconds = self.cluster.model.step_time(batch.tokens).as_secs_f64()
            * (step as f64 - batch.steps).max(0.0);
        let time =
            now.saturating_add(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        self.events.push(Reverse((time, Event::Milestone { decode, changes: batch.changes })));
    }
}
