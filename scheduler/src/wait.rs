//! A request's wait for its first output, and how long such a wait may be.

use std::time::Duration;

use crate::{
    ids::{Time, WorkerId},
    prompt::OVERHEAD_TOKENS,
    request::FirstOutput,
};

/// A client that leaves sooner than this tells nothing about its workers.
const LOST_AFTER_MIN: Duration = Duration::from_millis(750);
/// A client that leaves also tells nothing unless it has waited this multiple of the usual time.
const LOST_AFTER_FACTOR: f64 = 1.5;
/// The minimum and the multiple after which a request that is still open is overdue.
const OVERDUE_AFTER_MIN: Duration = Duration::from_secs(5);
const OVERDUE_AFTER_FACTOR: f64 = 4.0;
/// Until a whole reply of a similar length has been timed, a request is allowed this time per
/// token, up to [`GUESSED_TIME_MAX`].
const GUESSED_TOKEN_TIME: Duration = Duration::from_millis(25);
const GUESSED_TIME_MAX: Duration = Duration::from_secs(60);
/// Caps the usual time when it is scaled up for a longer prompt. A longer time that was really
/// measured still counts.
const SCALED_TIME_MAX: Duration = Duration::from_secs(600);
/// Each new answer shrinks the remembered longest time by this factor.
const DECAY: f64 = 0.95;
/// Whole replies are compared within classes of `max_tokens`, each four times as wide as the last.
const LENGTH_CLASSES: usize = 8;

/// Names one attempt's wait.
pub(crate) type Ticket = u64;

/// One attempt's wait. The load of the worker that generates holds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub(crate) ticket: Ticket,
    pub(crate) output: FirstOutput,
    pub(crate) prompt_tokens: u64,
    pub(crate) prefill: Option<WorkerId>,
    /// Whether decode is called only after prefill has replied.
    pub(crate) follows_prefill: bool,
}

/// How long a model's requests have lately waited for their first output.
#[derive(Default)]
pub(crate) struct UsualWaits([Option<Longest>; 1 + LENGTH_CLASSES]);

#[derive(Clone, Copy)]
pub(crate) struct Longest {
    time: Duration,
    prompt_tokens: u64,
    pub(crate) last_answer: Time,
}

impl UsualWaits {
    pub(crate) fn longest(&self, wait: &Wait) -> Option<Longest> {
        self.0[wait.class()]
    }

    /// This wait has ended with output after `time`.
    pub(crate) fn add(&mut self, wait: &Wait, time: Duration, now: Time) {
        let this = Longest { time, prompt_tokens: wait.prompt_tokens, last_answer: now };
        let earlier = self.longest(wait).map(|earlier| Longest {
            time: earlier.time.mul_f64(DECAY),
            last_answer: now,
            ..earlier
        });
        self.0[wait.class()] = earlier.filter(|earlier| earlier.time > time).or(Some(this));
    }
}

impl Wait {
    fn class(&self) -> usize {
        match self.output {
            FirstOutput::Token => 0,
            FirstOutput::Reply { max_tokens } => {
                let class = max_tokens.unwrap_or(u32::MAX).max(1).ilog(4) as usize;
                1 + class.min(LENGTH_CLASSES - 1)
            }
        }
    }

    /// The recent longest wait, scaled up if this prompt is longer.
    fn usual(&self, longest: Longest) -> Duration {
        let size = |tokens: u64| tokens.saturating_add(OVERHEAD_TOKENS) as f64;
        let factor = size(self.prompt_tokens) / size(longest.prompt_tokens);
        Duration::try_from_secs_f64(longest.time.as_secs_f64() * factor.max(1.0))
            .map_or(longest.time, |time| time.min(longest.time.max(SCALED_TIME_MAX)))
    }

    /// How long a request that is still open may wait before it counts against its workers.
    pub(crate) fn overdue_after(&self, longest: Longest) -> Duration {
        self.usual(longest).mul_f64(OVERDUE_AFTER_FACTOR).max(OVERDUE_AFTER_MIN)
    }

    /// How long a request that ends with no output must have waited to count against its workers.
    pub(crate) fn lost_after(&self, longest: Option<Longest>) -> Duration {
        match (longest, self.output) {
            (Some(longest), _) => {
                self.usual(longest).mul_f64(LOST_AFTER_FACTOR).max(LOST_AFTER_MIN)
            }
            (None, FirstOutput::Token) => LOST_AFTER_MIN,
            (None, FirstOutput::Reply { max_tokens }) => {
                let generating = GUESSED_TOKEN_TIME * max_tokens.unwrap_or(u32::MAX);
                LOST_AFTER_MIN + generating.min(GUESSED_TIME_MAX)
            }
        }
    }
}
