//! The one queue. Requests that wait for the same thing form a line, so that finding the next one
//! does not take longer as the queue grows.

mod backlog;
mod fair;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use self::{backlog::Backlog, fair::FairLine};
use crate::{
    budget::Upload,
    decision::Load,
    ids::{RequestId, Time, WorkerId},
    pools::Scope,
    request::RoutingRequest,
    tenant::{Class, Sender},
};

/// A generated token costs an engine about as much as this many of a prompt.
const OUTPUT_TOKEN_WEIGHT: u64 = 2;

/// What the requests in one line wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Line {
    /// Room for their bodies.
    Buffer,
    /// A decode worker for a retry. Each avoids other workers, so one can go while another cannot.
    Retry,
    /// Any decode or regular worker of this scope. If the next cannot go, none can.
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

impl Waiter {
    /// The scope and the request, if it is a new request that waits for workers.
    fn in_fair_line(&self) -> Option<(Scope, &RoutingRequest)> {
        match (self.line, &self.need) {
            (Line::Decode(scope), Need::Workers(request)) => Some((scope, request)),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    waiters: BTreeMap<RequestId, Waiter>,
    /// The lines that are in the order of arrival. No line in here is empty, nor in the next map.
    plain_lines: BTreeMap<Line, BTreeSet<RequestId>>,
    fair_lines: BTreeMap<Scope, FairLine>,
    backlog: Backlog,
    /// The open requests that have had a turn in a fair line, which is charged for their answers.
    had_turn: BTreeMap<RequestId, (Scope, Sender)>,
    /// Leaves out those who wait for a shim: the timeout of the call to the shim ends their wait.
    deadlines: BTreeSet<(Time, RequestId)>,
}

impl Queue {
    /// The requests that count against the queue's limit.
    pub(crate) fn len(&self) -> usize {
        self.deadlines.len()
    }

    pub(crate) fn len_by_class(&self) -> [usize; 3] {
        self.backlog.by_class()
    }

    pub(crate) fn get(&self, request: RequestId) -> Option<&Waiter> {
        self.waiters.get(&request)
    }

    pub(crate) fn insert(&mut self, id: RequestId, waiter: Waiter) {
        if let Some((scope, request)) = waiter.in_fair_line() {
            self.fair_lines.entry(scope).or_default().insert(id, request.sender);
            self.backlog.set(id, request.sender, true);
        } else {
            self.plain_lines.entry(waiter.line).or_default().insert(id);
        }
        if !matches!(waiter.line, Line::Shim(_)) {
            self.deadlines.insert((waiter.deadline, id));
        }
        self.waiters.insert(id, waiter);
    }

    pub(crate) fn remove(&mut self, id: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.deadlines.remove(&(waiter.deadline, id));
        if let Some((scope, request)) = waiter.in_fair_line() {
            self.backlog.set(id, request.sender, false);
            let line = self.fair_lines.get_mut(&scope)?;
            line.remove(id, request.sender);
            if line.is_empty() {
                self.fair_lines.remove(&scope);
            }
        } else {
            let line = self.plain_lines.get_mut(&waiter.line)?;
            line.remove(&id);
            if line.is_empty() {
                self.plain_lines.remove(&waiter.line);
            }
        }
        Some(waiter)
    }

    /// Removes a request that has got its workers, and charges its tenant.
    pub(crate) fn take_turn(&mut self, id: RequestId, now: Time) -> Option<Waiter> {
        if let Some((scope, request)) = self.waiters.get(&id)?.in_fair_line() {
            self.fair_lines.get_mut(&scope)?.on_turn(request.sender, request.prompt.tokens, now);
            self.had_turn.insert(id, (scope, request.sender));
        }
        self.remove(id)
    }

    pub(crate) fn on_finished(&mut self, id: RequestId, output_tokens: u64) {
        if let Some((scope, sender)) = self.had_turn.remove(&id)
            && let Some(line) = self.fair_lines.get_mut(&scope)
        {
            line.charge(sender, output_tokens.saturating_mul(OUTPUT_TOKEN_WEIGHT));
        }
    }

    /// The requests in a line other than [`Line::Decode`], oldest first.
    pub(crate) fn line(&self, line: Line) -> impl DoubleEndedIterator<Item = RequestId> {
        self.plain_lines.get(&line).into_iter().flatten().copied()
    }

    /// The scopes for which new requests wait.
    pub(crate) fn scopes(&self) -> impl Iterator<Item = Scope> {
        self.fair_lines.keys().copied()
    }

    pub(crate) fn next_of(&self, scope: Scope) -> Option<(Class, RequestId)> {
        self.fair_lines.get(&scope)?.next()
    }

    /// The new requests that wait for workers.
    pub(crate) fn new_requests(&self) -> impl Iterator<Item = (RequestId, Scope, &RoutingRequest)> {
        self.waiters.iter().filter_map(|(&id, waiter)| {
            waiter.in_fair_line().map(|(scope, request)| (id, scope, request))
        })
    }

    pub(crate) fn expected_wait(&self, scope: Scope, sender: Sender) -> Option<Duration> {
        self.fair_lines.get(&scope)?.expected_wait(sender)
    }

    pub(crate) fn victim_for(&self, newcomer: Sender) -> Option<RequestId> {
        self.backlog.victim_for(newcomer)
    }

    pub(crate) fn first_expired(&self, now: Time) -> Option<RequestId> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= now).map(|&(_, request)| request)
    }
}
