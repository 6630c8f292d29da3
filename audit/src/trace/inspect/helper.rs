//! The helper process, which carries out inspections.
//!
//! Its perf events send `SIGURG` to the thread that triggers them. A traced thread stops when it
//! gets a signal, so it is paused before it runs another instruction. The signal is then discarded.

use std::{
    collections::HashMap,
    io::{self, Write},
    thread,
};

use perf_event_open_sys::bindings::{
    HW_BREAKPOINT_W, PERF_COUNT_SW_PAGE_FAULTS_MIN, PERF_TYPE_BREAKPOINT, PERF_TYPE_SOFTWARE,
    perf_event_attr,
};

use super::{
    Capture, InspectedPage, Reply, Request,
    ptrace::{Pause, Stop, Tracees, Watchdog, read_memory, read_word},
    python::Interpreters,
};
use crate::{
    clock::now,
    procfs::{page_bytes, sysctl, tree},
    trace::{
        perf::{self, Event, Ring},
        record::{self, Arch, Probe, Record, STACK_BYTES},
    },
};

const FAULT_TIMEOUT_SECONDS: f64 = 2.0;
const WATCH_SECONDS_MAX: f64 = 4.0;
/// An inspection is cut short once its pauses add up to this.
const PAUSED_SECONDS_MAX: f64 = 0.05;
/// Besides the faulting thread, writes are watched in this many of the process's busiest threads.
const WATCHED_THREADS_MAX: usize = 16;
/// A new thread may end after a few faults, so its period is at most this.
const NEW_THREAD_PERIOD_MAX: u64 = 16;
const NEW_THREADS_MAX: usize = 64;
/// Threads that run the same code have stack pointers that differ by a multiple of this.
const STACK_ALIGNMENT: u64 = 4096;
/// On aarch64 the kernel steps a thread over a watched write, and a pause would cancel that step.
/// So there the writes are only recorded, which can confirm the first writer but cannot name
/// another.
const PAUSES_AT_WRITES: bool = !cfg!(target_arch = "aarch64");

