//! A modelled decode worker, in virtual time. It steps all its sequences together.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use super::model::Model;

/// The steps go on evenly between changes to the batch, so only those changes are events.
#[derive(Clone, Default)]
pub(super) struct Batch {
    /// Each request, by the step of its next milestone: its first token, and then its last.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    /// The steps done at the time `as_of`.
    steps: f64,
    as_of: Duration,
    /// The prompt tokens of its sequences.
    tokens: u64,
}

impl Batch {
    pub(super) fn add(&mut self, request: usize, tokens: u64, now: Duration, model: &Model) {
        let stepped =
            self.steps + (now - self.as_of).div_duration_f64(model.step_time(self.tokens));
        // An idle worker begins a step at once. A busy one first ends the step that it is in.
        self.steps = if self.due.is_empty() { self.steps.ceil() } else { stepped };
        self.as_of = now;
        self.due.push(Reverse((self.steps.ceil() as u64 + 1, request)));
        self.tokens += tokens;
    }

    /// When the next milestone is reached, unless the batch changes first.
    pub(super) fn next_milestone(&self, model: &Model) -> Option<Duration> {
        let &Reverse((step, _)) = self.due.peek()?;
        let steps_left = (step as f64 - self.steps).max(0.0);
        let seconds = model.step_time(self.tokens).as_secs_f64() * steps_left;
        Some(
            self.as_of
                .saturating_add(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        )
    }

    /// Returns the request whose milestone it is. Follow with [`Self::keep`] or [`Self::remove`].
    pub(super) fn reach_milestone(&mut self, now: Duration) -> Option<usize> {
        let Reverse((step, request)) = self.due.pop()?;
        self.steps = step as f64;
        self.as_of = now;
        Some(request)
    }

    /// The request generates `tokens` more.
    pub(super) fn keep(&mut self, request: usize, tokens: u64) {
        self.due.push(Reverse((self.steps as u64 + tokens, request)));
    }

    /// A request with a prompt of `tokens` has ended.
    pub(super) fn remove(&mut self, tokens: u64) {
        self.tokens -= tokens;
    }
}
