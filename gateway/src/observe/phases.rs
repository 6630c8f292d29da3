//! Where a request's time went. It is in one phase at any moment, so the phases add up to the whole.

use std::{
    fmt,
    time::{Duration, Instant},
};

#[derive(Clone, Copy)]
pub(crate) enum Phase {
    /// Reading and parsing the body, and asking for its tokens.
    Read,
    /// In the queue, and between attempts.
    Queue,
    Prefill,
    Handoff,
    Decode,
    /// The legs of the attempts that have failed.
    Failed,
}

#[derive(Clone)]
pub(crate) struct Phases {
    spent: [Duration; 6],
    current: Phase,
    since: Instant,
}

impl Phases {
    pub(crate) fn new(arrived: Instant) -> Self {
        Self { spent: Default::default(), current: Phase::Read, since: arrived }
    }

    /// Ends the current phase, and returns the moment at which `phase` begins.
    pub(crate) fn enter(&mut self, phase: Phase) -> Instant {
        let now = Instant::now();
        self.spent[self.current as usize] += now - self.since;
        self.current = phase;
        self.since = now;
        now
    }

    pub(crate) fn spent(&self, phase: Phase) -> Duration {
        self.spent[phase as usize]
    }

    /// Counts the current phase up to `time` as `phase` instead.
    pub(crate) fn reassign_until(&mut self, time: Instant, phase: Phase) {
        self.spent[phase as usize] += time.saturating_duration_since(self.since);
        self.since = self.since.max(time);
    }

    /// Undoes [`Self::fail_attempt`], which returned `time`, for a stream that stays with its
    /// worker after all.
    pub(crate) fn resume_decode(&mut self, time: Duration) {
        self.spent[Phase::Failed as usize] -= time;
        self.spent[Phase::Decode as usize] += time;
        self.enter(Phase::Decode);
    }

    /// Counts this attempt's legs as failed, and returns how long they took.
    pub(crate) fn fail_attempt(&mut self) -> Duration {
        self.enter(Phase::Queue);
        let legs = [Phase::Prefill, Phase::Handoff, Phase::Decode];
        let time = legs.map(|leg| std::mem::take(&mut self.spent[leg as usize])).iter().sum();
        self.spent[Phase::Failed as usize] += time;
        time
    }
}

/// Milliseconds with two decimals, without the cost of formatting a float.
pub(crate) struct Millis(pub(crate) Duration);

impl fmt::Display for Millis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hundredths = self.0.as_micros() as u64 / 10;
        let mut text = [b'.'; 24];
        let mut start = text.len();
        while hundredths > 0 || text.len() - start < "0.00".len() {
            start -= if text.len() - start == 2 { 2 } else { 1 };
            text[start] = b'0' + (hundredths % 10) as u8;
            hundredths /= 10;
        }
        f.write_str(str::from_utf8(&text[start..]).map_err(|_| fmt::Error)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn milliseconds_have_two_decimals() {
        let texts = [0, 70, 1239, 300_000_000]
            .map(|micros| Millis(Duration::from_micros(micros)).to_string());
        assert_eq!(texts, ["0.00", "0.07", "1.23", "300000.00"]);
    }
}
