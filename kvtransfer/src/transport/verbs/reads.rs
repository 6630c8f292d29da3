//! The reads of one connection. They are posted round-robin, one chain at a time.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

use kvgate_rdma::{CHAIN_READS_MAX, QueuePairs};

use super::device_region;
use crate::{TransportError, transport::ReadRequest};

/// Small enough that even a short read spreads over several queue pairs.
const CHAIN_BYTES: usize = 512 << 10;
/// Keeps a 400 Gbps link busy for 160 µs, which covers the driver's wake-up. More would only make
/// a cancel slower.
const POSTED_BYTES_MAX: usize = 8 << 20;

struct Read {
    request: Box<ReadRequest>,
    remote_key: u32,
    posted: usize,
    /// Each chain's token and part of the stream, until it and all earlier ones have completed.
    chains: VecDeque<(u64, Range<usize>)>,
}

pub(super) struct Reads {
    rail: usize,
    open: HashMap<u64, Read>,
    /// The reads that have more to post.
    waiting: VecDeque<u64>,
    /// For each chain's token, the id of its read and its size.
    in_flight: HashMap<u64, (u64, usize)>,
    /// The bytes of the chains in flight.
    pub(super) posted_bytes: usize,
    next_id: u64,
}

impl Reads {
    pub(super) fn new(rail: usize) -> Self {
        Self {
            rail,
            open: HashMap::new(),
            waiting: VecDeque::new(),
            in_flight: HashMap::new(),
            posted_bytes: 0,
            next_id: 0,
        }
    }

    pub(super) fn start(&mut self, request: Box<ReadRequest>) {
        let Some(Ok(packed)) = request.key.for_rail(self.rail).map(<[u8; 4]>::try_from) else {
            return request.destination.finish(Err(TransportError::Malformed));
        };
        self.next_id += 1;
        let remote_key = u32::from_be_bytes(packed);
        self.open
            .insert(self.next_id, Read { request, remote_key, posted: 0, chains: VecDeque::new() });
        self.waiting.push_back(self.next_id);
    }

    /// Posts chains until the queue pairs are full. After an error, the connection must be closed.
    pub(super) fn post(&mut self, pairs: &mut QueuePairs) -> Result<(), TransportError> {
        while self.posted_bytes < POSTED_BYTES_MAX
            && pairs.has_room_for_a_chain()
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
            let region = device_region(destination.region(), self.rail)?;
            let len = chain.iter().map(|part| part.local.len()).sum();
            self.next_id += 1;
            let token = self.next_id;
            self.in_flight.insert(token, (id, len));
            self.posted_bytes += len;
            read.chains.push_back((token, read.posted..read.posted + len));
            read.posted += len;
            if read.posted < source.len() {
                self.waiting.push_back(id);
            }
            let posted = pairs.read(region, read.remote_key, &chain, token);
            posted.map_err(TransportError::connection)?;
        }
        Ok(())
    }

    #[allow(unsafe_code, reason = "only the driver knows when the device has finished writing")]
    pub(super) fn on_chain_done(&mut self, token: u64) {
        let Some((id, len)) = self.in_flight.remove(&token) else { return };
        self.posted_bytes -= len;
        let Some(read) = self.open.get_mut(&id) else { return };
        // Chains on different queue pairs complete in any order. They are reported in the stream's
        // order, so that another rail knows where to go on if this one fails.
        while let Some((_, part)) =
            read.chains.pop_front_if(|(token, _)| !self.in_flight.contains_key(token))
        {
            // SAFETY: the chain has completed, and no other chain covers its part.
            unsafe { read.request.destination.on_received_by_device(part) };
        }
        self.finish_if_done(id);
    }

    /// Completes a read if it is fully posted or cancelled, and none of its chains is in flight.
    fn finish_if_done(&mut self, id: u64) {
        let Some(Read { request, posted, chains, .. }) = self.open.get(&id) else { return };
        let is_whole = *posted == request.source.len();
        if chains.is_empty()
            && (is_whole || request.cancelled.is_cancelled())
            && let Some(read) = self.open.remove(&id)
        {
            let result = if is_whole { Ok(()) } else { Err(TransportError::Cancelled) };
            read.request.destination.finish(result);
        }
    }

    /// Fails every read. The queue pairs must already be destroyed.
    ///
    /// If the peer's device refused a chain, only that chain's read is to blame.
    pub(super) fn fail(&mut self, error: &TransportError, refused_chain: Option<u64>) {
        let refused_read = refused_chain.and_then(|token| self.in_flight.get(&token));
        for (id, read) in self.open.drain() {
            let is_refused = refused_read.is_some_and(|&(refused, _)| refused == id);
            let error = if is_refused { TransportError::Access } else { error.clone() };
            read.request.destination.finish(Err(error));
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        // Leak the reads with chains in flight: the device may still write to their blocks.
        self.open.drain().filter(|(_, read)| !read.chains.is_empty()).for_each(std::mem::forget);
    }
}
