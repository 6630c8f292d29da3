//! The auditor's thread. It runs each recurring job when it is due, and publishes the accounts.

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
    Accounts, Mode, Options, Report, TimelineEntry, Verdict,
    clock::now,
    forecast::{Forecaster, Quantity},
    gpu::GpuMonitor,
    procfs::{
        Status,
        cgroup::Cgroup,
        tree::{PROCESSES_MAX, Tree},
    },
    scan::Scan,
    series::Timeline,
    throttle::Throttle,
    trace::{TraceResult, Tracer},
    ucx::UcxFinder,
};

/// How long a continuous audit samples page faults once it has seen growth.
const TRACE_SECONDS: f64 = 30.0;
/// The time from the start of one such trace to the start of the next.
const TRACE_INTERVAL_SECONDS: f64 = 600.0;
const POLL_SECONDS_MAX: f64 = 0.05;

/// The recurring jobs. In a continuous audit, their shares of a core add up to 0.7%.
struct Schedule {
    /// Reads each process's memory counters, which is cheap.
    counters: Throttle,
    /// Finds the processes of the tree.
    discover: Throttle,
    /// Reads every mapping of every process, which is expensive.
    scan: Throttle,
    publish: Throttle,
}

impl Schedule {
    fn of(mode: Mode) -> Self {
        match mode {
            Mode::OnDemand => Self {
                counters: Throttle::new(0.01, 0.03),
                discover: Throttle::new(0.5, 0.01),
                scan: Throttle::new(0.5, 0.1),
                publish: Throttle::new(0.25, 0.02),
            },
            Mode::Continuous => Self {
                counters: Throttle::new(0.25, 0.0015),
                discover: Throttle::new(1.0, 0.001),
                scan: Throttle::new(1.0, 0.003),
                publish: Throttle::new(1.0, 0.0015),
            },
        }
    }

    fn next_due(&self) -> f64 {
        self.counters.due.min(self.discover.due).min(self.scan.due).min(self.publish.due)
    }
}

/// Something to do on the auditor's thread.
pub(crate) type Request = Box<dyn FnOnce(&mut Auditor) + Send>;

pub(crate) struct Auditor {
    options: Options,
    cgroup: Cgroup,
    gpus: GpuMonitor,
    /// Why the last reading of the GPUs may be incomplete.
    gpu_problem: Option<String>,
    ucx: UcxFinder,
    started_at: f64,
    tree: Tree,
    schedule: Schedule,
    scan: Scan,
    held_bytes: u64,
    forecaster: Forecaster,
    timeline: Timeline,
    tracer: Option<Tracer>,
    /// The result of the last trace that ended, or the reason why it could not start.
    last_trace: TraceResult,
    next_trace: f64,
    /// Runs the queries of the processes' ledger sockets.
    runtime: Runtime,
    published: watch::Sender<Arc<Accounts>>,
}

impl Auditor {
    pub(crate) fn new(
        root: u32,
        options: Options,
        published: watch::Sender<Arc<Accounts>>,
    ) -> io::Result<Self> {
        let started_at = now();
        let mode = options.mode;
        let mut tree = Tree::new(root);
        tree.refresh();
        let gpu_interval = Duration::from_millis(if mode == Mode::OnDemand { 250 } else { 1000 });
        let mut auditor = Self {
            options,
            cgroup: Cgroup::of(&Vec::from_iter(tree.pids())),
            gpus: GpuMonitor::start(gpu_interval)?,
            gpu_problem: None,
            ucx: UcxFinder::default(),
            started_at,
            tree,
            schedule: Schedule::of(mode),
            scan: Scan::default(),
            held_bytes: 0,
            forecaster: Forecaster::new(options, started_at),
            timeline: Timeline::default(),
            tracer: None,
            last_trace: TraceResult::default(),
            next_trace: started_at,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            published,
        };
        auditor.run_due_jobs(true);
        Ok(auditor)
    }