/// Answers the auditor's requests on stdin, until that is closed. It must be called before the
/// program starts any thread.
pub fn run_inspection_helper() -> io::Result<()> {
    Tracees::prepare_signals();
    let watchdog = Watchdog::new()?;
    let mut interpreters = Interpreters::default();
    for line in io::stdin().lines() {
        let request: Request = serde_json::from_str(&line?)?;
        let python_problem = interpreters.attach(request.pid).err();
        // When a tracing thread exits, the kernel detaches its tracees without interrupting them.
        // So each inspection has a thread of its own.
        let inspection = || Inspection::run(request, &mut interpreters, &watchdog);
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
    tracees: Tracees<'a>,
    /// The traced threads, in which writes are watched.
    threads: Vec<u32>,
    /// The page fault event of each thread that is expected to fault.
    fault_events: HashMap<u32, Ring>,
    watchpoints: Vec<Ring>,
    problem: Option<String>,
}

impl<'a> Inspection<'a> {
    fn run(request: Request, interpreters: &'a mut Interpreters, watchdog: &'a Watchdog) -> Reply {
        let mut inspection = Self {
            request,
            interpreters,
            tracees: Tracees::new(watchdog),
            threads: Vec::new(),
            fault_events: HashMap::new(),
            watchpoints: Vec::new(),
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
        Reply {
            page,
            problem: inspection.problem,
            paused_seconds: inspection.tracees.paused_seconds(),
        }
    }

    fn attach(&mut self) -> io::Result<()> {
        let Request { pid, thread, period, .. } = self.request;
        let mut others = tree::threads_by_cpu_time(pid);
        let has_ended = !others.contains(&thread);
        others.retain(|&other| other != thread);
        others.truncate(WATCHED_THREADS_MAX);
        // The code of a thread that has ended probably runs in a new thread for each request.
        let mut failure = None;
        for other in others {
            match self.tracees.attach(other, has_ended) {
                Ok(()) => self.threads.push(other),
                Err(error) => failure = Some(error),
            }
        }
        if has_ended {
            return failure.filter(|_| self.threads.is_empty()).map_or(Ok(()), Err);
        }
        self.tracees.attach(thread, false)?;
        self.threads.push(thread);
        self.pause_at_faults(thread, period)
    }

    fn pause_at_faults(&mut self, thread: u32, period: u64) -> io::Result<()> {
        let mut attributes =
            perf::attributes(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS_MIN.into());
        attributes.set_exclude_kernel((!self.request.in_kernel).into());
        let ring = open_with_ring(attributes, thread, period)?;
        ring.event().signal_on_sample(thread)?;
        self.fault_events.insert(thread, ring);
        Ok(())
    }

    fn wait_for_fault(&mut self) -> io::Result<Option<InspectedPage>> {
        let deadline = now() + FAULT_TIMEOUT_SECONDS;
        while self.tracees.paused_seconds() < PAUSED_SECONDS_MAX
            && let Some(stop) = self.tracees.wait(deadline)
        {
            match stop {
                Stop::NewThread(pause) if self.fault_events.len() < NEW_THREADS_MAX => {
                    self.threads.push(pause.thread);
                    self.pause_at_faults(
                        pause.thread,
                        1 + self.request.period % NEW_THREAD_PERIOD_MAX,
                    )?;
                }
                Stop::NewThread(_) => {}
                Stop::Exited(thread) => {
                    self.threads.retain(|&traced| traced != thread);
                    self.fault_events.remove(&thread);
                }
                Stop::Event(pause, _) => {
                    if let Some(page) = self.on_fault(&pause)? {
                        return Ok(Some(page));
                    }
                }
            }
        }
        Ok(None)
    }

    /// If this is the fault that was asked for, captures the stacks and sets the watchpoints.
    fn on_fault(&mut self, pause: &Pause) -> io::Result<Option<InspectedPage>> {
        let address = self
            .fault_events
            .get_mut(&pause.thread)
            .and_then(|ring| take_samples(ring).pop()?)
            .map(|access| access.address);
        let is_same_code =
            pause.registers()?.sp % STACK_ALIGNMENT == self.request.stack_pointer % STACK_ALIGNMENT;
        let Some(address) = address.filter(|_| is_same_code) else { return Ok(None) };
        let seconds = now();
        // They stay open, so that no watchpoint gets the descriptor that a late signal names.
        self.fault_events.values().for_each(|ring| ring.event().disable());

        let word_address =
            address - address % page_bytes() + 8 * rand::random_range(0..page_bytes() / 8);
        for &thread in &self.threads {
            match watchpoint(thread, word_address) {
                Ok(ring) => self.watchpoints.push(ring),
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
            let Stop::Event(pause, descriptor) = stop else { continue };
            if !self.watchpoints.iter().any(|ring| ring.event().descriptor() == descriptor) {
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
        } else if !PAUSES_AT_WRITES {
            let word = read_word(self.request.pid, page.word_address);
            match Vec::from_iter(self.watchpoints.iter_mut().flat_map(take_samples))[..] {
                [] => {}
                [Some(write)] if write.stack_pointer == page.first_touch.registers.sp => {
                    page.word = word
                }
                _ => page.word = None,
            }
        }
        page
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

/// A page fault, or a write to the watched word.
#[derive(Clone, Copy)]
struct Access {
    address: u64,
    stack_pointer: u64,
}

fn open_with_ring(mut attributes: perf_event_attr, thread: u32, period: u64) -> io::Result<Ring> {
    attributes.sample_type = Probe::Fault.fields();
    attributes.sample_regs_user = Arch::NATIVE.register_mask();
    attributes.__bindgen_anon_1.sample_period = period;
    Ring::of(Event::open(attributes, thread, -1)?, page_bytes() as usize)
}

/// The accesses that a ring has recorded, with `None` where some were lost.
fn take_samples(ring: &mut Ring) -> Vec<Option<Access>> {
    let mut records = Vec::new();
    ring.take(&mut records);
    let access = |record| match record {
        Record::Sample(sample) => {
            Some(Access { address: sample.address, stack_pointer: sample.registers.sp })
        }
        Record::Lost(_) => None,
    };
    record::parse(&records, Arch::NATIVE, |_| Some(Probe::Fault)).map(access).collect()
}

fn watchpoint(thread: u32, address: u64) -> io::Result<Ring> {
    let mut attributes = perf::attributes(PERF_TYPE_BREAKPOINT, 0);
    attributes.set_exclude_kernel(1);
    attributes.bp_type = HW_BREAKPOINT_W;
    attributes.__bindgen_anon_3.bp_addr = address;
    attributes.__bindgen_anon_4.bp_len = 8;
    let ring = open_with_ring(attributes, thread, 1)?;
    if PAUSES_AT_WRITES {
        ring.event().signal_on_sample(thread)?
    } else {
        ring.event().enable()?
    }
    Ok(ring)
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
