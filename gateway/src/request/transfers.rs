//! Collects the records of a request's transfers.

use std::sync::atomic::Ordering::Relaxed;

use http::HeaderMap;
use kvgate_protocol::RECORD_HEADER;
use kvtransfer::Record;

use crate::{
    dispatch::Dispatcher,
    handoff::{Handoff, Lenders},
    observe::{Ranks, RequestRecord, overall_outcome},
    upstream::Links,
};

/// Hand-offs that were meant for a decode worker, and whose records are with their lenders.
#[derive(Default)]
pub(super) struct AwaitedTransfers {
    lenders: Vec<Lenders>,
    /// The attempt that the last of them belongs to.
    attempt: u32,
}

impl AwaitedTransfers {
    /// Call it before decode's leg, since the client may leave at any time.
    pub(super) fn expect(&mut self, handoff: Option<&Handoff>, attempt: u32) {
        let Some(lenders) = handoff.and_then(Handoff::lenders) else { return };
        // A hand-off that was never sent comes again with the next attempt.
        if self.lenders.last() != Some(&lenders) {
            self.lenders.push(lenders);
        }
        self.attempt = attempt;
    }

    pub(super) fn are_awaited(&self) -> bool {
        !self.lenders.is_empty()
    }

    /// The built-in engine puts the record of the last hand-off on its reply.
    pub(super) fn on_reply(
        &mut self,
        reply: &HeaderMap,
        dispatcher: &Dispatcher,
        record: &mut RequestRecord,
    ) {
        let transfer = reply.get(RECORD_HEADER).and_then(|value| Record::parse(value.as_bytes()));
        let Some(ranks) = transfer.map(|transfer| vec![Some(transfer)]) else { return };
        if self.lenders.pop().is_some() {
            self.attempt = 0;
            tell_scheduler(dispatcher, record, &ranks);
        }
        record.transfers.0.push(ranks);
    }

    pub(super) async fn fetch(
        self,
        links: &Links,
        dispatcher: &Dispatcher,
        record: &mut RequestRecord,
    ) {
        let mut fetched = Vec::new();
        for lenders in &self.lenders {
            fetched.push(lenders.records(links).await);
        }
        let gave_the_answer = record.outcome == "ok" && self.attempt == record.attempts;
        if let Some(last) = fetched.last().filter(|_| gave_the_answer) {
            tell_scheduler(dispatcher, record, last);
            // Only a reader with a tap leaves a record at a lender that confirms.
            if let (Some(Lenders::Taps(taps)), Some(decode)) =
                (self.lenders.last(), &record.decode_worker)
                && taps.confirms
            {
                decode.confirms_reads.store(!last.is_empty(), Relaxed);
            }
        }
        record.transfers.0.splice(..0, fetched);
    }
}

/// Tells the scheduler whether decode answered from the blocks, or computed the prompt.
fn tell_scheduler(dispatcher: &Dispatcher, record: &RequestRecord, ranks: &Ranks) {
    if let (Some(prefill), Some(decode), Some(outcome)) =
        (&record.prefill_worker, &record.decode_worker, overall_outcome(ranks))
    {
        dispatcher.with_fleet(|fleet, now| fleet.on_transfer(prefill.id, decode.id, outcome, now));
    }
}
