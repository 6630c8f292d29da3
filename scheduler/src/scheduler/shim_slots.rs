//! Gives the slots that shims grant to the requests that wait for them.

use super::requests::Scheduler;
use crate::{
    decision::{Action, Decision, Refusal, SlotReply, SlotRequest},
    ids::{Time, WorkerId},
    queue::{Need, Waiter},
};

impl Scheduler {
    /// Takes a shim's answer to an [`Action::ReserveSlot`].
    ///
    /// A slot belongs to no request until it is granted. So a grant goes to the first request that
    /// waits for this shim, and a refusal sends the last one back to its place in the queue.
    pub fn on_slot_reply(&mut self, id: WorkerId, asked: SlotRequest, reply: SlotReply, now: Time) {
        if !self.fleet.workers.contains_key(id) {
            return;
        }
        self.refresh_pools();
        let is_taken = reply == SlotReply::Granted && self.hand_out_slot(id, now);
        let worker = &mut self.fleet.workers[id];
        let asks_again = match (asked, reply) {
            (SlotRequest::Now, SlotReply::Full) => !worker.room.is_shim_full,
            (SlotRequest::Now, _) => false,
            (SlotRequest::WhenFree, SlotReply::Full) => worker.is_available(),
            (SlotRequest::WhenFree, _) => is_taken,
        };
        if asks_again {
            worker.room.is_shim_full = true;
            self.actions.push_back(Action::ReserveSlot(id, SlotRequest::WhenFree));
        } else if asked == SlotRequest::WhenFree {
            worker.room.is_shim_full = false;
        }
        if asked == SlotRequest::Now && reply != SlotReply::Granted {
            self.on_no_slot(id, reply);
        }
        self.serve_workers(now);
    }

    /// Returns whether a request has taken the slot.
    fn hand_out_slot(&mut self, worker: WorkerId, now: Time) -> bool {
        let first = self.queue.at_shim(worker).next();
        if let Some(id) = first
            && let Some(Waiter { need: Need::ShimSlot(request, decode), deadline, .. }) =
                self.queue.remove(id)
        {
            match self.assign(id, &request, decode, true, now) {
                // The pool lost its last prefill worker while the shim was asked. Another pool may
                // still serve the request.
                Decision::Refused(
                    Refusal::NoWorker(_) | Refusal::UnknownModel | Refusal::ModelRequired,
                ) if self.fleet.can_serve() => {
                    self.requeue(id, request, deadline);
                    return false;
                }
                decision => self.wake(id, decision),
            }
            return true;
        }
        self.fleet.workers[worker].room.has_spare_slot = true;
        self.serve_workers(now);
        !std::mem::take(&mut self.fleet.workers[worker].room.has_spare_slot)
    }

    fn on_no_slot(&mut self, worker: WorkerId, reply: SlotReply) {
        let last = self.queue.at_shim(worker).next_back();
        let Some(id) = last else { return };
        let Some(Waiter { need: Need::ShimSlot(request, decode), deadline, .. }) =
            self.queue.remove(id)
        else {
            return;
        };
        self.give_back(decode);
        match reply {
            SlotReply::Full => self.requeue(id, request, deadline),
            _ => self.wake(id, Decision::ShimFailed(worker)),
        }
    }
}
