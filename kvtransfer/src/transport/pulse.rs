//! When a silent peer counts as dead. Each side pings the other at every beat.

use std::time::Duration;

use crate::TransportError;

pub(super) const BEAT: Duration = Duration::from_secs(2);
pub(super) const SILENT_BEATS_MAX: u32 = 5;

/// It counts beats, not time, so that a pause of our own process is not held against the peer.
#[derive(Default)]
pub(super) struct Pulse {
    silent_beats: u32,
}

impl Pulse {
    pub(super) fn heard(&mut self) {
        self.silent_beats = 0;
    }

    pub(super) fn beat(&mut self) -> Result<(), TransportError> {
        self.silent_beats += 1;
        if self.silent_beats > SILENT_BEATS_MAX {
            return Err(TransportError::connection("the peer has gone silent"));
        }
        Ok(())
    }
}
