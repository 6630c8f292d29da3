//! The helper process, which carries out inspections.
//!
//! Its perf events send a signal to the thread that triggers them. A traced thread stops when it
//! gets a signal, so it is paused before it runs another instruction. The signal is then discarded.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Write},
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use libc::c_int;

use super::{
    Capture, InspectedPage, Reply, Request,
    interruptions::{Interruption, Interruptions, sleeps_in_transfers},
    ptrace::{Pause, Stop, Tracees, Watchdog, read_memory, read_word},
    python::Interpreters,
    signals::{is_ignored, pause_signal, settled_status},
    triggers::{FaultTrigger, PAUSES_AT_BREAKPOINTS, Watchpoint},
};
use crate::{
    clock::now,
    procfs::{page_bytes, sysctl, thread::ThreadStatus, tree},
    trace::record::STACK_BYTES,
};

const FAULT_TIMEOUT_SECONDS: f64 = 2.0;
const WATCH_SECONDS_MAX: f64 = 4.0;
/// How long the end of an inspection waits for signals that are on their way.
const DETACH_SECONDS_MAX: f64 = 0.1;
const DETACH_POLL_INTERVAL: Duration = Duration::from_micros(200);
/// An inspection is cut short once its pauses add up to this.
const PAUSED_SECONDS_MAX: f64 = 0.05;
/// Besides the faulting thread, writes are watched in this many of the process's busiest threads.
const WATCHED_THREADS_MAX: usize = 16;
/// A new thread may end after a few faults, so its period is at most this.
const NEW_THREAD_PERIOD_MAX: u64 = 16;
const NEW_THREADS_MAX: usize = 64;
/// Threads that run the same code have stack pointers that differ by a multiple of this.
const STACK_ALIGNMENT: u64 = 4096;

/// Set when the auditor closes stdin, which ends the open inspection early.
static IS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// Answers the auditor's requests on stdin, until that is closed. It must be called before the
/// program starts any thread.
pub fn run_inspection_helper() -> io::Result<()> {
    Tracees::prepare_signals();
    let watchdog = Watchdog::new()?;
    let mut interpreters = Interpreters::default();
    let mut interruptions = Interruptions::default();
    let (sender, lines) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        let _ = io::stdin().lines().try_for_each(|line| sender.send(line));
        IS_CANCELLED.store(true, Relaxed);
    })?;
    for line in lines {
        let request: Request = serde_json::from_str(&line?)?;
        let python_problem = interpreters.attach(request.pid).err();
        // When a tracing thread exits, the kernel detaches its tracees without interrupting them.
        // So each inspection has a thread of its own.
        let inspection =
            || Inspection::run(request, &mut interpreters, &mut interruptions, &watchdog);
        let reply = thread::scope(|scope| scope.spawn(inspection).join());
        watchdog.disarm();
        let mut reply = reply.map_err(|_| io::Error::other("an inspection panicked"))?;
        reply.problem = reply.problem.or(python_problem);
        writeln!(io::stdout(), "{}", serde_json::to_string(&reply)?)?;
    }
    Ok(())
}

struct Inspection<'a> {
    request: Request,
    interpreters: &'a mut Interpreters,
    interruptions: &'a mut Interruptions,
    tracees: Tracees<'a>,
    /// The traced threads, each with the signal that pauses it.
    threads: HashMap<u32, c_int>,
    /// Those of them that have been sent a signal which they ignore.
    signalled: HashSet<u32>,
    follows_new_threads: bool,
    fault_triggers: HashMap<u32, FaultTrigger>,
    watchpoints: HashMap<u32, Watchpoint>,
    problem: Option<String>,
}

impl<'a> Inspection<'a> {
    fn run(
        request: Request,
        interpreters: &'a mut Interpreters,
        interruptions: &'a mut Interruptions,
        watchdog: &'a Watchdog,
    ) -> Reply {
        let mut inspection = Self {
            request,
            interpreters,
            interruptions,
            tracees: Tracees::new(watchdog, &IS_CANCELLED),
            threads: HashMap::new(),
            signalled: HashSet::new(),
            follows_new_threads: false,
            fault_triggers: HashMap::new(),
            watchpoints: HashMap::new(),
            problem: None,
        };
        let outcome = inspection.attach().and_then(|()| inspection.wait_for_fault());
        let page = match outcome {
            Ok(page) => page.map(|page| inspection.watch(page)),
            Err(error) => {
                inspection.problem = explain_failure(&error);
                None
            }
        };
        inspection.finish();
        Reply {
            page,
            problem: inspection.problem,
            paused_seconds: inspection.tracees.paused_seconds(),
        }
    }

