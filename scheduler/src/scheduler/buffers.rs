//! Charges bodies, replies and transcripts to the budgets of buffered bytes.

use super::requests::Scheduler;
use crate::{
    budget::{Fit, Upload},
    decision::{Decision, Refusal},
    ids::{RequestId, Time},
    queue::{Line, Need, Waiter},
};

impl Scheduler {
    /// Charges a request for its body so far. `None` if it has to wait before it reads on.
    pub fn buffer(&mut self, id: RequestId, upload: Upload, now: Time) -> Option<Decision> {
        let fit = self.budget.fit(id, upload, self.fleet.config.limits.buffered_bytes);
        let is_next = self.first_without_buffer.is_none_or(|first| id < first);
        if fit == Fit::Fits && is_next {
            self.budget.charge(id, upload);
            // An upload that has finished no longer holds the others back.
            if upload.received >= upload.expected {
                self.serve_buffers();
            }
            return Some(Decision::Buffered);
        }
        if self.is_queue_full() {
            return Some(Decision::Refused(Refusal::QueueFull));
        }
        let deadline = self.deadline(now);
        self.queue.insert(id, Waiter { need: Need::Buffer(upload), line: Line::Buffer, deadline });
        if fit == Fit::Full && is_next {
            self.first_without_buffer = Some(id);
        }
        None
    }

    /// The request's body has been freed.
    pub fn release_body(&mut self, id: RequestId) {
        self.budget.release(id);
        self.serve_buffers();
    }

    /// Changes the charge for what one stream keeps in order to be resumed. False if there is no room.
    pub fn resize_transcript(&mut self, from: usize, to: usize) -> bool {
        let fits = self.budget.resize_transcript(from, to, self.fleet.config.limits.buffered_bytes);
        if to < from {
            self.serve_buffers();
        }
        fits
    }

    /// Charges a request for its reply so far. If that is refused, ask again after a release.
    pub fn buffer_reply(&mut self, id: RequestId, reply: Upload) -> bool {
        let fits =
            self.replies.fit(id, reply, self.fleet.config.limits.buffered_bytes) == Fit::Fits;
        if fits {
            self.replies.charge(id, reply);
        }
        fits
    }

    /// The request's reply has been sent, or given up.
    pub fn release_reply(&mut self, id: RequestId) {
        self.replies.release(id);
    }

    pub(super) fn serve_buffers(&mut self) {
        self.first_without_buffer = None;
        let limit = self.fleet.config.limits.buffered_bytes;
        for id in Vec::from_iter(self.queue.line(Line::Buffer)) {
            let Some(&Waiter { need: Need::Buffer(upload), .. }) = self.queue.get(id) else {
                continue;
            };
            match self.budget.fit(id, upload, limit) {
                Fit::WouldDeadlock => {}
                Fit::Full => return self.first_without_buffer = Some(id),
                Fit::Fits => {
                    self.queue.remove(id);
                    self.budget.charge(id, upload);
                    self.wake(id, Decision::Buffered);
                }
            }
        }
    }
}
