//! The reads of one queue pair. They take turns, a chain at a time.

use std::collections::{HashMap, VecDeque};

use kvgate_rdma::{CHAIN_READS_MAX, CHAINS_MAX, QueuePair};
use tokio_util::sync::CancellationToken;

use super::pinned;
use crate::{TransportError, extents::Extents, ledger::RegionKey, transport::Landing};

/// Short enough for a cancel to take hold soon, and for a call to get its turn.
const CHAIN_BYTES: usize = 2 << 20;

pub(super) struct Order {
    pub(super) key: RegionKey,
    pub(super) source: Extents,
    pub(super) landing: Landing,
    pub(super) cancelled: CancellationToken,
}

struct Read {
    order: Box<Order>,
    remote_key: u32,
    posted: usize,
    chains: usize,
}

#[derive(Default)]
pub(super) struct Reads {
    open: HashMap<u64, Read>,
    /// Those with more to post.
    waiting: VecDeque<u64>,
    /// Whose chains are under way, in the order in which they will complete.
    in_flight: VecDeque<u64>,
    next_id: u64,
}

impl Reads {
    pub(super) fn start(&mut self, order: Box<Order>) {
        let Ok(packed) = <[u8; 4]>::try_from(&order.key.packed[..]) else {
            return order.landing.finish(Err(TransportError::Malformed));
        };
        self.next_id += 1;
        let read = Read { order, remote_key: u32::from_be_bytes(packed), posted: 0, chains: 0 };
        self.open.insert(self.next_id, read);
        self.waiting.push_back(self.next_id);
    }

    /// Fills the queue pair. An error is the end of the connection.
    pub(super) fn post(&mut self, pair: &mut QueuePair) -> Result<(), TransportError> {
        while self.in_flight.len() < CHAINS_MAX
            && let Some(id) = self.waiting.pop_front()
        {
            let Some(read) = self.open.get_mut(&id) else { continue };
            let Order { key, source, landing, cancelled } = &*read.order;
            if cancelled.is_cancelled() || read.posted == source.len() {
                self.settle(id);
                continue;
            }
            let chain: Vec<_> = source
                .copies_to(landing.extents(), read.posted..read.posted + CHAIN_BYTES)
                .map(|(from, local)| kvgate_rdma::Read { remote_address: key.at(from), local })
                .take(CHAIN_READS_MAX)
                .collect();
            let region = pinned(landing.region())?;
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
            self.settle(id);
        }
    }

    /// Ends a read if it is whole or cancelled, and the device has let go of its blocks.
    fn settle(&mut self, id: u64) {
        let Some(Read { order, posted, chains: 0, .. }) = self.open.get(&id) else { return };
        let is_whole = *posted == order.source.len();
        if (is_whole || order.cancelled.is_cancelled())
            && let Some(read) = self.open.remove(&id)
        {
            read.order.landing.finish(is_whole.then_some(()).ok_or(TransportError::Cancelled));
        }
    }

    /// Fails them all. The queue pair must be destroyed by now.
    pub(super) fn fail(&mut self, why: &TransportError) {
        for (id, read) in self.open.drain() {
            // Only the oldest chain can have been refused: the others were flushed after it.
            let is_bystander =
                matches!(why, TransportError::Access) && self.in_flight.front() != Some(&id);
            let error = if is_bystander { TransportError::closed() } else { why.clone() };
            read.order.landing.finish(Err(error));
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        // These never completed, so their blocks must never be used again.
        self.open.drain().filter(|(_, read)| read.chains > 0).for_each(std::mem::forget);
    }
}