    fn attach(&mut self) -> io::Result<()> {
        let Request { pid, thread, period, .. } = self.request;
        let mut candidates = tree::threads_by_cpu_time(pid);
        // The code of a thread that has ended probably runs in a new thread for each request.
        self.follows_new_threads = !candidates.contains(&thread);
        candidates.retain(|&other| other != thread);
        candidates.truncate(WATCHED_THREADS_MAX);
        let mut chosen = Vec::new();
        if !self.follows_new_threads {
            let Some(signal) = self.signal_for(thread) else { return Ok(()) };
            chosen.push((thread, signal));
        }
        // Choosing can wait, and a traced thread must not be kept waiting.
        chosen.extend(candidates.into_iter().filter_map(|id| Some((id, self.signal_for(id)?))));
        let mut failure = None;
        for (id, signal) in chosen {
            match self.tracees.attach(id, self.follows_new_threads) {
                Ok(()) => drop(self.threads.insert(id, signal)),
                Err(error) if id == thread => return Err(error),
                Err(error) => failure = Some(error),
            }
        }
        if self.follows_new_threads {
            return failure.filter(|_| self.threads.is_empty()).map_or(Ok(()), Err);
        }
        self.pause_at_faults(thread, period)
    }

    /// The signal that pauses a thread unnoticed. Without one, the thread is not traced.
    fn signal_for(&mut self, thread: u32) -> Option<c_int> {
        let status = settled_status(thread)?;
        let ignores_children =
            is_ignored(&status, libc::SIGCHLD) && !status.blocked.contains(libc::SIGCHLD);
        if self.request.children_end && ignores_children && sleeps_in_transfers(thread) {
            self.interruptions.record(thread, Interruption::Transfer, status.sleeps);
        }
        let obstacle = match pause_signal(&status) {
            _ if self.interruptions.is_in_restarted_wait(thread, status.sleeps) => return None,
            _ if self.interruptions.risks_short_transfers(thread) => {
                "while it is traced, signals that it ignores would cut its reads or writes short"
            }
            None => "it blocks SIGURG, and blocks or handles SIGWINCH",
            Some(signal) => return Some(signal),
        };
        if thread == self.request.thread {
            self.problem = Some(format!(
                "Thread {thread} cannot be paused, so its owners are uncertain and have no Python \
                 stacks: {obstacle}."
            ));
        }
        None
    }

    fn pause_at_faults(&mut self, thread: u32, period: u64) -> io::Result<()> {
        let Some(&signal) = self.threads.get(&thread) else { return Ok(()) };
        let trigger = FaultTrigger::open(thread, signal, period, self.request.return_address)?;
        self.fault_triggers.insert(thread, trigger);
        Ok(())
    }

    /// Keeps the lists of threads up to date. Returns the stop, unless its thread has been let go.
    fn on_stop(&mut self, stop: Stop) -> Option<Stop> {
        let pause = match &stop {
            Stop::Exited(thread) => {
                self.forget(*thread);
                return None;
            }
            Stop::Ignored(pause) => {
                self.signalled.insert(pause.thread);
                pause
            }
            Stop::Event(pause, _) | Stop::NewThread(pause) => pause,
        };
        let may_stay = pause.interruption.is_none_or(|kind| {
            let sleeps = ThreadStatus::of(pause.thread).map_or(0, |status| status.sleeps);
            self.interruptions.record(pause.thread, kind, sleeps)
        });
        if !may_stay {
            self.detach(pause);
        }
        may_stay.then_some(stop)
    }

    fn detach(&mut self, pause: &Pause) {
        self.fault_triggers.remove(&pause.thread);
        self.watchpoints.remove(&pause.thread);
        if !self.has_pending_pause(pause.thread) {
            self.forget(pause.thread);
            pause.detach_on_drop();
        }
    }

    fn forget(&mut self, thread: u32) {
        self.threads.remove(&thread);
        self.signalled.remove(&thread);
        self.fault_triggers.remove(&thread);
    }

    fn has_pending_pause(&self, thread: u32) -> bool {
        let both = self.threads.get(&thread).zip(ThreadStatus::of(thread));
        both.is_some_and(|(&signal, status)| status.pending.contains(signal))
    }

