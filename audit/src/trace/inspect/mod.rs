//! Inspects single pages of a leak, to find their Python stack and the code that wrote them last.
//!
//! A sampled page fault is not enough for either. By the time its record is read, Python has moved
//! on to another line. And an allocator may have given the page to other code since, with no fault.
//!
//! So a helper process pauses one thread at a page fault, and reads its stacks. It then sets a
//! hardware watchpoint on a random word of that page, and does the same at each write to the word.
//! This module runs in the auditor, and talks to the helper.

mod helper;
mod interruptions;
mod ptrace;
mod python;
mod signals;
mod triggers;

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, TryRecvError},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::helper::run_inspection_helper;
pub(crate) use self::ptrace::{read_memory, read_word};
use super::record::Registers;
use crate::{PythonFrame, clock::now};

/// The argument with which the auditor runs its own executable as the helper. The program must then
/// call [`run_inspection_helper`].
pub const INSPECTION_HELPER_COMMAND: &str = "inspection-helper";

/// Inspections are spaced so that the target is paused for at most this share of the time.
const PAUSED_SHARE_MAX: f64 = 0.02;
const HELPER_STARTS_MAX: u32 = 5;
const HELPER_EXIT_SECONDS_MAX: f64 = 1.0;

/// Asks for the inspection of the page of one future fault.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) pid: u32,
    /// If this thread has ended, the helper waits for a fault in a new thread.
    pub(super) thread: u32,
    /// Faults with another stack pointer come from other code, and are skipped.
    pub(super) stack_pointer: u64,
    /// The helper looks at one fault in this many.
    pub(super) period: u64,
    /// If the faults happen inside a system call, such as `read`: the address that it returns to.
    pub(super) return_address: Option<u64>,
    /// Whether children of the process have ended during the audit, each with a `SIGCHLD`.
    pub(super) children_end: bool,
    /// The watch ends when the word has not been written for this long.
    pub(super) quiet_seconds: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Reply {
    /// It is `None` if no such fault came in time.
    pub(super) page: Option<InspectedPage>,
    /// What went wrong, as a blind spot for the report.
    pub(super) problem: Option<String>,
    pub(super) paused_seconds: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct InspectedPage {
    /// When the thread was paused at the fault.
    pub(super) seconds: f64,
    pub(super) first_touch: Capture,
    pub(super) last_write: Option<Capture>,
    pub(super) word_address: u64,
    /// The word after the last write that was seen. Any other value means that a write was missed.
    pub(super) word: Option<u64>,
}

/// The stacks of a paused thread.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Capture {
    pub(super) registers: Registers,
    /// A copy of the native stack, from the stack pointer upwards.
    pub(super) stack: Vec<u8>,
    pub(super) python: Vec<PythonFrame>,
}

/// Runs one inspection at a time, and starts the helper when it is first needed.
#[derive(Default)]
pub(super) struct Inspector {
    helper: Option<Helper>,
    helper_starts: u32,
    /// The open request, and when it was sent.
    pending: Option<(Request, f64)>,
    next_allowed: f64,
}

impl Inspector {
    pub(super) fn is_ready(&self) -> bool {
        let has_helper = self.helper.is_some() || self.helper_starts < HELPER_STARTS_MAX;
        has_helper && self.pending.is_none() && now() >= self.next_allowed
    }

    pub(super) fn send(&mut self, request: Request) {
        self.pending = Some((request, now()));
        if self.helper.is_none() {
            self.helper_starts += 1;
            self.helper = Helper::start().ok();
        }
        self.helper.take_if(|helper| helper.send(request).is_err());
    }

    /// Returns the open request with its reply, once that has come.
    pub(super) fn receive(&mut self) -> Option<(Request, Reply)> {
        let (request, sent_at) = self.pending?;
        let reply = match self.helper.as_ref().map(|helper| helper.replies.try_recv()) {
            Some(Ok(reply)) => reply,
            Some(Err(TryRecvError::Empty)) => return None,
            None | Some(Err(TryRecvError::Disconnected)) => {
                self.helper = None;
                let problem = "The helper process that inspects pages has failed. Give the audit \
                               a free core, and let it start processes.";
                Reply { problem: Some(problem.into()), paused_seconds: 0.1, page: None }
            }
        };
        self.pending = None;
        // A millisecond is added so that a request that fails at once is not repeated at once.
        self.next_allowed = sent_at + (reply.paused_seconds + 1e-3) / PAUSED_SHARE_MAX;
        Some((request, reply))
    }
}

/// The helper is a separate process for two reasons. A parent that traced its own child would take
/// each pause for the child's exit. And if the helper hangs, the kernel can kill it, which resumes
/// the target.
struct Helper {
    process: Child,
    replies: Receiver<Reply>,
}

impl Helper {
    fn start() -> io::Result<Self> {
        let (sender, replies) = mpsc::sync_channel(1);
        // In a process group of its own, it is not stopped by Ctrl-Z while it has a thread paused.
        let process = Command::new("/proc/self/exe")
            .arg0("kvgate")
            .arg(INSPECTION_HELPER_COMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut helper = Self { process, replies };
        let output = helper.process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        thread::Builder::new().name("kvgate-inspect".into()).spawn(move || {
            let lines = BufReader::new(output).lines();
            let mut replies = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            replies.try_for_each(|reply| sender.send(reply).ok())
        })?;
        Ok(helper)
    }

    fn send(&mut self, request: Request) -> io::Result<()> {
        let input = self.process.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        writeln!(input, "{}", serde_json::to_string(&request)?)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // The helper first gets the chance to discard the signals that it has caused.
        self.process.stdin = None;
        let deadline = now() + HELPER_EXIT_SECONDS_MAX;
        while matches!(self.process.try_wait(), Ok(None)) && now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
