//! The helper process, which carries out inspections.

use std::{
    io::{self, Write},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use rand::seq::IteratorRandom;
use rustix::{
    process::{Pid, Resource, Rlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity},
};

use super::{
    messages::{Capture, InspectedPage, Reply, Request, Trigger},
    pause::{Place, Post, WAITERS_PER_POST, is_still_paused, paused_at},
    python::Interpreters,
    triggers::{self, PROBE},
};
use crate::{
    PythonFrame,
    clock::now,
    procfs::{
        memory::{read_memory, read_word},
        page_bytes, sysctl, tree,
    },
    trace::{
        perf::{Event, Ring},
        record::{self, Arch, Record, Sample},
    },
};

const FAULT_TIMEOUT_SECONDS: f64 = 2.0;
const WATCH_SECONDS_MAX: f64 = 4.0;
/// How often the waiters are moved to the CPUs of their threads.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(20);
/// An inspection is cut short once its pauses add up to this.
const PAUSED_SECONDS_MAX: f64 = 0.05;
/// The estimated part of a pause that a waiter cannot measure.
const WAKE_UP_SECONDS: f64 = 30e-6;
/// The kernel kills the helper if a real-time thread of it runs for this long without a rest.
const BUSY_MICROSECONDS_MAX: u64 = 500_000;
/// An inspection that misses this many pauses, and gets none, is reported.
const MISSES_MAX: u32 = 8;
/// Besides the faulting thread, writes are watched in this many of the process's busiest threads.
const WATCHED_THREADS_MAX: usize = 16;
/// A new thread may end after a few faults, so its period is at most this.
const NEW_THREAD_PERIOD_MAX: u64 = 16;
/// New threads are awaited on this many CPUs.
const NEW_THREAD_CPUS_MAX: usize = 8;
/// Threads that run the same code have stack pointers that differ by a multiple of this.
const STACK_ALIGNMENT: u64 = 4096;

/// Answers the auditor's requests on stdin, until that is closed.
pub fn run_inspection_helper() -> io::Result<()> {
    let busy = Some(BUSY_MICROSECONDS_MAX);
    // This fails only if the limit is lower already.
    let _ = setrlimit(Resource::Rttime, Rlimit { current: busy, maximum: busy });
    let mut interpreters = Interpreters::default();
    for line in io::stdin().lines() {
        let request: Request = serde_json::from_str(&line?)?;
        let python_problem = interpreters.attach(request.pid, request.thread).err();
        let mut reply = inspect(request, &mut interpreters)
            .unwrap_or_else(|error| Reply { problem: explain_failure(&error), ..Reply::default() });
        reply.problem = reply.problem.or(python_problem);
        writeln!(io::stdout(), "{}", serde_json::to_string(&reply)?)?;
    }
    Ok(())
}

fn inspect(request: Request, interpreters: &mut Interpreters) -> io::Result<Reply> {
    // Only the right to read matters here. The stack of a thread that has ended may be gone.
    match read_memory(request.pid, request.stack_pointer, &mut [0]) {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => return Err(error),
        _ => {}
    }
    let (posts, rings): (Vec<_>, Vec<_>) = open_posts(request)?.into_iter().unzip();
    let rings = posts.iter().map(|post| post.place).zip(rings).collect();
    let inspection = Mutex::new(Inspection {
        request,
        interpreters,
        rings,
        events: Vec::new(),
        kernel_fault: None,
        misses: 0,
        written_at: 0.0,
        deadline: now() + FAULT_TIMEOUT_SECONDS,
        has_lost_writes: false,
        reply: Reply::default(),
    });
    let (end, running) = io::pipe()?;
    thread::scope(|scope| {
        for (index, post) in posts.iter().enumerate() {
            let (end, inspection) = (&end, &inspection);
            let wait = move || {
                post.join();
                while post.wait(end) {
                    if !lock(inspection).on_wake(index) {
                        post.follow();
                    }
                }
            };
            (0..WAITERS_PER_POST).for_each(|_| drop(scope.spawn(wait)));
        }
        let outcome = lock(&inspection).start();
        while outcome.is_ok() && !lock(&inspection).is_over() {
            thread::sleep(FOLLOW_INTERVAL);
            posts.iter().for_each(Post::follow);
        }
        drop(running);
        outcome
    })?;
    Ok(lock(&inspection).finish())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A ring for the faulting thread, and one for each other thread whose writes are watched.
fn open_posts(request: Request) -> io::Result<Vec<(Post, Ring)>> {
    let mut threads = tree::threads_by_cpu_time(request.pid);
    let mut faulting = vec![Place::Thread(request.thread)];
    if !threads.contains(&request.thread) {
        // The code of a thread that has ended probably runs in a new thread for each request.
        let allowed = sched_getaffinity(Pid::from_raw(request.pid.cast_signed()))?;
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        faulting = cpus.map(Place::Cpu).sample(&mut rand::rng(), NEW_THREAD_CPUS_MAX);
    }
    threads.retain(|&other| other != request.thread);
    let faulting = faulting.into_iter().map(Post::open).collect::<io::Result<Vec<_>>>()?;
    let others = threads.into_iter().take(WATCHED_THREADS_MAX).map(Place::Thread);
    Ok(faulting.into_iter().chain(others.flat_map(Post::open)).collect())
}

struct Inspection<'a> {
    request: Request,
    interpreters: &'a mut Interpreters,
    rings: Vec<(Place, Ring)>,
    events: Vec<Event>,
    /// The thread and the address of the latest fault inside a system call.
    kernel_fault: Option<(u32, u64)>,
    /// How often a thread ran on from the right fault.
    misses: u32,
    written_at: f64,
    deadline: f64,
    /// Whether a ring was too full for a write.
    has_lost_writes: bool,
    reply: Reply,
}

impl Inspection<'_> {
    /// The threads that have a ring of their own.
    fn threads(&self) -> impl Iterator<Item = (u32, &Ring)> {
        self.rings.iter().filter_map(|(place, ring)| match *place {
            Place::Thread(thread) => Some((thread, ring)),
            Place::Cpu(_) => None,
        })
    }

    fn start(&mut self) -> io::Result<()> {
        let Request { thread, period, trigger, .. } = self.request;
        let mut events = Vec::new();
        for (place, ring) in &self.rings {
            if *place == Place::Thread(thread) {
                events = triggers::open(thread, ring, period, trigger)?;
            } else if let Place::Cpu(_) = place {
                let period = 1 + period % NEW_THREAD_PERIOD_MAX;
                let open = |(parent, _)| triggers::open(parent, ring, period, trigger);
                events.extend(self.threads().flat_map(open).flatten());
            }
        }
        self.events = events;
        Ok(())
    }

    fn is_quiet(&self) -> bool {
        self.reply.page.is_some() && now() > self.written_at + self.request.quiet_seconds
    }

    fn is_over(&self) -> bool {
        self.is_quiet() || now() > self.deadline || self.reply.paused_seconds > PAUSED_SECONDS_MAX
    }

    /// Handles the records of one ring. Returns whether they end in a pause.
    fn on_wake(&mut self, ring: usize) -> bool {
        let started_at = now() - WAKE_UP_SECONDS;
        let mut bytes = Vec::new();
        self.rings[ring].1.take(&mut bytes);
        let records = Vec::from_iter(record::parse(&bytes, Arch::NATIVE, |_| Some(PROBE)));
        let paused = paused_at(&records);
        let is_watching = self.reply.page.is_some();
        let mut last_write = None;
        for record in &records {
            match record {
                Record::Sample(sample) if is_watching => last_write = Some(sample),
                Record::Sample(sample) => self.on_fault(ring, sample, paused == Some(sample)),
                Record::Lost(_) => self.has_lost_writes |= is_watching,
                Record::Preempted(_) | Record::Switched => {}
            }
        }
        if let Some(sample) = last_write {
            self.on_write(ring, sample, paused == Some(sample));
        }
        self.reply.paused_seconds += now() - started_at;
        if self.reply.paused_seconds > PAUSED_SECONDS_MAX {
            self.events.iter().for_each(Event::disable);
        }
        paused.is_some()
    }

    /// If this is the fault that was asked for, captures the stacks and sets the watchpoints.
    fn on_fault(&mut self, ring: usize, sample: &Sample<'_>, is_paused: bool) {
        let Request { pid, stack_pointer, trigger, .. } = self.request;
        let is_same_code = sample.registers.sp % STACK_ALIGNMENT == stack_pointer % STACK_ALIGNMENT;
        if sample.pid != pid || !is_same_code {
            return;
        }
        let address = match trigger {
            Trigger::Fault | Trigger::Call(_) => sample.address,
            Trigger::FaultInCall(address) if sample.registers.ip != address => return,
            Trigger::FaultInCall(_) if sample.ip != sample.registers.ip => {
                self.kernel_fault = Some((sample.thread, sample.address));
                return;
            }
            Trigger::FaultInCall(_) => {
                match self.kernel_fault.take_if(|(thread, _)| *thread == sample.thread) {
                    Some((_, address)) => address,
                    None => return,
                }
            }
        };
        let python = is_paused.then(|| self.interpreters.stack(pid, sample.thread)).flatten();
        let Some(python) = python else { return self.misses += 1 };
        if let Trigger::Call(_) = trigger {
            return self.on_call(ring, sample, python);
        }
        let word_address =
            address - address % page_bytes() + 8 * rand::random_range(0..page_bytes() / 8);
        let watchpoint = triggers::watchpoint(sample.thread, &self.rings[ring].1, word_address);
        let word = read_word(pid, word_address).filter(|_| watchpoint.is_ok());
        // The auditor's own record of this fault can be later than the sample, but not than this.
        let seconds = now();
        if !is_still_paused(sample.thread, &self.rings[ring].1) {
            return self.misses += 1;
        }
        self.events.iter().for_each(Event::disable);
        self.reply.problem = watchpoint.as_ref().err().map(|error| {
            format!(
                "Reused memory cannot be traced to its last writer: no hardware watchpoint is \
                 available ({error})."
            )
        });
        let others = self.threads().filter(|&(thread, _)| thread != sample.thread);
        let others = others.map(|(thread, ring)| triggers::watchpoint(thread, ring, word_address));
        let watchpoints = Vec::from_iter(others.chain([watchpoint]).flatten());
        self.events.extend(watchpoints);
        let first_touch = capture(sample, python);
        self.written_at = seconds;
        self.deadline = now() + WATCH_SECONDS_MAX;
        self.reply.page =
            Some(InspectedPage { seconds, first_touch, last_write: None, word_address, word });
    }

    fn on_call(&mut self, ring: usize, sample: &Sample<'_>, python: Vec<PythonFrame>) {
        let seconds = now();
        if !is_still_paused(sample.thread, &self.rings[ring].1) {
            return self.misses += 1;
        }
        self.events.iter().for_each(Event::disable);
        self.deadline = seconds;
        let first_touch = capture(sample, python);
        self.reply.page = Some(InspectedPage {
            seconds,
            first_touch,
            last_write: None,
            word_address: 0,
            word: None,
        });
    }

    fn on_write(&mut self, ring: usize, sample: &Sample<'_>, is_paused: bool) {
        let is_latest = |page: &&mut InspectedPage| {
            page.word_address == sample.address && sample.seconds > self.written_at
        };
        let Some(page) = self.reply.page.as_mut().filter(is_latest) else { return };
        let pid = self.request.pid;
        page.word = read_word(pid, page.word_address);
        // Most writes belong to the call that faulted. Sparing that pause makes the next likelier.
        let before = page.last_write.as_ref().unwrap_or(&page.first_touch);
        let is_same_call =
            before.registers.sp == sample.registers.sp && before.stack == sample.stack;
        let python = if is_same_call && !before.python.is_empty() {
            Some(before.python.clone())
        } else {
            let python = is_paused.then(|| self.interpreters.stack(pid, sample.thread)).flatten();
            python.filter(|_| is_still_paused(sample.thread, &self.rings[ring].1))
        };
        // In Python the line is a part of the answer, so without it the owner is uncertain.
        page.word.take_if(|_| python.is_none() && self.interpreters.runs_python(pid));
        page.last_write = Some(capture(sample, python.unwrap_or_default()));
        self.written_at = sample.seconds;
    }

    fn finish(&mut self) -> Reply {
        if self.reply.page.is_some() {
            (0..self.rings.len()).for_each(|ring| _ = self.on_wake(ring));
        }
        let is_complete = self.is_quiet()
            && !self.has_lost_writes
            && self.reply.paused_seconds <= PAUSED_SECONDS_MAX;
        let mut reply = std::mem::take(&mut self.reply);
        match &mut reply.page {
            // The watch was cut short, so the last writer is unknown.
            Some(page) if !is_complete => page.word = None,
            // On aarch64 a watchpoint fires before the write, so the word is read again.
            Some(page) if cfg!(target_arch = "aarch64") && page.last_write.is_some() => {
                page.word = page.word.and(read_word(self.request.pid, page.word_address));
            }
            None if self.misses >= MISSES_MAX => {
                reply.problem = Some(format!(
                    "Thread {} cannot be paused, so its owners are uncertain and have no Python \
                     stacks. Let the audit run on that thread's CPUs, with CAP_SYS_NICE.",
                    self.request.thread
                ));
            }
            _ => {}
        }
        reply
    }
}

fn capture(sample: &Sample<'_>, python: Vec<PythonFrame>) -> Capture {
    Capture { registers: sample.registers, stack: sample.stack.to_vec(), python }
}

/// A thread that has just ended is no problem to report.
fn explain_failure(error: &io::Error) -> Option<String> {
    let remedy = match (error.raw_os_error(), sysctl("kernel/yama/ptrace_scope")) {
        (Some(libc::ESRCH), _) => return None,
        (Some(libc::EPERM), Some(scope @ 1..)) => {
            format!(
                " kernel.yama.ptrace_scope is {scope}: set it to 0, or run with CAP_SYS_PTRACE."
            )
        }
        (Some(libc::EPERM), _) => " Run with CAP_SYS_PTRACE.".into(),
        _ => String::new(),
    };
    Some(format!("Python stacks are missing, because pages cannot be inspected ({error}).{remedy}"))
}