    fn wait_for_fault(&mut self) -> io::Result<Option<InspectedPage>> {
        let deadline = now() + FAULT_TIMEOUT_SECONDS;
        while self.tracees.paused_seconds() < PAUSED_SECONDS_MAX
            && (self.follows_new_threads || !self.fault_triggers.is_empty())
            && let Some(stop) = self.tracees.wait(deadline)
        {
            match self.on_stop(stop) {
                Some(Stop::NewThread(pause)) => self.on_new_thread(pause.thread)?,
                Some(Stop::Event(pause, _)) => {
                    if let Some(page) = self.on_fault(&pause)? {
                        return Ok(Some(page));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn on_new_thread(&mut self, thread: u32) -> io::Result<()> {
        // The C library blocks every signal until the thread has started. It then has its parent's
        // mask, and its parent is a traced thread.
        let Some(&signal) = self.threads.values().next() else { return Ok(()) };
        if self.threads.contains_key(&thread) || self.fault_triggers.len() == NEW_THREADS_MAX {
            return Ok(());
        }
        self.threads.insert(thread, signal);
        self.pause_at_faults(thread, 1 + self.request.period % NEW_THREAD_PERIOD_MAX)
    }

    /// If this is the fault that was asked for, captures the stacks and sets the watchpoints.
    fn on_fault(&mut self, pause: &Pause) -> io::Result<Option<InspectedPage>> {
        let registers = pause.registers()?;
        let trigger = self.fault_triggers.get_mut(&pause.thread);
        let address = trigger.and_then(|trigger| trigger.take_fault(registers));
        let is_same_code =
            registers.sp % STACK_ALIGNMENT == self.request.stack_pointer % STACK_ALIGNMENT;
        let Some(address) = address.filter(|_| is_same_code) else { return Ok(None) };
        let seconds = now();
        // They stay open, so that no watchpoint gets the descriptor that a late signal names.
        self.fault_triggers.values().for_each(FaultTrigger::disable);

        let word_address =
            address - address % page_bytes() + 8 * rand::random_range(0..page_bytes() / 8);
        for (&thread, &signal) in &self.threads {
            match Watchpoint::open(thread, signal, word_address) {
                Ok(watchpoint) => drop(self.watchpoints.insert(thread, watchpoint)),
                Err(error) if thread == pause.thread => {
                    self.problem = Some(format!(
                        "Reused memory cannot be traced to its last writer: no hardware watchpoint \
                         is available ({error})."
                    ));
                }
                Err(_) => {}
            }
        }
        let word = read_word(self.request.pid, word_address);
        let first_touch = self.capture(pause)?;
        Ok(Some(InspectedPage { seconds, first_touch, last_write: None, word_address, word }))
    }

    /// Follows the writes to the page's word, until they stop.
    fn watch(&mut self, mut page: InspectedPage) -> InspectedPage {
        let deadline = now() + WATCH_SECONDS_MAX;
        let mut quiet_until = now() + self.request.quiet_seconds;
        while let Some(stop) = self.tracees.wait(quiet_until.min(deadline)) {
            let Some(Stop::Event(pause, descriptor)) = self.on_stop(stop) else { continue };
            if self.watchpoints.get(&pause.thread).map(Watchpoint::descriptor) != Some(descriptor) {
                continue;
            }
            page.word = read_word(self.request.pid, page.word_address);
            page.last_write = self.capture(&pause).ok();
            quiet_until = now() + self.request.quiet_seconds;
            if page.last_write.is_none() || self.tracees.paused_seconds() > PAUSED_SECONDS_MAX {
                break;
            }
        }
        if now() < quiet_until {
            // The watch was cut short, so the last writer is unknown.
            page.word = None;
        } else if !PAUSES_AT_BREAKPOINTS {
            let word = read_word(self.request.pid, page.word_address);
            let writes = self.watchpoints.values_mut().flat_map(Watchpoint::take_writes);
            match Vec::from_iter(writes)[..] {
                [] => {}
                [Some(write)] if write.registers.sp == page.first_touch.registers.sp => {
                    page.word = word
                }
                _ => page.word = None,
            }
        }
        page
    }

    /// Makes sure that no signal is left for a thread to see once it is no longer traced.
    fn finish(&mut self) {
        self.fault_triggers.clear();
        self.watchpoints.clear();
        let deadline = now() + DETACH_SECONDS_MAX;
        while now() < deadline {
            // A thread that gets ignored signals is let go at its next one. At any other moment,
            // one could have woken it just before.
            let is_quiet = self.signalled.is_empty()
                && !self.threads.keys().any(|&thread| self.has_pending_pause(thread));
            match self.tracees.poll() {
                Some(stop) => {
                    if let Some(Stop::Ignored(pause)) = self.on_stop(stop) {
                        self.detach(&pause);
                    }
                }
                None if is_quiet => return,
                None => thread::sleep(DETACH_POLL_INTERVAL),
            }
        }
    }

    fn capture(&mut self, pause: &Pause) -> io::Result<Capture> {
        let registers = pause.registers()?;
        let mut stack = vec![0; STACK_BYTES as usize];
        let copied = read_memory(self.request.pid, registers.sp, &mut stack);
        stack.truncate(copied);
        let python = self.interpreters.stack(self.request.pid, pause.thread_pointer()?)?;
        Ok(Capture { registers, stack, python })
    }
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
        (Some(libc::EPERM), _) => " Run with CAP_SYS_PTRACE, and detach any debugger.".into(),
        _ => String::new(),
    };
    Some(format!("Python stacks are missing, because pages cannot be inspected ({error}).{remedy}"))
}
