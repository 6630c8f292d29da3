//! The sequences that a modelled worker steps together, in virtual time.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use super::model::Model;

/// Steps advance at a constant rate between changes to the batch, so only those changes need
/// events.
#[derive(Default)]
pub(super) struct Batch {
    /// Each request, by the step of its next milestone: its first token, and then its last. A step
    /// is kept as the bits of a positive float, which sort as the float does.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    /// The steps done at the time `as_of`.
    steps: f64,
    as_of: Duration,
    /// The prompt tokens of its sequences.
    tokens: u64,
    /// What the prompt that is being computed adds to each step.
    chunk_time: Duration,
    /// How long it has had any sequence.
    pub(super) busy: Duration,
    /// The seconds between its sequences' tokens until `as_of`, and how many such gaps there were.
    token_gaps: (f64, f64),
}

impl Batch {
    pub(super) fn len(&self) -> usize {
        self.due.len()
    }

    fn step_time(&self, model: &Model) -> Duration {
        model.step_time(self.tokens).saturating_add(self.chunk_time)
    }

    /// The sum and the count of the gaps between tokens until `now`, as an engine's metrics report
    /// them.
    pub(super) fn token_gaps(&self, now: Duration, model: &Model) -> (f64, f64) {
        let seconds = now.saturating_sub(self.as_of).as_secs_f64() * self.len() as f64;
        let gaps = seconds / self.step_time(model).as_secs_f64();
        (self.token_gaps.0 + seconds, self.token_gaps.1 + gaps)
    }

    fn advance(&mut self, now: Duration, model: &Model) {
        self.token_gaps = self.token_gaps(now, model);
        if self.due.is_empty() {
            self.steps = self.steps.ceil();
        } else {
            self.steps += (now - self.as_of).div_duration_f64(self.step_time(model));
            self.busy += now - self.as_of;
        }
        self.as_of = now;
    }

    fn expect(&mut self, request: usize, step: f64) {
        self.due.push(Reverse((step.to_bits(), request)));
    }

    /// Adds a request whose KV has arrived. An idle worker begins a step at once. A busy one first
    /// ends the step that it is in.
    pub(super) fn add(&mut self, request: usize, tokens: u64, now: Duration, model: &Model) {
        self.advance(now, model);
        self.expect(request, self.steps.ceil() + 1.0);
        self.tokens += tokens;
    }

    /// Adds a request whose prompt takes `time`, spread over `chunks` steps. Only one is computed at
    /// a time: call [`Self::end_prompt`] at its first token.
    pub(super) fn begin_prompt(
        &mut self,
        request: usize,
        time: Duration,
        chunks: u64,
        now: Duration,
        model: &Model,
    ) {
        self.advance(now, model);
        self.expect(request, self.steps + chunks as f64);
        self.chunk_time = time.div_f64(chunks as f64);
    }

    /// Sets the sequences back by the steps that `time` would have taken.
    pub(super) fn pause(&mut self, time: Duration, now: Duration, model: &Model) {
        self.advance(now, model);
        let lost = time.div_duration_f64(self.step_time(model));
        let later =
            |Reverse((step, request))| Reverse(((f64::from_bits(step) + lost).to_bits(), request));
        self.due = self.due.drain().map(later).collect();
    }

    pub(super) fn end_prompt(&mut self, tokens: u64) {
        self.chunk_time = Duration::ZERO;
        self.tokens += tokens;
    }

    /// When the next milestone is reached, unless the batch changes first.
    pub(super) fn next_milestone(&self, model: &Model) -> Option<Duration> {
        let &Reverse((step, _)) = self.due.peek()?;
        let steps_left = (f64::from_bits(step) - self.steps).max(0.0);
        let seconds = self.step_time(model).as_secs_f64() * steps_left;
        let time_left = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Some(self.as_of.saturating_add(time_left))
    }

    /// Returns the request whose milestone it is. Follow with [`Self::keep`] or [`Self::remove`].
    pub(super) fn reach_milestone(&mut self, now: Duration, model: &Model) -> Option<usize> {
        self.token_gaps = self.token_gaps(now, model);
        let Reverse((step, request)) = self.due.pop()?;
        self.steps = f64::from_bits(step);
        self.busy += now - self.as_of;
        self.as_of = now;
        Some(request)
    }

    /// The request generates `tokens` more.
    pub(super) fn keep(&mut self, request: usize, tokens: u64) {
        self.expect(request, self.steps + tokens as f64);
    }

    /// A request with a prompt of `tokens` has ended.
    pub(super) fn remove(&mut self, tokens: u64) {
        self.tokens -= tokens;
    }
}
