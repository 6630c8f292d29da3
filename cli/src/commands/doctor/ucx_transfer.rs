//! Moves a block over UCX inside this process, since a library that loads may still not connect.

use std::time::Duration;

use anyhow::Context;
use kvtransfer::{Digest, Fetch, Ledger, Node, NodeConfig, TransportKind};
use tokio::time::timeout;

use super::Finding;

const SUBJECT: &str = "UCX on loopback";
const BLOCK_BYTES: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn finding() -> Finding {
    match timeout(TIMEOUT, transfer()).await.context("it took too long").flatten() {
        Ok(lane) => Finding::ok(SUBJECT, format!("a block moved on lane {lane}")),
        Err(error) => Finding::warn(
            SUBJECT,
            format!("a transfer failed: {error:#}"),
            "Engines and shims take UCX whenever it loads. Unset the UCX_* variables, name another \
             libucp in KVTRANSFER_UCX_LIBRARY, or give them --transport tcp.",
        ),
    }
}

/// Returns the lane.
async fn transfer() -> anyhow::Result<String> {
    let ledger = Ledger::new(1 << 20);
    let mut config = NodeConfig::default();
    config.link.transport = Some(TransportKind::Ucx);
    let lender = Node::start(config.clone(), &ledger)?;
    let reader = Node::start(config, &ledger)?;
    let source = lender.pool("lender", BLOCK_BYTES, 1)?;
    let destination = reader.pool("reader", BLOCK_BYTES, 1)?;
    let digest = Digest::of([b"doctor".as_slice()]);
    let mut blocks = source.allocate(1).await?;
    blocks.block_mut(0).fill(1);
    let ticket = lender.lend(blocks, 1, digest).await;
    let fetch = Fetch { request_id: "doctor", ticket: &ticket, digest, blocks: 0..1 };
    let (blocks, record) = reader.fetch(fetch, async { destination.allocate(1).await.ok() }).await;
    blocks?;
    Ok(record.lane)
}
