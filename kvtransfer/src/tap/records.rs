//! The records that a lender's tap keeps for the gateway, one for each request. It has no I/O.

use std::time::Instant;

use crate::{Digest, Record, recent::Recent};

/// Keyed by a digest of the request's id, since a client can make the id very long.
pub(super) struct Records(Recent<Digest, Total>);

struct Total {
    record: Record,
    last_end: Instant,
}

fn key(request: &str) -> Digest {
    Digest::of([request.as_bytes()])
}

impl Records {
    pub(super) fn new() -> Self {
        Self(Recent::new())
    }

    /// Adds a transfer that has just ended. A request has one for each rank and chunk. Their times
    /// are added only as far as they do not overlap.
    pub(super) fn add(&mut self, request: &str, record: Record, now: Instant) {
        let Some(total) = self.0.get_mut(key(request)) else {
            return self.0.add(key(request), Total { record, last_end: now });
        };
        let in_turn = total.record.read.saturating_add(record.read.min(now - total.last_end));
        if let Some(mut sum) = Record::total([&total.record, &record].into_iter()) {
            sum.read = sum.read.max(in_turn);
            *total = Total { record: sum, last_end: now };
        }
    }

    /// SGLang names a request by a number, and the items of a batch take the numbers that follow.
    pub(super) fn get(&self, request: &str) -> Option<Record> {
        let record = |request: &str| self.0.get(key(request)).map(|total| &total.record);
        let following = request.parse::<u64>().into_iter().flat_map(|first| first..u64::MAX);
        let following = following.skip(1).map_while(|number| record(&number.to_string()));
        Record::total([record(request)?].into_iter().chain(following))
    }
}
