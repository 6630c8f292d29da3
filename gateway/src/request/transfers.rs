//! Collects the records of a request's transfers.

use bytes::Bytes;
use http::HeaderMap;
use kvgate_protocol::RECORD_HEADER;
use kvtransfer::Record;

use crate::{
    dispatch::Dispatcher,
    handoff::fetch_transfer_records,
    observe::{Ranks, RequestRecord, overall_outcome},
    upstream::Links,
};

/// Hand-offs that reached a decode worker, and whose records are with their lenders.
#[derive(Default)]
pub(super) struct AwaitedTransfers {
    tickets: Vec<Bytes>,
    /// The attempt that the last of them belongs to.
    attempt: u32,
}

impl AwaitedTransfers {
    pub(super) fn expect(&mut self, tickets: Bytes, attempt: u32) {
        self.tickets.push(tickets);
        self.attempt = attempt;
    }

    pub(super) fn are_awaited(&self) -> bool {
        !self.tickets.is_empty()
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
        if self.tickets.pop().is_some() {
            self.attempt = 0;
            report(dispatcher, record, &ranks);
        }
        record.transfers.0.push(ranks);
    }

    pub(super) async fn fetch(
        self,
        links: &Links,
        dispatcher: &Dispatcher,
        record: &mut RequestRecord,
    ) {
        let fetched = fetch_transfer_records(links, &self.tickets).await;
        let gave_the_answer = record.outcome == "ok" && self.attempt == record.attempts;
        if let Some(last) = fetched.last().filter(|_| gave_the_answer) {
            report(dispatcher, record, last);
        }
        record.transfers.0.splice(..0, fetched);
    }
}

/// Tells the scheduler whether decode answered from the blocks, or computed the prompt.
fn report(dispatcher: &Dispatcher, record: &RequestRecord, ranks: &Ranks) {
    if let (Some(prefill), Some(decode), Some(outcome)) =
        (&record.prefill_worker, &record.decode_worker, overall_outcome(ranks))
    {
        dispatcher.with_fleet(|fleet, now| fleet.on_transfer(prefill.id, decode.id, outcome, now));
    }
}
