//! The reads that this worker serves, as messages sent straight from the pool.

use std::{collections::HashMap, sync::Arc};

use kvgate_ucx::{EndpointId, Payload, Worker};

use super::{
    frame::Frame,
    mapping_of, new_id,
    settings::{MESSAGE_BYTES, MESSAGE_RANGES},
};
use crate::{Ledger, extents::Extents, ledger::Region, transport::ServedRead};

const MESSAGES_IN_FLIGHT: usize = 2;
const READS_MAX: usize = 4096;

struct OutgoingRead {
    to: EndpointId,
    /// The id that the reader gave the read.
    read: u64,
    region: Region,
    source: Extents,
    sent: usize,
    in_flight: usize,
    stopped: bool,
}

impl OutgoingRead {
    fn send_more(&mut self, worker: &mut Worker, token: u64) -> Option<()> {
        let mapping = mapping_of(&self.region)?;
        while !self.stopped && self.in_flight < MESSAGES_IN_FLIGHT && self.sent < self.source.len()
        {
            let part = self.source.slice(self.sent..self.sent.saturating_add(MESSAGE_BYTES));
            let ranges: Vec<_> = part.map(|(_, range)| range).take(MESSAGE_RANGES).collect();
            let header = Frame::Data(self.read, self.sent).encode();
            self.sent += ranges.iter().map(ExactSizeIterator::len).sum::<usize>();
            let payload = Payload::Gathered(Arc::clone(mapping), ranges);
            worker.send(self.to, header, payload, Some(token)).ok()?;
            self.in_flight += 1;
        }
        Some(())
    }
}

#[derive(Default)]
pub(super) struct ServedReads(HashMap<u64, OutgoingRead>);

impl ServedReads {
    pub(super) fn start(
        &mut self,
        worker: &mut Worker,
        ledger: &Ledger,
        (to, read): (EndpointId, u64),
        request: &[u8],
    ) {
        match ServedRead::admit(request, ledger).filter(|_| self.0.len() < READS_MAX) {
            Some((region, source)) => {
                let served = OutgoingRead {
                    to,
                    read,
                    region,
                    source,
                    sent: 0,
                    in_flight: 0,
                    stopped: false,
                };
                self.advance(worker, new_id(), served);
            }
            None => refuse(worker, to, read),
        }
    }

    pub(super) fn on_completed(&mut self, worker: &mut Worker, token: u64, sent: bool) {
        if let Some(mut served) = self.0.remove(&token) {
            served.in_flight -= 1;
            served.stopped |= !sent;
            self.advance(worker, token, served);
        }
    }

    pub(super) fn cancel(&mut self, from: EndpointId, read: u64) {
        for served in self.0.values_mut().filter(|served| (served.to, served.read) == (from, read))
        {
            served.stopped = true;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends more of the read. The read, and so its region, is kept while any of its messages is in
    /// flight.
    fn advance(&mut self, worker: &mut Worker, token: u64, mut served: OutgoingRead) {
        if served.send_more(worker, token).is_none() {
            served.stopped = true;
            refuse(worker, served.to, served.read);
        }
        if served.in_flight > 0 {
            self.0.insert(token, served);
        }
    }
}

fn refuse(worker: &mut Worker, to: EndpointId, read: u64) {
    // If this is lost, the reader times out.
    let _ = worker.send(to, Frame::Refused(read).encode(), Payload::Owned(vec![]), None);
}
