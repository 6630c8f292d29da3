//! The audit's thread: it takes each reading when that is due, and publishes the accounts.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use kvtransfer::Snapshot;
use tokio::{runtime::Runtime, sync::watch};

use crate::{
    Accounts, Ceiling, Mode, Moment, Report,
    census::Census,
    handle::Request,
    outlook::Outlook,
    pace::{Pace, now},
    procfs::{
        Status,
        cgroup::Cgroup,
        tree::{PROCESSES_MAX, Tree},
    },
    report::Remainder,
    series::Timeline,
    trace::{Findings, Tracer},
};

/// A standing audit samples page faults for this long, and then rests for that long.
const TRACE_SECONDS: f64 = 30.0;
const REST_SECONDS: f64 = 600.0;
const LISTEN_SECONDS_MAX: f64 = 0.05;

/// The recurring jobs. A standing audit's shares of a core add up to 0.7%.
struct Paces {
    /// The kernel's counters.
    count: Pace,
    /// The members of the tree.
    discover: Pace,
    /// Every mapping.
    walk: Pace,
    publish: Pace,
}

impl Paces {
    fn of(mode: Mode) -> Self {
        let [count, discover, walk, publish] = match mode {
            Mode::Thorough => [(0.01, 0.03), (0.5, 0.01), (0.5, 0.1), (0.5, 0.01)],
            Mode::Standing => [(0.25, 0.0015), (1.0, 0.001), (1.0, 0.003), (1.0, 0.0015)],
        }
        .map(|(interval_min, share)| Pace::new(interval_min, share));
        Self { count, discover, walk, publish }
    }

    fn next_due(&self) -> f64 {
        self.count.due.min(self.discover.due).min(self.walk.due).min(self.publish.due)
    }
}

pub(crate) struct Auditor {
    mode: Mode,
    memory_limit: Option<u64>,
    cgroup: Option<Cgroup>,
    began: f64,
    tree: Tree,
    paces: Paces,
    census: Census,
    held_bytes: u64,
    outlook: Outlook,
    timeline: Timeline,
    tracer: Option<Tracer>,
    /// Of the last trace that has ended, or that could not begin.
    findings: Findings,
    next_trace: f64,
    /// For asking ledgers.
    runtime: Runtime,
    published: watch::Sender<Arc<Accounts>>,
}

impl Auditor {
    pub(crate) fn new(
        root: u32,
        mode: Mode,
        memory_limit: Option<u64>,
        published: watch::Sender<Arc<Accounts>>,
    ) -> io::Result<Self> {
        let began = now();
        let mut auditor = Self {
            mode,
            memory_limit,
            cgroup: Cgroup::of(root),
            began,
            tree: Tree::new(root),
            paces: Paces::of(mode),
            census: Census::default(),
            held_bytes: 0,
            outlook: Outlook::new(mode, began),
            timeline: Timeline::default(),
            tracer: None,
            findings: Findings::default(),
            next_trace: began,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            published,
        };
        auditor.work(true);
        Ok(auditor)
    }

