//! The memory that request bodies take.
//!
//! A body is charged as its bytes arrive, so a slow upload holds only what it has sent. Unfinished
//! uploads could then fill the budget and wait for each other for ever. To rule that out, an upload
//! may grow only if all the rest of it would fit beside the other unfinished uploads. This is the
//! banker's algorithm, for one resource.

use std::collections::HashMap;

use crate::ids::RequestId;

/// How far a request's body has come.
#[derive(Clone, Copy, Debug)]
pub struct Upload {
    /// The bytes that have arrived.
    pub received: usize,
    /// The most that there will be. The upload is finished when `received` has reached it.
    pub expected: usize,
}

impl Upload {
    fn unfinished_bytes(self) -> usize {
        if self.received < self.expected { self.received } else { 0 }
    }
}

/// Whether a body may grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    Fits,
    /// There will be room when requests that have their whole body are answered.
    Full,
    /// Another upload has to finish first.
    WouldDeadlock,
}

#[derive(Default)]
pub(crate) struct Budget {
    bodies: HashMap<RequestId, Upload>,
    bytes: usize,
    unfinished_bytes: usize,
    /// What open streams keep in order to be resumed. Bodies get the rest of the limit.
    transcript_bytes: usize,
}

impl Budget {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes + self.transcript_bytes
    }

    /// Streams last long, so they may keep only half of the limit, and new requests always get in.
    pub(crate) fn resize_transcript(&mut self, from: usize, to: usize, limit: usize) -> bool {
        let total = self.transcript_bytes - from + to;
        let fits = to <= from || (total <= limit / 2 && total + self.bytes <= limit);
        if fits {
            self.transcript_bytes = total;
        }
        fits
    }

    pub(crate) fn fit(&self, request: RequestId, upload: Upload, limit: usize) -> Fit {
        // A body that is larger than the whole budget passes when it is alone.
        let limit = limit.saturating_sub(self.transcript_bytes).max(upload.expected);
        let own = self.bodies.get(&request);
        let others = self.bytes - own.map_or(0, |own| own.received);
        let unfinished_others = self.unfinished_bytes - own.map_or(0, |own| own.unfinished_bytes());
        if unfinished_others + upload.expected > limit {
            Fit::WouldDeadlock
        } else if others + upload.received > limit {
            Fit::Full
        } else {
            Fit::Fits
        }
    }

    pub(crate) fn charge(&mut self, request: RequestId, upload: Upload) {
        self.bytes += upload.received;
        self.unfinished_bytes += upload.unfinished_bytes();
        if let Some(earlier) = self.bodies.insert(request, upload) {
            self.subtract(earlier);
        }
    }

    pub(crate) fn release(&mut self, request: RequestId) {
        if let Some(upload) = self.bodies.remove(&request) {
            self.subtract(upload);
        }
        // The table of a burst is given back, and that of ordinary traffic is kept.
        if self.bodies.is_empty() {
            self.bodies.shrink_to(256);
        }
    }

    fn subtract(&mut self, upload: Upload) {
        self.bytes -= upload.received;
        self.unfinished_bytes -= upload.unfinished_bytes();
    }
}
