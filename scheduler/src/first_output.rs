//! Follows each request from its assignment to its first output, and decides which waits count
//! against their workers. A wait counts against both workers of a pair, since a prefill that has
//! replied may still never hand its blocks over.

use crate::{
    decision::Load,
    fleet::Fleet,
    ids::{Time, WorkerId},
    request::{PrefillNeed, RoutingRequest},
    wait::{UsualWaits, Wait},
    worker::LostWait,
};

impl Fleet {
    fn usual_waits(&mut self, worker: WorkerId) -> Option<&mut UsualWaits> {
        let model = self.pools.place_of(worker)?.model;
        Some(&mut self.pools.models.get_mut(model)?.usual_waits)
    }

    pub(crate) fn begin_wait(
        &mut self,
        request: &RoutingRequest,
        decode: &mut Load,
        prefill: Option<WorkerId>,
        now: Time,
    ) {
        let Some(output) = request.first_output else { return };
        self.waits_begun += 1;
        let runs_in_turn =
            !request.is_forwarded && !self.workers[decode.worker].pairing.needs_prefill;
        let wait = Wait {
            ticket: self.waits_begun,
            output,
            prompt_tokens: request.prompt.tokens,
            prefill,
            follows_prefill: request.prefill == PrefillNeed::Wanted && runs_in_turn,
        };
        let longest = self.usual_waits(decode.worker).and_then(|usual| usual.longest(&wait));
        let limit = longest.map(|longest| wait.overdue_after(longest));
        for id in prefill.into_iter().chain([decode.worker]) {
            if let Some(worker) = self.workers.get_mut(id) {
                worker.silence.on_request(wait.ticket, limit, now, self.config.cool_down);
            }
        }
        decode.wait = Some(wait);
    }

    /// The request of this decode or regular load has its first token, or its whole reply.
    pub fn on_first_output(&mut self, load: &mut Load, now: Time) {
        let Some(wait) = load.wait.take() else { return };
        if let Some(usual) = self.usual_waits(load.worker) {
            usual.add(&wait, now.saturating_sub(load.since), now);
        }
        for id in wait.prefill.into_iter().chain([load.worker]) {
            let Some(worker) = self.workers.get_mut(id) else { continue };
            let was_suspect = worker.silence.is_suspect(now);
            let role = worker.role;
            worker.silence.on_wait_ended(wait.ticket, None, now, self.config.cool_down);
            worker.silence.on_output(now);
            if was_suspect {
                let model_of = |id| self.pools.place_of(id).map(|place| place.model);
                let peers = self.workers.iter_mut();
                peers
                    .filter(|(peer, worker)| worker.role == role && model_of(*peer) == model_of(id))
                    .for_each(|(_, peer)| peer.silence.on_other_cleared());
            }
        }
    }

    /// This worker has lately sent tokens of some stream.
    pub fn on_tokens(&mut self, id: WorkerId, now: Time) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.silence.on_output(now);
        }
    }

    /// Call it when a load is released. A long wait that ends with no output counts against its
    /// workers.
    pub(crate) fn end_wait(&mut self, load: &Load, now: Time) {
        let Some(wait) = load.wait else { return };
        let cool_down = self.config.cool_down;
        let longest = self.usual_waits(load.worker).and_then(|usual| usual.longest(&wait));
        let prefill = wait.prefill.and_then(|id| self.workers.get(id));
        let never_reached_decode = wait.follows_prefill
            && prefill.is_some_and(|prefill| prefill.pace.last_prefilled < load.since);
        for id in wait.prefill.into_iter().chain([load.worker]) {
            let Some(worker) = self.workers.get_mut(id) else { continue };
            let silent_for = now.saturating_sub(load.since.max(worker.silence.last_output));
            let is_lost = silent_for >= wait.lost_after(longest)
                && !(id == load.worker && never_reached_decode);
            let last_answer = longest.map(|longest| longest.last_answer);
            let lost = is_lost.then_some(LostWait { since: load.since, last_answer });
            worker.silence.on_wait_ended(wait.ticket, lost, now, cool_down);
        }
    }
}
