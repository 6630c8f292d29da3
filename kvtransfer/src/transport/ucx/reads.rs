//! The reads that this worker has started.

use std::{collections::HashMap, ops::Range, rc::Rc};

use kvgate_ucx::{EndpointId, Get, Payload, RemoteKey, Worker};

use super::{frame::Frame, mapping_of, new_id};
use crate::{
    TransportError,
    transport::{ReadRequest, ServedRead},
};

/// A read is posted in batches, so that a cancel takes effect soon and reads share the lane. With 4
/// KiB blocks, the batches in flight are 2 MiB: four times what 400 Gbps needs on the wire.
const BATCH_GETS: usize = 128;
const BATCH_BYTES: usize = 4 << 20;
const BATCHES_IN_FLIGHT: usize = 4;

/// For each batch in flight, by its token: the id of its read, and its part of the stream.
type Batches = HashMap<u64, (u64, Range<usize>)>;

struct Read {
    id: u64,
    from: EndpointId,
    request: Box<ReadRequest>,
    /// The peer's key, if the read uses gets. Without a key, the peer sends the bytes as messages.
    remote_key: Option<Rc<RemoteKey>>,
    /// The bytes that were posted, or that have arrived if the read is served.
    progress: usize,
    batches_in_flight: usize,
    failure: Option<TransportError>,
}

impl Read {
    fn post_batches(
        &mut self,
        worker: &mut Worker,
        batches: &mut Batches,
    ) -> Result<(), TransportError> {
        let Some(key) = &self.remote_key else { return Ok(()) };
        let ReadRequest { key: remote, source, destination, .. } = &*self.request;
        let mapping = mapping_of(destination.region()).ok_or(TransportError::Access)?;
        while self.batches_in_flight < BATCHES_IN_FLIGHT && self.progress < source.len() {
            let gets: Vec<_> = source
                .copies_to(destination.extents(), self.progress..self.progress + BATCH_BYTES)
                .map(|(from, local)| Get { remote_address: remote.at(from), local })
                .take(BATCH_GETS)
                .collect();
            if gets.is_empty() {
                return Err(TransportError::Malformed);
            }
            let token = new_id();
            worker.get(key, mapping, &gets, token).map_err(TransportError::connection)?;
            let start = self.progress;
            self.progress += gets.iter().map(|get| get.local.len()).sum::<usize>();
            batches.insert(token, (self.id, start..self.progress));
            self.batches_in_flight += 1;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Reads {
    open: HashMap<u64, Read>,
    batches: Batches,
}

impl Reads {
    /// Starts gets if there is a `remote_key`, and else asks the owner to serve the read.
    pub(super) fn start(
        &mut self,
        worker: &mut Worker,
        from: EndpointId,
        request: Box<ReadRequest>,
        remote_key: Option<Rc<RemoteKey>>,
    ) {
        let id = new_id();
        let mut read = Read {
            id,
            from,
            request,
            remote_key,
            progress: 0,
            batches_in_flight: 0,
            failure: None,
        };
        let started = if read.request.cancelled.is_cancelled() {
            Err(TransportError::Cancelled)
        } else if read.remote_key.is_some() {
            read.post_batches(worker, &mut self.batches)
        } else {
            let ReadRequest { key, source, .. } = &mut *read.request;
            let request =
                ServedRead { secret: key.secret, source: std::mem::take(source) }.encode();
            let sent = worker.send(from, Frame::Read(id).encode(), Payload::Owned(request), None);
            sent.map_err(TransportError::connection)
        };
        self.open.insert(id, read);
        self.record_and_finish(id, started);
    }

    /// Handles a batch's completion. Returns false if `token` does not name a batch.
    #[allow(unsafe_code, reason = "only the driver knows when UCX has finished writing")]
    pub(super) fn on_completed(
        &mut self,
        worker: &mut Worker,
        token: u64,
        outcome: Result<(), TransportError>,
    ) -> bool {
        let Some((id, part)) = self.batches.remove(&token) else { return false };
        let Some(read) = self.open.get_mut(&id) else { return true };
        read.batches_in_flight -= 1;
        let outcome = match (outcome, &read.failure) {
            (Ok(()), None) => {
                // SAFETY: the batch has completed, and no other batch covers its part.
                unsafe { read.request.destination.on_received_by_device(part) };
                read.post_batches(worker, &mut self.batches)
            }
            (outcome, _) => outcome,
        };
        self.record_and_finish(id, outcome);
        true
    }

    pub(super) fn on_data(&mut self, from: EndpointId, id: u64, position: usize, bytes: &[u8]) {
        // Data for a read that has ended is dropped here, so it is never written late.
        if let Some(read) = self.served_by(from, id) {
            let written = read.request.destination.write(position, bytes);
            read.progress += bytes.len();
            self.record_and_finish(id, written);
        }
    }

    pub(super) fn on_refused(&mut self, from: EndpointId, id: u64) {
        if self.served_by(from, id).is_some() {
            self.record_and_finish(id, Err(TransportError::Access));
        }
    }

    pub(super) fn stop_cancelled(&mut self, worker: &mut Worker) {
        for id in self.ids_of(|read| read.request.cancelled.is_cancelled()) {
            if let Some(&Read { from, remote_key: None, .. }) = self.open.get(&id) {
                // If this is lost, the owner only sends bytes that nobody wants.
                let _ = worker.send(from, Frame::Cancel(id).encode(), Payload::Owned(vec![]), None);
            }
            self.record_and_finish(id, Err(TransportError::Cancelled));
        }
    }

    pub(super) fn on_closed(&mut self, endpoint: EndpointId, error: &TransportError) {
        for id in self.ids_of(|read| read.from == endpoint) {
            self.record_and_finish(id, Err(error.clone()));
        }
    }

    pub(super) fn has_gets_in_flight(&self) -> bool {
        !self.batches.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    fn ids_of(&self, is_wanted: impl Fn(&Read) -> bool) -> Vec<u64> {
        self.open.values().filter(|read| is_wanted(read)).map(|read| read.id).collect()
    }

    fn served_by(&mut self, from: EndpointId, id: u64) -> Option<&mut Read> {
        self.open.get_mut(&id).filter(|read| read.from == from && read.remote_key.is_none())
    }

    /// Records the result of a step. Completes the read if it is over and no get is still in
    /// flight.
    fn record_and_finish(&mut self, id: u64, step: Result<(), TransportError>) {
        let Some(read) = self.open.get_mut(&id) else { return };
        read.failure = read.failure.take().or(step.err());
        let over =
            read.failure.is_some() || read.progress >= read.request.destination.extents().len();
        if over
            && read.batches_in_flight == 0
            && let Some(read) = self.open.remove(&id)
        {
            read.request.destination.finish(read.failure.map_or(Ok(()), Err));
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        // Leak the reads with gets in flight: UCX may still write to their blocks.
        self.open.drain().filter(|(_, read)| read.batches_in_flight > 0).for_each(std::mem::forget);
    }
}
