//! Charges bodies, replies and transcripts to the budgets of buffered bytes.

use super::requests::Scheduler;
use crate::{
    budget::{Buffer, Fit, Upload},
    decision::{Action, Decision},
    ids::{RequestId, Time},
    prompt::BYTES_PER_TOKEN,
    queue::{LineKey, Need, UploadKind, Waiter},
    tenant::Class,
};

impl Scheduler {
    /// Charges a request for its body so far. `None` if it has to wait before it reads on.
    pub fn buffer(&mut self, id: RequestId, upload: Upload, now: Time) -> Option<Decision> {
        self.ask_for_bytes(Buffer::Body, id, upload, now).or_else(|| self.keep_to_queue_limit(id))
    }

    /// [`Self::buffer`], for the request's reply. This wait has no deadline, and ends with
    /// [`Decision::Buffered`].
    pub fn buffer_reply(&mut self, id: RequestId, reply: Upload, now: Time) -> Option<Decision> {
        self.ask_for_bytes(Buffer::Reply, id, reply, now)
    }

    /// The request's body has been freed.
    pub fn release_body(&mut self, id: RequestId) {
        self.budgets[Buffer::Body as usize].release(id);
        self.serve_bytes(Buffer::Body);
    }

    /// The request's reply has been sent, or given up.
    pub fn release_reply(&mut self, id: RequestId) {
        self.budgets[Buffer::Reply as usize].release(id);
        self.serve_bytes(Buffer::Reply);
    }

    /// Changes the charge for what one stream keeps in order to be resumed. False if there is no room.
    pub fn resize_transcript(&mut self, from: usize, to: usize) -> bool {
        let limit = self.fleet.config.limits.buffered_bytes;
        let fits = self.budgets[Buffer::Body as usize].resize_transcript(from, to, limit);
        if to < from {
            self.serve_bytes(Buffer::Body);
        }
        fits
    }

    fn ask_for_bytes(
        &mut self,
        buffer: Buffer,
        id: RequestId,
        upload: Upload,
        now: Time,
    ) -> Option<Decision> {
        self.now = now;
        let class = self.open.sender(id).class;
        let budget = &mut self.budgets[buffer as usize];
        budget.end_lapsed_promises(now);
        let body = budget.body(id, class);
        let charged = body.upload.received;
        let head = self.queue.head(LineKey::Bytes(buffer));
        let has_turn = head.is_none_or(|head| body.has_promise() && body.class <= head.class());
        let limit = self.fleet.config.limits.buffered_bytes;
        let only_ends = upload.is_finished() && upload.received == charged;
        if only_ends || (has_turn && budget.fit(&body, upload, limit) == Fit::Fits) {
            budget.charge(id, body, upload);
            // An upload that has finished no longer holds the others back.
            if upload.is_finished() {
                self.serve_bytes(buffer);
            }
            return Some(Decision::Buffered);
        }
        budget.withdraw_promise(id);
        self.enqueue(id, Need::Bytes { buffer, upload, charged }, self.deadline(None, now));
        let earlier_actions = self.actions.len();
        self.serve_bytes(buffer);
        let is_own = |action: &Action| matches!(action, Action::Wake(woken, _) if *woken == id);
        let own = self.actions.range(earlier_actions..).position(is_own)?;
        match self.actions.remove(earlier_actions + own)? {
            Action::Wake(_, decision) => Some(decision),
            Action::ReserveSlot(..) => None,
        }
    }

    pub(super) fn serve_buffers(&mut self, now: Time) {
        self.now = now;
        for buffer in [Buffer::Body, Buffer::Reply] {
            self.budgets[buffer as usize].end_lapsed_promises(now);
            self.serve_bytes(buffer);
        }
    }

    /// Gives bytes to the head of the line. If queued requests of a lower class hold those bytes,
    /// they are shed: otherwise they would have to be served first to free them.
    pub(super) fn serve_bytes(&mut self, buffer: Buffer) {
        while let Some(head) = self.queue.head(LineKey::Bytes(buffer)) {
            let class = self.open.sender(head.id()).class;
            let lacking = match self.try_upload(head.id(), head.class()) {
                None | Some(Fit::Fits) => continue,
                Some(Fit::WouldDeadlock { .. }) if self.let_upload_pass(buffer) => continue,
                Some(Fit::Full { lacking } | Fit::WouldDeadlock { lacking }) => lacking,
            };
            match self.queue.victim_with_bytes(class, lacking).filter(|_| buffer == Buffer::Body) {
                Some(victim) => self.shed(victim),
                None => return,
            }
        }
    }

    /// While the head waits for other uploads to finish, lets an upload that can finish go first.
    /// Below the highest waiting class, only uploads that have already begun may pass. Returns
    /// whether an upload passed.
    fn let_upload_pass(&mut self, buffer: Buffer) -> bool {
        let kinds = Class::ALL.into_iter().flat_map(|class| {
            [true, false].map(|has_begun| UploadKind { buffer, class, has_begun })
        });
        let highest = kinds.clone().find(|&kind| self.queue.shortest_upload(kind).is_some());
        let highest = highest.map(|kind| kind.class);
        kinds.filter(|kind| kind.has_begun || Some(kind.class) == highest).any(|kind| {
            let shortest = self.queue.shortest_upload(kind);
            shortest.and_then(|id| self.try_upload(id, kind.class)) == Some(Fit::Fits)
        })
    }

    /// Ends a request's wait for bytes if they fit within what `class` may use.
    fn try_upload(&mut self, id: RequestId, class: Class) -> Option<Fit> {
        let &Waiter { need: Need::Bytes { buffer, upload, charged }, .. } = self.queue.get(id)?
        else {
            return None;
        };
        let budget = &mut self.budgets[buffer as usize];
        let body = budget.body(id, class);
        let fit = budget.fit(&body, upload, self.fleet.config.limits.buffered_bytes);
        if fit == Fit::Fits {
            budget.charge(id, body, upload);
            budget.promise_rest(id, self.now);
            let bytes = upload.received.saturating_sub(charged);
            let tokens = bytes.div_ceil(BYTES_PER_TOKEN) as u64;
            self.queue.take_turn(id, tokens, |_| false, self.now);
            self.open.on_turn(id, tokens);
            self.wake(id, Decision::Buffered);
        }
        Some(fit)
    }
}
