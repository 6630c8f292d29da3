//! Lends and reads host memory on kvtransfer's own transports.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kvtransfer::{
    Adopted, Blocks, Digest, Fetch, Layout, Ledger, Memory, MemoryKind, Node, NodeConfig,
    PeerResource, Pool, Ticket, TransferError,
};
use memmap2::MmapMut;
use rustix::time::ClockId;
use tokio::{
    task::block_in_place,
    time::{sleep, timeout},
};

use super::{contents, host::cpu_time};
use crate::fabric::{
    flow::{Failure, Round},
    orders::{BenchError, Leaks, Lent, Setup},
    workload::Workload,
};

/// Longer than a transport takes to drop a silent peer.
const PEER_TIMEOUT: Duration = Duration::from_secs(14);
/// Filling or checking this much takes about a millisecond.
const INLINE_BYTES_MAX: usize = 8 << 20;

pub(super) struct Native {
    workload: Workload,
    config: NodeConfig,
    reader: Reader,
    lent: Option<Adopted>,
}

/// A node, with the blocks that it reads into.
struct Reader {
    node: Node,
    destinations: Pool,
    ledger: Ledger,
}

impl Reader {
    fn start(config: &NodeConfig, workload: &Workload, blocks: usize) -> Result<Self, BenchError> {
        // The lent pool and the destinations take one pool's size each, at most.
        let ledger = Ledger::new((workload.pool_bytes as u64).saturating_mul(3));
        let node = Node::start(config.clone(), &ledger)?;
        let destinations = node.pool("bench-reader", workload.shape.block_size, blocks.max(1))?;
        Ok(Self { node, destinations, ledger })
    }

    /// The blocks, and the lane that carried them.
    async fn fetch(
        &self,
        ticket: &Ticket,
        into: Blocks,
    ) -> Result<(Blocks, String), TransferError> {
        let blocks = 0..into.len() as u32;
        let fetch = Fetch { request_id: "bench", ticket, digest: Digest::of([]), blocks };
        let (received, record) = self.node.fetch(fetch, async { Some(into) }).await;
        Ok((received?, record.lane))
    }
}

impl Native {
    /// It blocks while it fills the pool. `slots` is how many rounds can run at once.
    pub(super) fn start(
        config: NodeConfig,
        setup: &Setup,
        slots: usize,
        salt: u32,
    ) -> Result<Self, BenchError> {
        let workload = setup.workload;
        let reader = Reader::start(&config, &workload, slots * workload.shape.round_blocks())?;
        let lent = setup.lends.then(|| filled_pool(&reader.node, &workload, salt)).transpose()?;
        Ok(Self { workload, config, reader, lent })
    }

    pub(super) async fn lend(&self, transfers: &[Vec<u32>]) -> Result<Vec<Ticket>, BenchError> {
        let pool = self.lent.as_ref().ok_or(BenchError::Refused("this agent only reads"))?;
        let mut tickets = Vec::new();
        for ids in transfers {
            let blocks = pool.blocks(ids, ()).ok_or(BenchError::Mismatch)?;
            tickets.push(self.reader.node.lend(blocks, 0, Digest::of([])).await);
        }
        Ok(tickets)
    }

