//! The reads that this worker has started.

use std::{collections::HashMap, rc::Rc};

use kvgate_ucx::{EndpointId, Get, Payload, RemoteKey, Worker};

use super::{frame::Frame, mapping_of};
use crate::{
    TransportError,
    extents::Extents,
    ledger::RegionKey,
    transport::{Landing, ServedRead},
};

/// A read is posted in batches, so that a cancel takes hold soon and reads share the lane. With
/// two in flight, the lane has work while the next is posted.
const BATCH_GETS: usize = 128;
const BATCH_BYTES: usize = 4 << 20;
const BATCHES_IN_FLIGHT: usize = 2;

pub(super) struct Order {
    pub(super) id: u64,
    pub(super) from: EndpointId,
    pub(super) key: RegionKey,
    pub(super) source: Extents,
    pub(super) landing: Landing,
}

struct Read {
    order: Box<Order>,
    /// Set for gets. Without it, the owner serves the read.
    imported: Option<Rc<RemoteKey>>,
    /// The bytes that were posted, or that have arrived if the read is served.
    progress: usize,
    batches_in_flight: usize,
    failure: Option<TransportError>,
}

impl Read {
    fn post_batches(&mut self, worker: &mut Worker) -> Result<(), TransportError> {
        let Some(key) = &self.imported else { return Ok(()) };
        let Order { id, key: remote, source, landing, .. } = &*self.order;
        let mapping = mapping_of(landing.region()).ok_or(TransportError::Access)?;
        while self.batches_in_flight < BATCHES_IN_FLIGHT && self.progress < source.len() {
            let gets: Vec<_> = source
                .copies_to(landing.extents(), self.progress..self.progress + BATCH_BYTES)
                .map(|(from, local)| Get { remote_address: remote.at(from), local })
                .take(BATCH_GETS)
                .collect();
            if gets.is_empty() {
                return Err(TransportError::Malformed);
            }
            worker.get(key, mapping, &gets, *id).map_err(TransportError::connection)?;
            self.progress += gets.iter().map(|get| get.local.len()).sum::<usize>();
            self.batches_in_flight += 1;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Reads(HashMap<u64, Read>);

impl Reads {
    /// Starts gets if there is an `imported` key, and else asks the owner to serve the read.
    pub(super) fn start(
        &mut self,
        worker: &mut Worker,
        order: Box<Order>,
        imported: Option<Rc<RemoteKey>>,
    ) {
        let id = order.id;
        let mut read = Read { order, imported, progress: 0, batches_in_flight: 0, failure: None };
        let started = if read.imported.is_some() {
            read.post_batches(worker)
        } else {
            let Order { from, key, source, .. } = &mut *read.order;
            let request =
                ServedRead { secret: key.secret, source: std::mem::take(source) }.encode();
            let sent = worker.send(*from, Frame::Read(id).encode(), Payload::Owned(request), None);
            sent.map_err(TransportError::connection)
        };
        self.0.insert(id, read);
        self.settle(id, started);
    }

    /// Takes a batch's completion. Returns false if `id` is no read.
    pub(super) fn on_completed(
        &mut self,
        worker: &mut Worker,
        id: u64,
        outcome: Result<(), TransportError>,
    ) -> bool {
        let Some(read) = self.0.get_mut(&id) else { return false };
        read.batches_in_flight -= 1;
        let outcome = match (outcome, &read.failure) {
            (Ok(()), None) => read.post_batches(worker),
            (outcome, _) => outcome,
        };
        self.settle(id, outcome);
        true
    }

    pub(super) fn on_data(&mut self, from: EndpointId, id: u64, position: usize, bytes: &[u8]) {
        // Data for a read that has ended finds no landing, so nothing is written late.
        if let Some(read) = self.served_by(from, id) {
            let written = read.order.landing.write(position, bytes);
            read.progress += bytes.len();
            self.settle(id, written);
        }
    }

    pub(super) fn on_refused(&mut self, from: EndpointId, id: u64) {
        if self.served_by(from, id).is_some() {
            self.settle(id, Err(TransportError::Access));
        }
    }

    pub(super) fn cancel(&mut self, worker: &mut Worker, id: u64) {
        if let Some(Read { order, imported: None, .. }) = self.0.get(&id) {
            // If this is lost, the owner only sends bytes that nobody wants.
            let _ =
                worker.send(order.from, Frame::Cancel(id).encode(), Payload::Owned(vec![]), None);
        }
        self.settle(id, Err(TransportError::Cancelled));
    }

    pub(super) fn on_closed(&mut self, endpoint: EndpointId, error: &TransportError) {
        let from_there = self.0.values().filter(|read| read.order.from == endpoint);
        for id in from_there.map(|read| read.order.id).collect::<Vec<_>>() {
            self.settle(id, Err(error.clone()));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn served_by(&mut self, from: EndpointId, id: u64) -> Option<&mut Read> {
        self.0.get_mut(&id).filter(|read| read.order.from == from && read.imported.is_none())
    }

    /// Notes a step's outcome, and ends the read if it is over and UCX has let go of its blocks.
    fn settle(&mut self, id: u64, step: Result<(), TransportError>) {
        let Some(read) = self.0.get_mut(&id) else { return };
        read.failure = read.failure.take().or(step.err());
        let over = read.failure.is_some() || read.progress >= read.order.landing.extents().len();
        if over
            && read.batches_in_flight == 0
            && let Some(read) = self.0.remove(&id)
        {
            read.order.landing.finish(read.failure.map_or(Ok(()), Err));
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        // These never completed, so their blocks must never be used again.
        self.0.drain().filter(|(_, read)| read.batches_in_flight > 0).for_each(std::mem::forget);
    }
}
