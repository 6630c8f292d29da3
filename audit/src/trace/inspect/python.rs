//! Reads the Python stack of a paused thread, with py-spy.
#![allow(unsafe_code, reason = "no crate wraps `get_robust_list`")]

use std::collections::HashMap;

use py_spy::{Config, PythonSpy, StackTrace, config::LockingStrategy};

use crate::{
    PythonFrame,
    procfs::{maps, tree},
    text::{is_interpreter, printable},
};

const FRAMES_MAX: usize = 32;
const INTERPRETERS_MAX: usize = 64;
/// py-spy also reads the threads that keep running, and fails if one changes under it.
const READ_ATTEMPTS: usize = 3;
/// The size of the C library's structure at which a `pthread_t` points is less than this.
const PTHREAD_BYTES_MAX: u64 = 4096;

/// The interpreter of each process. It is `None` for a process that runs no Python.
#[derive(Default)]
pub(super) struct Interpreters(HashMap<u32, Option<PythonSpy>>);

impl Interpreters {
    /// Finds a process's interpreter. That is slow, so it is done before any thread is paused. An
    /// error is a blind spot for the report.
    pub(super) fn attach(&mut self, pid: u32) -> Result<(), String> {
        if self.0.contains_key(&pid) {
            return Ok(());
        }
        if self.0.len() == INTERPRETERS_MAX {
            self.0.clear();
        }
        let mappings = maps::without_sizes(pid).unwrap_or_default();
        let runs_python = mappings.iter().any(|mapping| is_interpreter(&mapping.library()));
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            full_filenames: true,
            collect_thread_names: false,
            ..Config::default()
        };
        let spy = runs_python.then(|| PythonSpy::new(pid.cast_signed(), &config)).transpose();
        let spy = spy.map_err(|error| {
            format!(
                "The Python stacks of process {pid} cannot be read ({}).",
                printable(&error.to_string())
            )
        })?;
        self.0.insert(pid, spy);
        Ok(())
    }

    pub(super) fn runs_python(&self, pid: u32) -> bool {
        !matches!(self.0.get(&pid), Some(None))
    }

    /// The stack of a thread, with the innermost frame first. It is empty if the thread runs no
    /// Python, and `None` if the interpreter cannot be read.
    pub(super) fn stack(&mut self, pid: u32, thread: u32) -> Option<Vec<PythonFrame>> {
        let Some(Some(spy)) = self.0.get_mut(&pid) else {
            return Some(Vec::new());
        };
        let is_ours = |trace: &StackTrace| is_of_thread(trace, thread);
        // Reading only the holder of the GIL is much quicker, and that is usually the paused
        // thread.
        spy.config.gil_only = true;
        if let Some(trace) = spy.get_stack_traces().into_iter().flatten().find(is_ours) {
            return Some(frames(&trace));
        }
        spy.config.gil_only = false;
        let Some(traces) = (0..READ_ATTEMPTS).find_map(|_| spy.get_stack_traces().ok()) else {
            // The process may have executed another program, so its interpreter is found anew.
            self.0.remove(&pid);
            return None;
        };
        Some(traces.into_iter().find(is_ours).as_ref().map(frames).unwrap_or_default())
    }
}

/// Every Python knows a thread's `pthread_t`, and glibc tells the kernel an address inside that: the
/// head of its list of robust futexes. With another C library it takes the id, which Python has
/// known since 3.11.
fn is_of_thread(trace: &StackTrace, thread: u32) -> bool {
    let (mut head, mut length) = (0_u64, 0_usize);
    // SAFETY: the kernel writes one pointer and one `size_t`.
    unsafe { libc::syscall(libc::SYS_get_robust_list, thread, &raw mut head, &raw mut length) };
    match head {
        0 => trace.os_thread_id.is_some() && trace.os_thread_id == tree::own_id(thread),
        _ => head.wrapping_sub(trace.thread_id) < PTHREAD_BYTES_MAX,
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
