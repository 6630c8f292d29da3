//! The reads of one queue pair. They are posted round-robin, one chain at a time.

use std::collections::{HashMap, VecDeque};

use kvgate_rdma::{CHAIN_READS_MAX, CHAINS_MAX, QueuePair};
use tokio_util::sync::CancellationToken;

use super::device_region;
use crate::{TransportError, extents::Extents, ledger::RegionKey, transport::Destination};

/// The size of a chain: small enough that a cancel takes effect soon and calls are not held up.
const CHAIN_BYTES: usize = 2 << 20;

pub(super) struct ReadRequest {
    pub(super) key: RegionKey,
    pub(super) source: Extents,
    pub(super) destination: Destination,
    pub(super) cancelled: CancellationToken,
}

struct Read {
    request: Box<ReadRequest>,
    remote_key: u32,
    posted: usize,
    chains: usize,
}

#[derive(Default)]
pub(super) struct Reads {
    open: HashMap<u64, Read>,
    /// The reads that have more to post.
    waiting: VecDeque<u64>,
    /// The read of each chain in flight, in the order in which the chains will complete.
    in_flight: VecDeque<u64>,
    next_id: u64,
}

impl Reads {
    pub(super) fn start(&mut self, request: Box<ReadRequest>) {
        let Ok(packed) = <[u8; 4]>::try_from(&request.key.packed[..]) else {
            return request.destination.finish(Err(TransportError::Malformed));
        };
        self.next_id += 1;
        let read = Read { request, remote_key: u32::from_be_bytes(packed), posted: 0, chains: 0 };
        self.open.insert(self.next_id, read);
        self.waiting.push_back(self.next_id);
    }

    /// Posts chains until the queue pair is full. After an error, the connection must be closed.
    pub(super) fn post(&mut self, pair: &mut QueuePair) -> Result<(), TransportError> {
        while self.in_flight.len() < CHAINS_MAX
            && let Some(id) = self.waiting.pop_front()
        {
            let Some(read) = self.open.get_mut(&id) else { continue };
            let ReadRequest { key, source, destination, cancelled } = &*read.request;
            if cancelled.is_cancelled() || read.posted == source.len() {
                self.finish_if_done(id);
                continue;
            }
            let chain: Vec<_> = source
                .copies_to(destination.extents(), read.posted..read.posted + CHAIN_BYTES)
                .map(|(from, local)| kvgate_rdma::Read { remote_address: key.at(from), local })
                .take(CHAIN_READS_MAX)
                .collect();
            let region = device_region(destination.region())?;
            read.posted += chain.iter().map(|part| part.local.len()).sum::<usize>();
            read.chains += 1;
            self.in_flight.push_back(id);
            if read.posted < source.len() {
                self.waiting.push_back(id);
            }
            pair.read(region, read.remote_key, &chain).map_err(TransportError::connection)?;
        }
        Ok(())
    }

    pub(super) fn on_chain_done(&mut self) {
        if let Some(id) = self.in_flight.pop_front() {
            self.open.entry(id).and_modify(|read| read.chains -= 1);
            self.finish_if_done(id);
        }
    }

    /// Completes a read if it is fully posted or cancelled, and none of its chains is in flight.
    fn finish_if_done(&mut self, id: u64) {
        let Some(Read { request, posted, chains: 0, .. }) = self.open.get(&id) else { return };
        let is_whole = *posted == request.source.len();
        if (is_whole || request.cancelled.is_cancelled())
            && let Some(read) = self.open.remove(&id)
        {
            read.request
                .destination
                .finish(is_whole.then_some(()).ok_or(TransportError::Cancelled));
        }
    }

    /// Fails every read. The queue pair must already be destroyed.
    pub(super) fn fail(&mut self, error: &TransportError) {
        for (id, read) in self.open.drain() {
            // Only the oldest chain can have been refused: the others were flushed after it.
            let was_flushed =
                matches!(error, TransportError::Access) && self.in_flight.front() != Some(&id);
            let error = if was_flushed { TransportError::closed() } else { error.clone() };
            read.request.destination.finish(Err(error));
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        // Leak the reads with chains in flight: the device may still write to their blocks.
        self.open.drain().filter(|(_, read)| read.chains > 0).for_each(std::mem::forget);
    }
}
