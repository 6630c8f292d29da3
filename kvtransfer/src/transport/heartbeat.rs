//! Detects a peer that has gone silent. Each side sends a ping at every heartbeat.

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::TransportError;

pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
pub(super) const MISSED_HEARTBEATS_MAX: u32 = 5;

pub(super) fn ticks() -> Interval {
    let mut ticks = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// Counts missed heartbeats, not elapsed time, so that a pause of our own process does not make the
/// peer look dead.
#[derive(Default)]
pub(super) struct Heartbeat {
    missed: u32,
}

impl Heartbeat {
    pub(super) fn on_message(&mut self) {
        self.missed = 0;
    }

    pub(super) fn on_tick(&mut self) -> Result<(), TransportError> {
        self.missed += 1;
        if self.missed > MISSED_HEARTBEATS_MAX {
            return Err(TransportError::connection("the peer has gone silent"));
        }
        Ok(())
    }
}
