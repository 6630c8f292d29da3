//! One conformance suite for every transport, and the tests that need a transport that misbehaves.

mod adopted;
mod checksums;
mod conformance;
mod control;
mod devices;
mod exit;
mod faults;
mod interleavings;
mod misbehaving;
mod rails;
mod shards;
mod shutdown;
mod simulation;
mod ucx;

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use crate::*;

const BLOCK: usize = 4096;
const POOL_BLOCKS: usize = 2048;
const TEST_TIMEOUT: Duration = Duration::from_secs(25);

macro_rules! for_each_transport {
    ($($case:ident),* $(,)?) => {
        mod quic {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $case() {
                super::$case(crate::TransportKind::Quic).await;
            })*
        }
        mod tcp {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $case() {
                super::$case(crate::TransportKind::Tcp).await;
            })*
        }
        mod ucx {
            $(#[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs UCX"]
            async fn $case() {
                super::$case(crate::TransportKind::Ucx).await;
            })*
        }
        mod rdma_vm_verbs {
            $(#[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs the RDMA VM"]
            async fn $case() {
                super::$case(crate::TransportKind::Verbs).await;
            })*
        }
    };
}
use for_each_transport;

/// On verbs, links take the VM's two devices in turn, so that packets cross its wire.
fn link_config(transport: TransportKind) -> LinkConfig {
    static LINKS: AtomicUsize = AtomicUsize::new(0);
    let rdma_device = Some(format!("rxe{}", LINKS.fetch_add(1, Relaxed) % 2));
    let mut config =
        LinkConfig { transport: Some(transport), rdma_device, ..LinkConfig::default() };
    // In the emulated VM, UCX takes seconds to make one connection.
    if transport == TransportKind::Ucx && crate::kernel::rdma_devices() > 0 {
        config.call_timeout = TEST_TIMEOUT;
    }
    config
}

/// A node with its own ledger and one pool.
struct TestNode {
    node: Node,
    pool: Pool,
    ledger: Ledger,
}

impl TestNode {
    fn new(transport: TransportKind) -> Self {
        Self::with(transport, |_| ())
    }

    fn with(transport: TransportKind, change: impl FnOnce(&mut NodeConfig)) -> Self {
        let mut config = NodeConfig { link: link_config(transport), ..NodeConfig::default() };
        change(&mut config);
        Self::start(config).unwrap()
    }

    fn start(config: NodeConfig) -> Result<Self, TransportError> {
        let ledger = Ledger::new(1 << 30);
        let node = Node::start(config, &ledger)?;
        Ok(Self { pool: node.pool("test", BLOCK, POOL_BLOCKS).unwrap(), node, ledger })
    }

    /// Starts a node on an address that another node has just stopped using.
    async fn when_port_is_free(transport: TransportKind, listen: SocketAddr) -> Self {
        let config = NodeConfig { link: link_config(transport), listen, ..NodeConfig::default() };
        eventually(async || Self::start(config.clone())).await
    }

    async fn until_it_can_fetch_from(&self, lender: &Self) {
        let fetch = async || self.fetch(&lender.lend(2, 9).await, 9).await;
        assert_holds(&eventually(fetch).await, 9, 0);
    }

    /// Blocks that are not neighbours, filled with a pattern that follows from `seed`.
    fn filled(&self, count: usize, seed: u8) -> Blocks {
        let mut rest = self.pool.try_allocate(count).unwrap();
        let mut blocks = rest.split_off(count);
        while !rest.is_empty() {
            blocks.append(rest.split_off(rest.len().saturating_sub(1 + blocks.len() % 3)));
        }
        for index in 0..count {
            blocks.block_mut(index).copy_from_slice(&pattern(seed, index));
        }
        blocks
    }

    async fn lend(&self, count: usize, seed: u8) -> Ticket {
        self.node.lend(self.filled(count, seed), 1, digest(seed)).await
    }

    async fn fetch(&self, ticket: &Ticket, seed: u8) -> Result<Blocks, TransferError> {
        let count = ticket.blocks as usize;
        self.node.fetch(whole(ticket, seed), async { Some(self.filled(count, 0xff)) }).await.0
    }

    async fn until(&self, what: &str, condition: impl Fn(Snapshot) -> bool) {
        until(&self.ledger, what, condition).await;
    }

    async fn until_idle(&self) {
        self.until("an idle ledger", |ledger| {
            let operations: u64 =
                ledger.regions.iter().map(|region| region.holders.operation).sum();
            (ledger.leases_open, ledger.blocks_in_use, operations) == (0, 0, 0)
        })
        .await;
    }
}

async fn eventually<T, E: std::fmt::Debug>(attempt: impl AsyncFn() -> Result<T, E>) -> T {
    let deadline = tokio::time::Instant::now() + TEST_TIMEOUT;
    loop {
        match attempt().await {
            Ok(outcome) => return outcome,
            Err(error) => assert!(tokio::time::Instant::now() < deadline, "still {error:?}"),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn until(ledger: &Ledger, what: &str, condition: impl Fn(Snapshot) -> bool) {
    let check = async || {
        condition(ledger.snapshot())
            .then_some(())
            .ok_or_else(|| ("waiting for", what, ledger.snapshot()))
    };
    eventually(check).await;
}

fn digest(seed: u8) -> Digest {
    Digest::of([[seed].as_slice()])
}

fn whole(ticket: &Ticket, seed: u8) -> Fetch<'_> {
    Fetch { request_id: "test", ticket, digest: digest(seed), blocks: 0..ticket.blocks }
}

/// Differs for each seed, block and 16-byte place in the block.
fn pattern(seed: u8, block: usize) -> Vec<u8> {
    let word = |place: u128| (place << 64 | (block as u128) << 8 | u128::from(seed)).to_le_bytes();
    (0..BLOCK as u128 / 16).map(word).collect::<Vec<_>>().into_flattened()
}

fn assert_holds(blocks: &Blocks, seed: u8, first: usize) {
    for index in 0..blocks.len() {
        assert!(blocks.block(index) == pattern(seed, first + index), "block {index} is wrong");
    }
}
