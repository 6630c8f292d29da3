//! Reads the Python stack of a paused thread, with py-spy.

use std::collections::HashMap;

use py_spy::{Config, PythonSpy, StackTrace, config::LockingStrategy};

use super::thread_states::{ThreadName, ThreadStates};
use crate::{
    PythonFrame,
    procfs::{maps, memory::read_word},
    text::{is_interpreter, printable},
};

const FRAMES_MAX: usize = 128;
const INTERPRETERS_MAX: usize = 64;
/// A read fails if the thread's neighbour in the interpreter's list ends meanwhile.
const READ_ATTEMPTS: usize = 2;
/// How long a paused thread may be looked for. A thousand threads take about a millisecond.
const SEARCH_SECONDS_MAX: f64 = 0.004;

/// The interpreter of each process. It is `None` for a process that runs no Python.
#[derive(Default)]
pub(super) struct Interpreters(HashMap<u32, Option<Interpreter>>);

struct Interpreter {
    spy: PythonSpy,
    states: ThreadStates,
}

impl Interpreters {
    /// Finds a process's interpreter, and a thread in it. That is slow, so it is done before any
    /// thread is paused. An error is a blind spot for the report.
    pub(super) fn attach(&mut self, pid: u32, thread: u32) -> Result<(), String> {
        if !self.0.contains_key(&pid) {
            if self.0.len() == INTERPRETERS_MAX {
                self.0.clear();
            }
            let mappings = maps::without_sizes(pid).unwrap_or_default();
            let runs_python = mappings.iter().any(|mapping| is_interpreter(&mapping.library()));
            let interpreter = runs_python.then(|| Interpreter::new(pid)).transpose();
            let interpreter = interpreter.map_err(|error| {
                format!(
                    "The Python stacks of process {pid} cannot be read ({}).",
                    printable(&error)
                )
            })?;
            self.0.insert(pid, interpreter);
        }
        if let Some(Some(interpreter)) = self.0.get_mut(&pid) {
            interpreter.states.find(ThreadName::of(thread), f64::INFINITY);
        }
        Ok(())
    }

    pub(super) fn runs_python(&self, pid: u32) -> bool {
        !matches!(self.0.get(&pid), Some(None))
    }

    /// The stack of a thread, with the innermost frame first. It is empty if the thread runs no
    /// Python, and `None` if the interpreter cannot be read.
    pub(super) fn stack(&mut self, pid: u32, thread: u32) -> Option<Vec<PythonFrame>> {
        let Some(interpreter) = self.0.get_mut(&pid)? else { return Some(Vec::new()) };
        let stack = (0..READ_ATTEMPTS).find_map(|_| interpreter.stack(ThreadName::of(thread)));
        if stack.is_none() && !interpreter.states.is_intact() {
            // The process may have executed another program, so its interpreter is found anew.
            self.0.remove(&pid);
        }
        stack
    }
}

impl Interpreter {
    fn new(pid: u32) -> Result<Self, String> {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            full_filenames: true,
            collect_thread_names: false,
            ..Config::default()
        };
        let spy = PythonSpy::new(pid.cast_signed(), &config).map_err(|error| error.to_string())?;
        let states = ThreadStates::new(pid, spy.addresses.interpreter_address as u64);
        Ok(Self { spy, states: states.ok_or("its list of threads was not found")? })
    }

    /// py-spy reads either every thread, which takes a second for a thousand, or the holder of the
    /// GIL. So it is shown a word that points to the wanted thread, both as the start of the list
    /// of threads and as the holder of the GIL.
    fn stack(&mut self, thread: ThreadName) -> Option<Vec<PythonFrame>> {
        let Some(state) = self.states.find(thread, SEARCH_SECONDS_MAX)? else {
            return Some(Vec::new());
        };
        // Since 3.12 the GIL is a structure, in which the holder is between the switch interval
        // and a flag that says that it is locked.
        let is_structure = (self.spy.version.major, self.spy.version.minor) >= (3, 12);
        let pid = self.spy.pid.cast_unsigned();
        let seems_locked = |&link: &u64| read_word(pid, link + 8).is_some_and(|it| it as u32 != 0);
        let links = self.states.links_to(state)?;
        let link = links.iter().copied().find(|link| !is_structure || seems_locked(link));
        // Without such a link, py-spy reads every thread from this one on. That happens only for
        // the newest of at most two threads, so it is quick.
        self.spy.config.gil_only = link.is_some();
        let link = link.unwrap_or(links[0]);
        self.spy.addresses.interpreter_address =
            link.checked_sub(self.states.head_offset)? as usize;
        self.spy.addresses.threadstate_address = (link - if is_structure { 8 } else { 0 }) as usize;
        let traces = self.spy.get_stack_traces().ok()?;
        let is_ours = |trace: &&StackTrace| thread.matches(trace.thread_id, trace.os_thread_id);
        traces.iter().find(is_ours).map(frames)
    }
}

fn frames(trace: &StackTrace) -> Vec<PythonFrame> {
    let frames = trace.frames.iter().take(FRAMES_MAX);
    frames
        .map(|frame| PythonFrame {
            file: printable(&frame.filename),
            line: frame.line.max(0).cast_unsigned(),
            function: printable(&frame.name),
        })
        .collect()
}
