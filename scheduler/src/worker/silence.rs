//! Finds a worker that passes its checks and gives no output.
//!
//! Its clients may all leave before any timeout, so that no request ever fails. A breaker is no
//! remedy either: it lets a trial request through every few seconds, and each trial would be lost.

use std::time::Duration;

use crate::{ids::Time, wait::Ticket};

/// A worker is suspect when this many requests have waited too long, with no output since.
const WAITS_TO_SUSPECT: usize = 3;
/// The pause between two trials doubles from one cool-down up to this many.
const PAUSE_COOL_DOWNS_MAX: u32 = 8;
/// If a trial never ends, the next trial may begin after this many cool-downs.
const TRIAL_COOL_DOWNS: u32 = 60;

/// A request that still waits.
#[derive(Clone, Copy)]
struct OpenWait {
    ticket: Ticket,
    since: Time,
    limit: Duration,
}

/// A request has ended without output, after it had waited too long.
#[derive(Clone, Copy)]
pub(crate) struct LostWait {
    pub(crate) since: Time,
    /// When any worker of the model last answered such a request.
    pub(crate) last_answer: Option<Time>,
}

/// A suspect worker gets one trial request at a time, and any output clears it.
#[derive(Default)]
pub(crate) struct Silence {
    pub(crate) last_output: Time,
    /// The oldest open waits. This many are enough to make the worker suspect.
    open: [Option<OpenWait>; WAITS_TO_SUSPECT],
    lost: usize,
    /// When the first of the lost requests was sent.
    first_lost: Option<Time>,
    /// Whether other workers have answered since then. If not, the cause may be common to all.
    is_overtaken: bool,
    trial: Option<Ticket>,
    lost_trials: u32,
    next_trial: Time,
}

impl Silence {
    fn overdue(&self, now: Time) -> usize {
        let is_overdue = |wait: &&OpenWait| now >= wait.since.max(self.last_output) + wait.limit;
        self.open.iter().flatten().filter(is_overdue).count()
    }

    pub(crate) fn is_suspect(&self, now: Time) -> bool {
        self.lost + self.overdue(now) >= WAITS_TO_SUSPECT
    }

    pub(crate) fn allows(&self, now: Time) -> bool {
        now >= self.next_trial || !self.is_suspect(now)
    }

    /// Whether it is avoided, and has done worse than other workers.
    pub(crate) fn is_blamed(&self, now: Time) -> bool {
        self.is_suspect(now)
            && (self.trial.is_some() || self.lost_trials > 0)
            && (self.is_overtaken || self.overdue(now) > 0)
    }

    /// The request counts against the worker once it has waited for `limit`, even while it is open.
    pub(crate) fn on_request(
        &mut self,
        ticket: Ticket,
        limit: Option<Duration>,
        now: Time,
        cool_down: Duration,
    ) {
        if now >= self.next_trial && self.is_suspect(now) {
            self.trial = Some(ticket);
            self.next_trial = now + cool_down * TRIAL_COOL_DOWNS;
        }
        if let Some(free) = self.open.iter_mut().find(|wait| wait.is_none()) {
            *free = limit.map(|limit| OpenWait { ticket, since: now, limit });
        }
    }

    pub(crate) fn on_wait_ended(
        &mut self,
        ticket: Ticket,
        lost: Option<LostWait>,
        now: Time,
        cool_down: Duration,
    ) {
        for wait in &mut self.open {
            wait.take_if(|wait| wait.ticket == ticket);
        }
        if let Some(lost) = lost {
            self.lost = self.lost.saturating_add(1).min(WAITS_TO_SUSPECT);
            let first_lost = *self.first_lost.get_or_insert(lost.since);
            self.is_overtaken |= lost.last_answer >= Some(first_lost);
        }
        if self.trial.take_if(|trial| *trial == ticket).is_some() {
            self.lost_trials = self.lost_trials.saturating_add(lost.is_some().into());
            let cool_downs = 2u32.saturating_pow(self.lost_trials) / 2;
            self.next_trial = now + cool_down * cool_downs.min(PAUSE_COOL_DOWNS_MAX);
        }
    }

    pub(crate) fn on_output(&mut self, now: Time) {
        self.last_output = now;
        self.clear();
    }

    /// Another suspect worker has answered. A cause common to both may be over, so clear this
    /// worker too, unless it was silent while others answered.
    pub(crate) fn on_other_cleared(&mut self) {
        if !self.is_overtaken {
            self.clear();
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self { last_output: self.last_output, open: self.open, ..Self::default() };
    }
}