    pub(crate) fn run(mut self, requests: &Receiver<Request>) {
        loop {
            let seconds = (self.schedule.next_due() - now()).clamp(0.0, TRACE_INTERVAL_SECONDS);
            let mut wait = Duration::from_secs_f64(seconds);
            if let Some(tracer) = &mut self.tracer {
                let time = std::mem::take(&mut wait).min(Duration::from_secs_f64(POLL_SECONDS_MAX));
                tracer.poll(time, &mut self.tree);
            }
            match requests.recv_timeout(wait) {
                Ok(request) => request(&mut self),
                Err(RecvTimeoutError::Timeout) => self.run_due_jobs(false),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    pub(crate) fn reset_trend(&mut self) {
        self.forecaster = Forecaster::new(self.options, now());
        if self.options.mode == Mode::Continuous {
            self.tracer = None;
            self.last_trace = TraceResult::default();
            self.next_trace = now();
        }
        self.run_due_jobs(true);
    }

    pub(crate) fn fresh_accounts(&mut self) -> Arc<Accounts> {
        self.run_due_jobs(true);
        self.accounts()
    }

    fn accounts(&self) -> Arc<Accounts> {
        Arc::clone(&self.published.borrow())
    }

    fn run_due_jobs(&mut self, force: bool) {
        if force {
            self.schedule = Schedule::of(self.schedule_mode());
        }
        if let Some(run) = self.schedule.discover.begin() {
            self.tree.refresh();
            self.schedule.discover.end(run);
        }
        if let Some(run) = self.schedule.scan.begin() {
            self.scan();
            self.schedule.scan.end(run);
        }
        if let Some(run) = self.schedule.counters.begin() {
            self.read_counters();
            self.schedule.counters.end(run);
        }
        if let Some(run) = self.schedule.publish.begin() {
            self.publish();
            self.schedule.publish.end(run);
            self.start_or_end_trace();
        }
    }

    /// During a trace, even a continuous audit scans often, to see which sampled pages were freed.
    fn schedule_mode(&self) -> Mode {
        if self.tracer.is_some() { Mode::OnDemand } else { self.options.mode }
    }

    fn scan(&mut self) {
        let mut scan = Scan::new(self.cgroup.threads_left());
        for pid in self.tree.pids() {
            let ledger = self.runtime.block_on(Snapshot::of_process(pid)).ok();
            let Some(mappings) = scan.add(pid, ledger.as_ref()) else { continue };
            self.ucx.on_mappings(pid, &mappings);
            if let Some(tracer) = &mut self.tracer {
                tracer.check(pid, mappings);
            }
        }
        if scan.accounts.processes.is_empty() {
            return;
        }
        scan.finish();
        let kinds = scan.accounts.kinds;
        self.timeline.push(TimelineEntry { seconds: now() - self.started_at, kinds });
        self.scan = scan;
        let trend = self.accounts().memory_trend();
        let is_growing = trend.is_growing();
        if let Some(tracer) = &mut self.tracer {
            let may_be_rising = trend.window_seconds > 0.0
                && !matches!(trend.verdict, Verdict::Flat | Verdict::Plateau);
            tracer.inspects_pages = self.options.may_pause && may_be_rising;
            // The growth rate comes from the last two thirds of the window, so the owners' rates do
            // too.
            let skipped = if is_growing { (now() - tracer.started_at) / 3.0 } else { 0.0 };
            tracer.summarize(
                &self.tree,
                (tracer.started_at + skipped).max(self.forecaster.settled_at(now())),
            );
        }
    }

    /// A new process is counted only after its first scan. The scan finds which pages it shares
    /// with its parent, without which a fork would look like a doubling of memory.
    fn read_counters(&mut self) {
        let held = self
            .scan
            .shared_with_others
            .iter()
            .filter_map(|(&pid, &shared)| Some(Status::of(pid)?.held().saturating_sub(shared)));
        if let Some(mapped_bytes) = held.reduce(|sum, bytes| sum + bytes) {
            let Accounts { kinds, registered, .. } = &self.scan.accounts;
            self.held_bytes = mapped_bytes + kinds.shared_unmapped;
            self.forecaster.push(now(), Quantity::Held, self.held_bytes);
            self.forecaster.push(now(), Quantity::Registered, registered.level());
        }
    }

    fn publish(&mut self) {
        let mut accounts = self.scan.accounts.clone();
        (accounts.gpus, self.gpu_problem) = self.gpus.read(&mut accounts.processes);
        accounts.has_ended = self.tree.pids().next().is_none();
        if accounts.has_ended {
            // The last reading may have been taken while the target was freeing memory to exit.
            let last = self.accounts();
            self.held_bytes = self.held_bytes.max(last.held_bytes);
            accounts.gpus.clone_from(&last.gpus);
            accounts.processes.clone_from(&last.processes);
        }
        accounts.seconds = now() - self.started_at;
        accounts.held_bytes = self.held_bytes;
        accounts.is_tracing = self.tracer.is_some();
        accounts.ucx = self.ucx.copies(&accounts.processes);
        let charges = self.cgroup.limited_charges(self.options.memory_limit);
        if !accounts.has_ended {
            self.forecaster.push_all(now(), &accounts, &charges);
        }
        self.forecaster.evaluate(now(), &mut accounts, &charges);
        accounts.account_for_growth(&self.last_trace.owners);
        self.published.send_replace(Arc::new(accounts));
    }

    fn start_or_end_trace(&mut self) {
        let accounts = self.accounts();
        let is_continuous = self.options.mode == Mode::Continuous;
        // When the limit is near, traces are repeated sooner.
        let seconds_left =
            accounts.memory_limit.and_then(|limit| limit.seconds_left).unwrap_or(f64::INFINITY);
        let earlier_by = if seconds_left < TRACE_INTERVAL_SECONDS {
            TRACE_INTERVAL_SECONDS - 3.0 * TRACE_SECONDS
        } else {
            0.0
        };
        match &self.tracer {
            None if now() >= self.next_trace - earlier_by
                && (!is_continuous || accounts.memory_trend().is_growing()) =>
            {
                self.next_trace =
                    if is_continuous { now() + TRACE_INTERVAL_SECONDS } else { f64::INFINITY };
                match Tracer::start(&self.tree) {
                    Ok(tracer) => self.tracer = Some(tracer),
                    Err(blind_spot) => self.last_trace.blind_spots = vec![blind_spot],
                }
            }
            Some(tracer) if is_continuous && now() > tracer.started_at + TRACE_SECONDS => {
                self.last_trace = tracer.result(accounts.has_ended);
                self.tracer = None;
            }
            _ => return,
        }
        self.schedule = Schedule::of(self.schedule_mode());
    }

    pub(crate) fn report(&mut self) -> Report {
        let accounts = Accounts::clone(&self.fresh_accounts());
        let current = self.tracer.as_ref().map(|tracer| tracer.result(accounts.has_ended));
        // A trace that has just started has no owners yet, so the previous trace's are reported.
        let current =
            current.filter(|result| !result.owners.is_empty() || self.last_trace.owners.is_empty());
        let mut result = current.unwrap_or_else(|| self.last_trace.clone());
        result.blind_spots.extend(self.blind_spots());
        Report::new(accounts, result, self.timeline.entries.clone())
    }

    fn blind_spots(&self) -> impl Iterator<Item = String> {
        let Scan { unreadable_count, other_network_count, accounts, .. } = &self.scan;
        let count = accounts.processes.len();
        let spots = [
            (*unreadable_count > 0).then(|| {
                format!(
                    "The mappings of {unreadable_count} of {count} processes cannot be read, so \
                     their sizes are RSS, in three kinds. Run as their user, or with \
                     CAP_SYS_PTRACE."
                )
            }),
            (*other_network_count > 0).then(|| {
                format!(
                    "{other_network_count} of {count} processes are in another network namespace, \
                     where a ledger cannot be asked. If they have one, audit them through \
                     nsenter --net."
                )
            }),
            (count == PROCESSES_MAX)
                .then(|| format!("Only the first {PROCESSES_MAX} processes are counted.")),
            self.gpu_blind_spot(),
        ];
        spots.into_iter().flatten()
    }

    fn gpu_blind_spot(&self) -> Option<String> {
        let accounts = self.accounts();
        if !accounts.gpus.is_empty() {
            let problem = self.gpu_problem.as_ref()?;
            return Some(format!("The memory on some GPUs is not counted: {problem}."));
        }
        match (self.scan.gpu_users.first(), &self.gpu_problem) {
            (Some(_), Some(problem)) => Some(format!("GPU memory is not counted: {problem}.")),
            (Some(pid), None) => Some(format!(
                "Process {pid} has a GPU open, but NVML lists no memory for it. In a container, \
                 NVML may know only the host's process ids: audit from the host's PID namespace."
            )),
            (None, _) => (self.scan.accounts.device_mapped_bytes > 0)
                .then(|| "Memory on devices other than NVIDIA's GPUs is not counted.".to_owned()),
        }
    }
}
