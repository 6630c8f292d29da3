//! The one queue. Requests that wait for the same thing form a line, in the order of their arrival,
//! so that finding the next one does not take longer as the queue grows.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    budget::Upload,
    decision::Load,
    ids::{RequestId, Time, WorkerId},
    pools::Scope,
    request::RoutingRequest,
};

/// What the requests in one line wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Line {
    /// Room for their bodies.
    Buffer,
    /// A decode worker for a retry. Each avoids other workers, so one can go while another cannot.
    Retry,
    /// Any decode worker of this scope. If the first cannot go, none can.
    Decode(Scope),
    /// The answer of this worker's shim. They hold room at the worker, and do not count as queued.
    Shim(WorkerId),
}

pub(crate) enum Need {
    Buffer(Upload),
    Workers(RoutingRequest),
    ShimSlot(RoutingRequest, Load),
}

pub(crate) struct Waiter {
    pub(crate) need: Need,
    pub(crate) line: Line,
    pub(crate) deadline: Time,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiters: BTreeMap<RequestId, Waiter>,
    /// No line in here is empty.
    lines: BTreeMap<Line, BTreeSet<RequestId>>,
    /// Leaves out those who wait for a shim: the timeout of the call to the shim ends their wait.
    deadlines: BTreeSet<(Time, RequestId)>,
}

impl Queue {
    /// The requests that count against the queue's limit.
    pub(crate) fn len(&self) -> usize {
        self.deadlines.len()
    }

    pub(crate) fn get(&self, request: RequestId) -> Option<&Waiter> {
        self.waiters.get(&request)
    }

    pub(crate) fn insert(&mut self, request: RequestId, waiter: Waiter) {
        self.lines.entry(waiter.line).or_default().insert(request);
        if !matches!(waiter.line, Line::Shim(_)) {
            self.deadlines.insert((waiter.deadline, request));
        }
        self.waiters.insert(request, waiter);
    }

    pub(crate) fn remove(&mut self, request: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&request)?;
        self.deadlines.remove(&(waiter.deadline, request));
        let line = self.lines.get_mut(&waiter.line)?;
        line.remove(&request);
        if line.is_empty() {
            self.lines.remove(&waiter.line);
        }
        Some(waiter)
    }

    /// The requests in a line, oldest first.
    pub(crate) fn line(&self, line: Line) -> impl DoubleEndedIterator<Item = RequestId> {
        self.lines.get(&line).into_iter().flatten().copied()
    }

    /// The lines of new requests that wait for a decode worker.
    pub(crate) fn decode_lines(&self) -> impl Iterator<Item = Line> {
        self.lines.keys().copied().filter(|line| matches!(line, Line::Decode(_)))
    }

    pub(crate) fn first_expired(&self, now: Time) -> Option<RequestId> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= now).map(|&(_, request)| request)
    }
}
