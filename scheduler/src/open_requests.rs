//! What is known of each request from its arrival to its end, and what its tenant is charged for it.

use rustc_hash::FxHashMap;

use crate::{
    decision::Refusal,
    ids::{RequestId, Time},
    placement::Admission,
    quotas::Quotas,
    tenant::Sender,
};

#[derive(Clone, Copy, Default)]
struct OpenRequest {
    sender: Sender,
    /// For a sample, the request that it was split from. That request pays for the prompt and
    /// counts as open.
    whole: Option<RequestId>,
    is_split: bool,
    /// The tokens of its prompt, once they are taken from the quota.
    prompt_tokens: Option<u64>,
    /// If this is false when the request ends, its prompt's tokens are refunded.
    has_reached_workers: bool,
    /// The tokens that the queue has charged its tenant for this request. `None` if it has had no
    /// turn.
    turn_tokens: Option<u64>,
    /// Set while the targets for latency decide whether it may start.
    admission: Option<Admission>,
}

#[derive(Default)]
pub(crate) struct OpenRequests {
    requests: FxHashMap<RequestId, OpenRequest>,
    arrivals: u64,
    split: usize,
    pub(crate) quotas: Quotas,
}

impl OpenRequests {
    /// A request that is split counts as its samples.
    pub(crate) fn len(&self) -> usize {
        self.requests.len() - self.split
    }

    pub(crate) fn next_id(&self) -> RequestId {
        RequestId(self.arrivals + 1)
    }

    pub(crate) fn sender(&self, id: RequestId) -> Sender {
        self.requests.get(&id).map(|request| request.sender).unwrap_or_default()
    }

    pub(crate) fn insert(&mut self, sender: Sender, whole: Option<RequestId>) -> RequestId {
        self.arrivals += 1;
        let id = RequestId(self.arrivals);
        self.requests.insert(id, OpenRequest { sender, whole, ..OpenRequest::default() });
        id
    }

    pub(crate) fn split(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get_mut(&id) {
            self.split += usize::from(!std::mem::replace(&mut request.is_split, true));
        }
    }

    /// Takes the prompt from the quota, once for all attempts and samples.
    pub(crate) fn take_prompt(
        &mut self,
        id: RequestId,
        tokens: u64,
        now: Time,
    ) -> Result<(), Refusal> {
        let payer = self.requests.get(&id).and_then(|request| request.whole).unwrap_or(id);
        if let Some(payer) = self.requests.get_mut(&payer)
            && payer.prompt_tokens.is_none()
        {
            self.quotas.take_prompt(payer.sender.tenant, tokens, now)?;
            payer.prompt_tokens = Some(tokens);
        }
        Ok(())
    }

    pub(crate) fn set_has_reached_workers(&mut self, id: RequestId, has_reached: bool) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.has_reached_workers = has_reached;
        }
    }

    pub(crate) fn admission(&self, id: RequestId) -> Option<Admission> {
        self.requests.get(&id)?.admission
    }

    pub(crate) fn set_admission(&mut self, id: RequestId, admission: Option<Admission>) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.admission = admission;
        }
    }

    pub(crate) fn on_turn(&mut self, id: RequestId, tokens: u64) {
        if let Some(request) = self.requests.get_mut(&id) {
            *request.turn_tokens.get_or_insert(0) += tokens;
        }
    }

    pub(crate) fn take_turn_tokens(&mut self, id: RequestId) -> Option<u64> {
        self.requests.get_mut(&id)?.turn_tokens.take()
    }

    /// Settles with the quota. Returns the request's sender if it has had a turn in the queue.
    pub(crate) fn close(&mut self, id: RequestId, output_tokens: u64, now: Time) -> Option<Sender> {
        let request = self.requests.remove(&id)?;
        self.split -= usize::from(request.is_split);
        if let Some(whole) = request.whole.and_then(|whole| self.requests.get_mut(&whole)) {
            whole.has_reached_workers |= request.has_reached_workers;
        }
        let unused = request.prompt_tokens.filter(|_| !request.has_reached_workers).unwrap_or(0);
        let was_open = request.whole.is_none();
        self.quotas.close(request.sender.tenant, was_open, unused, output_tokens, now);
        // Free the capacity that a burst added, and keep enough for ordinary traffic.
        if self.requests.is_empty() {
            self.requests.shrink_to(256);
        }
        request.turn_tokens.and(Some(request.sender))
    }
}
