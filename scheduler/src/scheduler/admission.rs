//! Lets requests in, within their quotas and the queue's limit, and sheds others for them.

use super::requests::Scheduler;
use crate::{
    budget::Buffer,
    decision::{Decision, Refusal},
    ids::{RequestId, Time},
    tenant::{Quota, Sender, TenantKey},
};

impl Scheduler {
    /// Counts a call of any kind against its tenant's rates.
    pub fn take_request(
        &mut self,
        tenant: TenantKey,
        quota: Quota,
        now: Time,
    ) -> Result<(), Refusal> {
        self.open.quotas.take_request(tenant, quota, now)
    }

    /// Gives a new request its place in the order, before its body is read.
    pub fn arrive(&mut self, sender: Sender) -> Result<RequestId, Refusal> {
        self.arrive_with_quota(sender, Quota::default())
    }

    /// [`Self::arrive`], for a request that counts against its tenant's limits on tokens and on
    /// open requests.
    pub fn arrive_with_quota(
        &mut self,
        sender: Sender,
        quota: Quota,
    ) -> Result<RequestId, Refusal> {
        if !self.open.quotas.may_open(sender.tenant, quota) {
            return Err(Refusal::TooManyOpen);
        }
        let id = self.let_in(sender, None)?;
        self.open.quotas.open(sender.tenant, quota);
        Ok(id)
    }

    /// [`Self::arrive`], for one sample of `whole`, which must be finished after all its samples.
    /// Together they count as one open request, and pay for one prompt.
    pub fn arrive_as_sample(&mut self, whole: RequestId) -> Result<RequestId, Refusal> {
        self.open.split(whole);
        self.let_in(self.open.sender(whole), Some(whole))
    }

    /// Every worker that had the request has failed it or rejected it, so its prompt is not charged.
    pub fn on_unanswered(&mut self, id: RequestId) {
        self.open.set_has_reached_workers(id, false);
    }

    /// Forgets idle tenants and evicted prompts. Call it now and then.
    pub fn sweep(&mut self, now: Time) {
        self.open.quotas.sweep(now);
        self.placement.sweep(&self.fleet);
    }

    fn let_in(&mut self, sender: Sender, whole: Option<RequestId>) -> Result<RequestId, Refusal> {
        let limits = &self.fleet.config.limits;
        if self.open.len() >= limits.requests.saturating_add(limits.queue) {
            let victim = self.queue.victim_for(self.open.next_id(), sender);
            self.shed(victim.ok_or(Refusal::QueueFull)?);
        }
        Ok(self.open.insert(sender, whole))
    }

    /// Call it after a new request joins the queue. If the queue is now over its limit, one request
    /// is shed. Returns the refusal if the new request is that one.
    pub(super) fn keep_to_queue_limit(&mut self, id: RequestId) -> Option<Decision> {
        if self.queue.len_by_class().iter().sum::<usize>() <= self.fleet.config.limits.queue {
            return None;
        }
        let Some(victim) = self.queue.victim_for(id, self.open.sender(id)) else {
            self.queue.remove(id);
            return Some(Decision::Refused(Refusal::QueueFull));
        };
        self.shed(victim);
        None
    }

    pub(super) fn shed(&mut self, victim: RequestId) {
        self.queue.remove(victim);
        self.budgets[Buffer::Body as usize].on_shed(victim);
        self.wake(victim, Decision::Refused(Refusal::Shed));
    }
}