    /// Runs one round. Awaiting `lend` asks the lender for the tickets of `transfers`.
    pub(super) async fn round(
        &self,
        transfers: &[Vec<u32>],
        lend: impl Future<Output = Result<Lent, BenchError>>,
    ) -> Result<Round, BenchError> {
        let Self { workload, config, .. } = self;
        let short_lived = || (0..workload.churn).map(|_| Reader::start(config, workload, 1));
        let mut round = Round::default();
        let short_lived =
            round.aside(workload.churn > 0, || short_lived().collect::<Result<Vec<_>, _>>())?;
        let timed = std::iter::repeat_n(&self.reader, workload.shape.concurrency);
        let readers: Vec<_> = timed.chain(&short_lived).collect();
        let mut destinations = Vec::new();
        for (reader, ids) in readers.iter().zip(transfers) {
            // A read that was given up keeps its blocks until it cannot write to them.
            let free = timeout(config.read_timeout, reader.destinations.allocate(ids.len())).await;
            let Ok(Ok(blocks)) = free else {
                return Ok(Round::failed("no_room", TransferError::NoRoom));
            };
            destinations.push(blocks);
        }
        let is_large = workload.shape.round_bytes() > INLINE_BYTES_MAX;
        round.aside(is_large, || {
            for blocks in &mut destinations {
                (0..blocks.len()).for_each(|index| blocks.block_mut(index).fill(0xff));
            }
        });

        let start = Instant::now();
        let Lent { salt, tickets } = lend.await?;
        let tickets: Vec<Ticket> = serde_json::from_value(tickets)?;
        if tickets.len() != transfers.len() {
            return Err(BenchError::Mismatch);
        }
        let mut fetches = Vec::new();
        for ((reader, ticket), into) in readers.iter().zip(&tickets).zip(destinations) {
            fetches.push(async move { (reader.fetch(ticket, into).await, start.elapsed()) });
        }
        for (index, (outcome, latency)) in join_all(fetches).await.into_iter().enumerate() {
            match outcome {
                Ok((received, lane)) => {
                    let wrong = |(at, &id)| contents::wrong_bytes(received.block(at), salt, id);
                    let blocks = transfers[index].iter().enumerate();
                    round.wrong_bytes += round.aside(is_large, || blocks.map(wrong).sum::<u64>());
                    if index < workload.shape.concurrency {
                        round.latencies.push(latency.as_secs_f64());
                        round.lane = lane;
                    }
                }
                Err(error) => {
                    let (cause, message) = (error.label().into(), error.to_string());
                    round.failures.push(Failure { cause, message });
                }
            }
        }
        Ok(round)
    }

    /// What is held beyond the pools and `endpoints` endpoints, once failed transfers have had the
    /// time to end.
    pub(super) async fn settle(&self, endpoints: usize) -> Leaks {
        until_none(self.config.lease_ttl, || {
            let ledger = self.reader.ledger.snapshot();
            let open = ledger.peers.iter().filter(|peer| peer.resource == PeerResource::Endpoint);
            [
                ("leases", ledger.leases_open),
                ("blocks", ledger.blocks_in_use),
                ("endpoints", open.count().saturating_sub(endpoints) as u64),
            ]
        })
        .await
    }

    /// Stops the node, and returns what it leaves on its ledger.
    pub(super) async fn stop(self) -> Leaks {
        let (ledger, lease_ttl) = (self.reader.ledger.clone(), self.config.lease_ttl);
        drop(self);
        until_none(lease_ttl, || {
            let ledger = ledger.snapshot();
            [
                ("registered_bytes", ledger.registered_bytes),
                ("quarantined_bytes", ledger.quarantined_bytes),
                ("peers", ledger.peers.len() as u64),
            ]
        })
        .await
    }
}

/// Nothing writes to this pool once it is filled, so any number of leases can share its blocks.
#[allow(unsafe_code, reason = "the node adopts memory that is mapped here")]
fn filled_pool(node: &Node, workload: &Workload, salt: u32) -> Result<Adopted, BenchError> {
    let (block_size, blocks) = (workload.shape.block_size, workload.pool_blocks());
    let mut mapping = MmapMut::map_anon(block_size * blocks)?;
    contents::fill(&mut mapping, salt);
    let span = std::ptr::from_mut(&mut mapping[..]);
    // SAFETY: the mapping owns the span and never moves it, and no reference into it is made again.
    let memory = unsafe { Memory::foreign(span, MemoryKind::Host, mapping) };
    Ok(node.adopt("bench-lender", memory, Layout::packed(block_size, blocks))?)
}

impl Round {
    /// Runs setup or checking, and records its CPU time apart from the transport's. Long work uses
    /// `block_in_place`, so that other tasks keep running. Short work runs inline, since handing
    /// the tasks to another thread would disturb the timed window.
    fn aside<T>(&mut self, is_long: bool, work: impl FnOnce() -> T) -> T {
        let before = cpu_time(ClockId::ThreadCPUTime);
        let result = if is_long { block_in_place(work) } else { work() };
        self.checking_cpu += cpu_time(ClockId::ThreadCPUTime).saturating_sub(before).as_secs_f64();
        result
    }
}

async fn until_none(lease_ttl: Duration, held: impl Fn() -> [(&'static str, u64); 3]) -> Leaks {
    let start = Instant::now();
    loop {
        let leaks = held().into_iter().filter(|&(_, count)| count > 0);
        let leaks: Leaks = leaks.map(|(kind, count)| (kind.into(), count)).collect();
        if leaks.is_empty() || start.elapsed() > PEER_TIMEOUT.saturating_add(lease_ttl) {
            return leaks;
        }
        sleep(Duration::from_millis(20)).await;
    }
}
