//! The memory that request bodies take, or large replies.
//!
//! A body is charged as its bytes arrive, so a slow upload holds only what it has sent. Unfinished
//! uploads could then fill the budget and wait for each other for ever. To rule that out, an upload
//! may grow only if all the rest of it would fit beside the other unfinished uploads. This is the
//! banker's algorithm, for one resource.

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashMap;

use crate::{
    ids::{RequestId, Time},
    tenant::Class,
};

/// When an upload gets its turn, room is reserved ("promised") for its remaining bytes. Otherwise
/// later requests would take that room between two of its chunks. The promise expires after this
/// time.
const PROMISE_TIME: Duration = Duration::from_millis(500);
/// The `bulk` class leaves `1 / PARTS` of the budget free for the other classes.
const PARTS: usize = 4;

/// Large replies have a budget of their own, so that clients who do not read theirs keep no other
/// request out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Buffer {
    Body,
    Reply,
}

/// How far a request's body has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upload {
    /// The bytes that have arrived.
    pub received: usize,
    /// The body's largest possible size. The upload is finished when `received` reaches it.
    pub expected: usize,
}

impl Upload {
    pub(crate) fn is_finished(self) -> bool {
        self.received >= self.expected
    }
}

/// Whether a body may grow. `lacking` is how many more bytes must be freed, beyond those of
/// requests that have already been shed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    Fits,
    /// There will be room when requests that have their whole body are answered.
    Full {
        lacking: usize,
    },
    /// Another upload has to finish first.
    WouldDeadlock {
        lacking: usize,
    },
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Body {
    pub(crate) upload: Upload,
    /// The highest class that the request has been served as. The queue promotes a class that would
    /// starve.
    pub(crate) class: Class,
    promise: Promise,
    is_shed: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Promise {
    #[default]
    None,
    Until(Time),
    /// The promise has expired, and the upload gets no second one.
    Lapsed,
}

impl Body {
    pub(crate) fn has_promise(&self) -> bool {
        matches!(self.promise, Promise::Until(_))
    }

    fn unfinished_bytes(&self) -> usize {
        if self.upload.is_finished() { 0 } else { self.upload.received }
    }
}

#[derive(Default)]
struct Sums {
    bytes: usize,
    unfinished: usize,
    shed: usize,
    /// By class.
    promised: [usize; 3],
}

impl Sums {
    fn apply(&mut self, body: &Body, operation: impl Fn(usize, usize) -> usize) {
        let Upload { received, expected } = body.upload;
        self.bytes = operation(self.bytes, received);
        self.unfinished = operation(self.unfinished, body.unfinished_bytes());
        if body.is_shed {
            self.shed = operation(self.shed, received);
        }
        if body.has_promise() {
            // The cap keeps the sum in range, whatever length a client declares.
            let rest = expected.saturating_sub(received).min(u32::MAX as usize);
            let promised = &mut self.promised[body.class as usize];
            *promised = operation(*promised, rest);
        }
    }
}

#[derive(Default)]
pub(crate) struct Budget {
    bodies: FxHashMap<RequestId, Body>,
    sums: Sums,
    /// When each promise lapses, earliest first.
    promises: VecDeque<(Time, RequestId)>,
    /// What open streams keep in order to be resumed. Bodies get the rest of the limit.
    transcript_bytes: usize,
}

impl Budget {
    pub(crate) fn bytes(&self) -> usize {
        self.sums.bytes + self.transcript_bytes
    }

    /// The request's current charge, or an empty one if it has none.
    pub(crate) fn body(&self, id: RequestId, class: Class) -> Body {
        let body = self.bodies.get(&id);
        body.map_or(Body { class, ..Body::default() }, |&body| Body {
            class: body.class.min(class),
            ..body
        })
    }

    /// Streams are long-lived, so their transcripts may take only half of the limit. That leaves
    /// room for new requests.
    pub(crate) fn resize_transcript(&mut self, from: usize, to: usize, limit: usize) -> bool {
        let total = self.transcript_bytes - from + to;
        let fits = to <= from || (total <= limit / 2 && total + self.sums.bytes <= limit);
        if fits {
            self.transcript_bytes = total;
        }
        fits
    }

    pub(crate) fn fit(&self, body: &Body, upload: Upload, limit: usize) -> Fit {
        // A body that is larger than the whole budget passes when it is alone.
        let limit = limit.saturating_sub(self.transcript_bytes).max(upload.expected);
        let others = self.sums.bytes - body.upload.received;
        let unfinished_others = self.sums.unfinished - body.unfinished_bytes();
        let lacking = |bytes| others.saturating_sub(self.sums.shed).saturating_sub(limit - bytes);
        if unfinished_others > limit - upload.expected {
            return Fit::WouldDeadlock { lacking: lacking(upload.expected) };
        }
        let classes_ahead = body.class as usize + usize::from(!body.has_promise());
        let promised: usize = self.sums.promised[..classes_ahead].iter().sum();
        // `bulk` keeps to its smaller limit only while a finished body is charged. Otherwise
        // nothing is sure to free bytes, and it could wait for ever.
        let holds_back = body.class == Class::Bulk && others > unfinished_others;
        let room = if holds_back { limit - limit / PARTS } else { limit };
        match others + promised + upload.received > room {
            true => Fit::Full { lacking: lacking(upload.received.min(limit)) },
            false => Fit::Fits,
        }
    }

    pub(crate) fn charge(&mut self, id: RequestId, body: Body, upload: Upload) {
        self.set(id, Body { upload, ..body });
    }

    pub(crate) fn promise_rest(&mut self, id: RequestId, now: Time) {
        let is_due = |body: &&Body| body.promise == Promise::None && !body.upload.is_finished();
        if let Some(&body) = self.bodies.get(&id).filter(is_due) {
            self.promises.push_back((now + PROMISE_TIME, id));
            self.set(id, Body { promise: Promise::Until(now + PROMISE_TIME), ..body });
        }
    }

    /// Call it when the upload is queued again, so that its promise does not block the requests
    /// ahead of it.
    pub(crate) fn withdraw_promise(&mut self, id: RequestId) {
        if let Some(&body) = self.bodies.get(&id).filter(|body| body.has_promise()) {
            self.set(id, Body { promise: Promise::None, ..body });
        }
    }

    pub(crate) fn end_lapsed_promises(&mut self, now: Time) {
        while let Some((time, id)) = self.promises.pop_front_if(|(time, _)| *time <= now) {
            let is_same = |body: &&Body| body.promise == Promise::Until(time);
            if let Some(&body) = self.bodies.get(&id).filter(is_same) {
                self.set(id, Body { promise: Promise::Lapsed, ..body });
            }
        }
    }

    /// The request has been shed, so its bytes are about to be released.
    pub(crate) fn on_shed(&mut self, id: RequestId) {
        if let Some(&body) = self.bodies.get(&id) {
            self.set(id, Body { is_shed: true, ..body });
        }
    }

    pub(crate) fn release(&mut self, id: RequestId) {
        if let Some(body) = self.bodies.remove(&id) {
            self.sums.apply(&body, std::ops::Sub::sub);
        }
        // Free the capacity that a burst added, and keep enough for ordinary traffic.
        if self.bodies.is_empty() {
            self.bodies.shrink_to(256);
        }
    }

    fn set(&mut self, id: RequestId, body: Body) {
        self.sums.apply(&body, std::ops::Add::add);
        if let Some(earlier) = self.bodies.insert(id, body) {
            self.sums.apply(&earlier, std::ops::Sub::sub);
        }
    }
}
