//! When a connection with no open request is closed: soon if a request's headers are slow to come,
//! and late if it is only idle, as a load balancer's connections are.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::Fuse};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::oneshot,
    time::{Instant, Sleep, sleep_until},
};

/// A connection counts among the idle ones only after this long. So a connection in steady use takes
/// no shared lock, and is never the one that is closed to make room.
const COUNTS_AFTER: Duration = Duration::from_secs(1);

/// The bounds on connections that have no request.
#[derive(Clone, Copy, Debug)]
pub struct IdleLimits {
    /// How long one is kept.
    pub timeout: Duration,
    /// How many are kept. Past that, the one that has been idle longest is closed.
    pub connections: usize,
}

impl Default for IdleLimits {
    /// Load balancers keep theirs for up to ten minutes, and must be the first to close.
    fn default() -> Self {
        Self { timeout: Duration::from_secs(15 * 60), connections: 8192 }
    }
}

/// The idle connections of one listener.
pub(super) struct IdleConnections {
    limits: IdleLimits,
    /// Oldest first. Dropping a sender tells its connection to close.
    entries: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
    next_serial: AtomicU64,
}

impl IdleConnections {
    /// They get a quarter of the process's descriptors at most, which leaves the rest for requests.
    pub(super) fn new(mut limits: IdleLimits) -> Arc<Self> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        limits.connections = (limits.connections as u64).min(descriptors / 4) as usize;
        Arc::new(Self { limits, entries: Mutex::default(), next_serial: 0.into() })
    }

    fn enter(self: &Arc<Self>) -> IdleEntry {
        let serial = self.next_serial.fetch_add(1, Relaxed);
        let (sender, evicted) = oneshot::channel();
        let mut entries = self.entries.lock();
        entries.insert(serial, sender);
        if entries.len() > self.limits.connections {
            entries.pop_first();
        }
        IdleEntry { all: Arc::clone(self), serial, evicted: evicted.fuse() }
    }
}

struct IdleEntry {
    all: Arc<IdleConnections>,
    serial: u64,
    evicted: Fuse<oneshot::Receiver<()>>,
}

impl Drop for IdleEntry {
    fn drop(&mut self) {
        self.all.entries.lock().remove(&self.serial);
    }
}

/// Why a connection is to be closed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expiry {
    SlowHeaders,
    Idle,
}

/// Follows what one connection is doing, and says when it is to be closed. Clones are the same one.
#[derive(Clone)]
pub(super) struct ConnectionTimer(Arc<Mutex<State>>);

struct State {
    header_timeout: Duration,
    idle: Arc<IdleConnections>,
    open_requests: usize,
    has_had_request: bool,
    /// When the last request ended, or else when the connection began.
    idle_since: Instant,
    /// Since when a request's headers have been arriving.
    headers_since: Option<Instant>,
    entry: Option<IdleEntry>,
    alarm: Pin<Box<Sleep>>,
    /// The connection's task, which waits for requests to end that run in other tasks.
    waker: Option<Waker>,
}

impl ConnectionTimer {
    /// For a new connection, whose client owes its first headers.
    pub(super) fn new(header_timeout: Duration, idle: Arc<IdleConnections>) -> Self {
        let now = Instant::now();
        Self(Arc::new(Mutex::new(State {
            header_timeout,
            idle,
            open_requests: 0,
            has_had_request: false,
            idle_since: now,
            headers_since: Some(now),
            entry: None,
            alarm: Box::pin(sleep_until(now + header_timeout)),
            waker: None,
        })))
    }

    /// Bytes have come. `are_unfinished` says that more must come before they can be acted on.
    pub(super) fn on_bytes(&self, are_unfinished: bool) {
        let since = &mut self.0.lock().headers_since;
        *since = are_unfinished.then(|| since.unwrap_or_else(Instant::now));
    }

    pub(super) fn on_request_began(&self) {
        let mut state = self.0.lock();
        state.open_requests += 1;
        state.has_had_request = true;
        state.entry = None;
    }

    pub(super) fn on_request_ended(&self) {
        let mut state = self.0.lock();
        state.open_requests = state.open_requests.saturating_sub(1);
        if state.open_requests == 0 {
            state.idle_since = Instant::now();
            state.waker.take().inspect(|waker| waker.wake_by_ref());
        }
    }

    pub(super) fn has_had_request(&self) -> bool {
        self.0.lock().has_had_request
    }

    /// `None` while a request is open.
    pub(super) fn idle_since(&self) -> Option<Instant> {
        let state = self.0.lock();
        (state.open_requests == 0).then_some(state.idle_since)
    }

    pub(super) fn poll_expired(&self, cx: &mut Context<'_>) -> Poll<Expiry> {
        let state = &mut *self.0.lock();
        if state.open_requests > 0 {
            state.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        if let Some(since) = state.headers_since {
            let deadline = since.max(state.idle_since) + state.header_timeout;
            return state.poll_alarm(deadline, cx).map(|()| Expiry::SlowHeaders);
        }
        let timeout = state.idle.limits.timeout;
        if state.entry.is_none() {
            ready!(state.poll_alarm(state.idle_since + COUNTS_AFTER.min(timeout), cx));
        }
        let entry = state.entry.get_or_insert_with(|| state.idle.enter());
        if entry.evicted.poll_unpin(cx).is_ready() {
            return Poll::Ready(Expiry::Idle);
        }
        state.poll_alarm(state.idle_since + timeout, cx).map(|()| Expiry::Idle)
    }
}

impl State {
    fn poll_alarm(&mut self, deadline: Instant, cx: &mut Context<'_>) -> Poll<()> {
        if self.alarm.deadline() != deadline {
            self.alarm.as_mut().reset(deadline);
        }
        self.alarm.as_mut().poll(cx)
    }
}