    pub(crate) fn run(mut self, requests: &Receiver<Request>) {
        loop {
            let seconds = (self.paces.next_due() - now()).clamp(0.0, REST_SECONDS);
            let mut wait = Duration::from_secs_f64(seconds);
            if let Some(tracer) = &mut self.tracer {
                let time =
                    std::mem::take(&mut wait).min(Duration::from_secs_f64(LISTEN_SECONDS_MAX));
                tracer.listen(time, &mut self.tree);
            }
            match requests.recv_timeout(wait) {
                Ok(request) => self.answer(request),
                Err(RecvTimeoutError::Timeout) => self.work(false),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// An asker that has left needs no answer.
    fn answer(&mut self, request: Request) {
        if matches!(request, Request::ForgetTrend(_)) {
            self.outlook = Outlook::new(self.mode, now());
            if self.mode == Mode::Standing {
                (self.tracer, self.findings, self.next_trace) = (None, Findings::default(), now());
            }
        }
        self.work(true);
        match request {
            Request::Accounts(reply) => drop(reply.send(self.accounts())),
            Request::Report(reply) => drop(reply.send(self.report())),
            Request::ForgetTrend(reply) => _ = reply.send(()),
        }
    }

    fn accounts(&self) -> Arc<Accounts> {
        Arc::clone(&self.published.borrow())
    }

    fn work(&mut self, all_now: bool) {
        if all_now {
            self.paces = Paces::of(self.pace_mode());
        }
        if let Some(turn) = self.paces.discover.begin() {
            self.tree.refresh();
            self.paces.discover.end(turn);
        }
        if let Some(turn) = self.paces.walk.begin() {
            self.walk();
            self.paces.walk.end(turn);
        }
        if let Some(turn) = self.paces.count.begin() {
            self.count();
            self.paces.count.end(turn);
        }
        if let Some(turn) = self.paces.publish.begin() {
            self.publish();
            self.paces.publish.end(turn);
            self.start_or_end_trace();
        }
    }

    /// A trace needs frequent walks, to see which pages have gone.
    fn pace_mode(&self) -> Mode {
        if self.tracer.is_some() { Mode::Thorough } else { self.mode }
    }

    fn walk(&mut self) {
        let mut census = Census::default();
        for pid in self.tree.pids() {
            let ledger = self.runtime.block_on(Snapshot::of_process(pid)).ok();
            if let Some((mappings, tracer)) =
                census.add(pid, ledger.as_ref()).zip(self.tracer.as_mut())
            {
                tracer.check(pid, mappings);
            }
        }
        if census.processes.is_empty() {
            return;
        }
        census.registered.finish();
        self.timeline.push(Moment { seconds: now() - self.began, kinds: census.kinds });
        self.census = census;
        let is_growing = self.accounts().trend.is_growing();
        if let Some(tracer) = &mut self.tracer {
            // The same two thirds that the rate of growth is taken from.
            let skipped = if is_growing { (now() - tracer.began) / 3.0 } else { 0.0 };
            tracer.tally(&self.tree, (tracer.began + skipped).max(self.outlook.settled_at(now())));
        }
    }

    /// A new process counts from its first walk: until then a fork looks like a doubling.
    fn count(&mut self) {
        let held = self
            .census
            .shared_with_others
            .iter()
            .filter_map(|(&pid, &shared)| Some(Status::of(pid)?.held().saturating_sub(shared)));
        if let Some(held_bytes) = held.reduce(|a, b| a + b) {
            self.held_bytes = held_bytes;
            self.outlook.push(now(), held_bytes, self.census.registered.level());
        }
    }

    fn publish(&mut self) {
        let ceiling = match self.memory_limit {
            Some(limit_bytes) => {
                Some(Ceiling { limit_bytes, used_bytes: self.held_bytes, seconds_left: None })
            }
            None => self.cgroup.as_ref().and_then(Cgroup::ceiling),
        };
        let (trend, ceiling) = self.outlook.judge(now(), ceiling);
        let has_ended = self.tree.pids().next().is_none();
        if has_ended {
            // The last count may have caught it cleaning up.
            self.held_bytes = self.held_bytes.max(self.accounts().held_bytes);
        }
        let accounts = Accounts {
            seconds: now() - self.began,
            has_ended,
            trend,
            held_bytes: self.held_bytes,
            kinds: self.census.kinds,
            device_mapped_bytes: self.census.device_mapped_bytes,
            unaccounted_bytes: Remainder::of(trend, &self.findings.owners).bytes,
            is_tracing: self.tracer.is_some(),
            ceiling,
            registered: self.census.registered.clone(),
            limits: self.census.limits.clone(),
            processes: self.census.processes.clone(),
        };
        self.published.send_replace(Arc::new(accounts));
    }

    fn start_or_end_trace(&mut self) {
        let (accounts, is_standing) = (self.accounts(), self.mode == Mode::Standing);
        // A leak that is about to be fatal does not wait for the rest to be over.
        let seconds_left = accounts.ceiling.and_then(|it| it.seconds_left).unwrap_or(f64::INFINITY);
        let rest_cut =
            if seconds_left < REST_SECONDS { REST_SECONDS - 3.0 * TRACE_SECONDS } else { 0.0 };
        match &self.tracer {
            None if now() >= self.next_trace - rest_cut
                && (!is_standing || accounts.trend.is_growing()) =>
            {
                self.next_trace = if is_standing { now() + REST_SECONDS } else { f64::INFINITY };
                match Tracer::start(&self.tree) {
                    Ok(tracer) => self.tracer = Some(tracer),
                    Err(blind_spot) => self.findings.blind_spots = vec![blind_spot],
                }
            }
            Some(tracer) if is_standing && now() > tracer.began + TRACE_SECONDS => {
                (self.findings, self.tracer) = (tracer.findings(accounts.has_ended), None);
            }
            _ => return,
        }
        self.paces = Paces::of(self.pace_mode());
    }

    fn report(&self) -> Report {
        let accounts = Accounts::clone(&self.accounts());
        let current = self.tracer.as_ref().map(|tracer| tracer.findings(accounts.has_ended));
        // A trace that has only just begun knows less than the one before it.
        let current = current.filter(|it| !it.owners.is_empty() || self.findings.owners.is_empty());
        let mut findings = current.unwrap_or_else(|| self.findings.clone());
        findings.blind_spots.extend(self.blind_spots());
        Report::new(accounts, findings, self.timeline.moments.clone())
    }

    fn blind_spots(&self) -> impl Iterator<Item = String> {
        let Census { closed, out_of_reach, processes, device_mapped_bytes, .. } = &self.census;
        let spots = [
            (*closed > 0).then(|| {
                format!(
                    "The mappings of {closed} of {} processes cannot be read, so their sizes are \
                     RSS, in three kinds. Run as their user, or with CAP_SYS_PTRACE.",
                    processes.len()
                )
            }),
            (*out_of_reach > 0).then(|| {
                format!(
                    "{out_of_reach} of {} processes are in another network namespace, where a \
                     ledger cannot be asked. If they have one, audit them through nsenter --net.",
                    processes.len()
                )
            }),
            (processes.len() == PROCESSES_MAX)
                .then(|| format!("Only the first {PROCESSES_MAX} processes are counted.")),
            (*device_mapped_bytes > 0)
                .then(|| "Memory on a device, such as a GPU's, is not counted.".to_owned()),
        ];
        spots.into_iter().flatten()
    }
}
