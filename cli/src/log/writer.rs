//! Writes the log from a thread of its own, so that a pipe which nobody reads stops no request.

use std::{
    io::{self, Write},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

const QUEUED_BYTES_MAX: usize = 4 << 20;
/// After each write the buffer shrinks to this size, so that a burst holds no memory afterwards.
const KEPT_BYTES_MAX: usize = 64 << 10;
/// The lines that come in this time after a write go out together.
const GATHER_TIME: Duration = Duration::from_millis(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    dropped: u64,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: Vec::new(), is_writing: false, dropped: 0 });
static HAS_LINES: Condvar = Condvar::new();
static HAS_WRITTEN: Condvar = Condvar::new();

/// Queues each write for the log's thread. A write must be one whole line.
pub(super) struct Queued;

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.lines.len() + line.len() > QUEUED_BYTES_MAX {
            queue.dropped += 1;
        } else {
            queue.lines.extend_from_slice(line);
            HAS_LINES.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn start() -> io::Result<()> {
    thread::Builder::new().name("kvgate-log".into()).spawn(write_for_ever).map(drop)
}

fn write_for_ever() {
    let mut lines = Vec::new();
    let mut reported = 0;
    loop {
        let mut queue = QUEUE.lock();
        HAS_LINES.wait_while(&mut queue, |queue| queue.lines.is_empty());
        std::mem::swap(&mut queue.lines, &mut lines);
        queue.is_writing = true;
        let dropped = queue.dropped - std::mem::replace(&mut reported, queue.dropped);
        drop(queue);
        if dropped > 0 {
            tracing::warn!(dropped, "lines of this log were dropped, because stderr was not read");
        }
        // Straight to the descriptor, since a blocked write would hold the lock of `io::stderr`.
        let _ = Stderr.write_all(&lines);
        lines.clear();
        lines.shrink_to(KEPT_BYTES_MAX);
        QUEUE.lock().is_writing = false;
        HAS_WRITTEN.notify_all();
        thread::sleep(GATHER_TIME);
    }
}

struct Stderr;

impl Write for Stderr {
    /// Only a write of up to `PIPE_BUF` bytes stays whole in a pipe that other processes share, such
    /// as a shim's engine. So each write ends with a line.
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        const PIPE_BUF: usize = 4096;
        let fitting = &lines[..lines.len().min(PIPE_BUF)];
        let end =
            fitting.iter().rposition(|&byte| byte == b'\n').map_or(fitting.len(), |last| last + 1);
        Ok(rustix::io::write(io::stderr(), &lines[..end])?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn dropped_lines() -> u64 {
    QUEUE.lock().dropped
}

/// Waits, but not for long, until the lines so far are written.
pub(crate) fn flush() {
    let has_more = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
    HAS_WRITTEN.wait_while_for(&mut QUEUE.lock(), has_more, FLUSH_TIMEOUT);
}
