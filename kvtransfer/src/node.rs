//! What an engine embeds: a link that lends blocks and fetches them.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio_util::task::AbortOnDropHandle;

use crate::{
    Address, Adopted, Blocks, Digest, Fetch, Issuer, Layout, Ledger, Link, LinkConfig, Memory,
    MemoryKind, Pool, Record, RegisterError, Ticket, TransferError, TransportError, TransportKind,
    lease::{Lender, Reader},
};

/// What a reader demands before it hands blocks to its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verify {
    /// The lender's confirmation that it held the blocks throughout the read.
    Lease,
    /// That, and a match with the checksum that was taken when the blocks were lent.
    Checksum,
}

/// How a [`Node`] listens, lends and reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeConfig {
    /// The transport, and whom it may reach.
    pub link: LinkConfig,
    /// Where readers reach this node. By default, a free port on loopback.
    pub listen: SocketAddr,
    /// How long a lease waits for its claim, and then for each renewal: 10 ms to a day.
    pub lease_ttl: Duration,
    /// How long one read may take.
    pub read_timeout: Duration,
    /// Whether checksums are taken and demanded.
    pub verify: Verify,
    /// Whether each transfer's record is left with its lender, for a gateway to ask for.
    pub report_to_lender: bool,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            link: LinkConfig::default(),
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            lease_ttl: Duration::from_secs(30),
            read_timeout: Duration::from_secs(60),
            verify: Verify::Checksum,
            report_to_lender: false,
        }
    }
}

/// One engine's end of all its transfers. Dropping it ends its leases and connections.
pub struct Node {
    link: Link,
    address: Address,
    lender: Arc<Lender>,
    config: NodeConfig,
    _expiry: AbortOnDropHandle<()>,
}

impl Node {
    /// Starts the transport, and listens. It must be called inside a Tokio runtime.
    pub fn start(config: NodeConfig, ledger: &Ledger) -> Result<Self, TransportError> {
        let ttl = config.lease_ttl.clamp(Duration::from_millis(10), Duration::from_secs(86_400));
        let lender = Arc::new(Lender::new(ttl));
        let (link, address) =
            Link::for_blocks(&config.link, config.listen, lender.clone(), ledger)?;
        let expiring = Arc::clone(&lender);
        let expiry = tokio::spawn(async move { expiring.expire_forever().await });
        Ok(Self { link, address, lender, config, _expiry: AbortOnDropHandle::new(expiry) })
    }

    /// The transport in use.
    pub fn transport(&self) -> TransportKind {
        self.link.transport()
    }

    /// Registers a pool of `blocks` blocks, listed on the ledger under `owner`. Do it once, at start.
    pub fn pool(
        &self,
        owner: &str,
        block_size: usize,
        blocks: usize,
    ) -> Result<Pool, RegisterError> {
        let layout = Layout::packed(block_size, blocks);
        let region = self.link.register(layout.reach().ok_or(RegisterError::Shape)?, owner)?;
        Ok(Pool::new(region, layout, false))
    }

    /// Registers an engine's own KV cache, in place of a pool of ours. Do it once, at start.
    pub fn adopt(
        &self,
        owner: &str,
        memory: Memory,
        layout: Layout,
    ) -> Result<Adopted, RegisterError> {
        layout.reach().filter(|&reach| reach <= memory.len()).ok_or(RegisterError::Shape)?;
        if memory.kind() != MemoryKind::Host && self.config.verify == Verify::Checksum {
            return Err(RegisterError::DeviceChecksums);
        }
        Ok(Adopted(Pool::new(self.link.adopt(memory, owner)?, layout, true)))
    }

    /// Holds `blocks`, of a pool of this node, until a reader commits or the lease ends otherwise.
    ///
    /// The lease starts as this returns: if the future is dropped, there is none.
    pub async fn lend(&self, blocks: Blocks, tokens: u64, digest: Digest) -> Ticket {
        let ticket = self.issuer().promise(blocks.len() as u32, tokens, digest);
        self.honour(&ticket, blocks).await;
        Ticket { promised: false, ..ticket }
    }

    /// For an engine that makes its tickets in one process, and lends in another.
    pub fn issuer(&self) -> Issuer {
        self.lender.issuer(self.address.clone())
    }

    /// Lends `blocks` under a ticket of its [issuer](Self::issuer). If the ticket has been released
    /// meanwhile, they are given back at once.
    pub async fn honour(&self, ticket: &Ticket, blocks: Blocks) {
        let checksums = match self.config.verify {
            Verify::Checksum => Some(blocks.checksums(blocks.len()).await),
            Verify::Lease => None,
        };
        self.lender.offer(ticket, blocks, checksums);
    }

    /// Claims a lease, reads it into the first blocks of `destination`, and commits.
    ///
    /// `destination` is awaited after the claim, which is renewed meanwhile. Blocks come back only
    /// once the lender has confirmed that it held its own throughout. On failure, or if the future
    /// is dropped, the lease is released, and the destination returns to its pool as soon as
    /// nothing can write to it any more.
    pub async fn fetch(
        &self,
        fetch: Fetch<'_>,
        destination: impl Future<Output = Option<Blocks>>,
    ) -> (Result<Blocks, TransferError>, Record) {
        Reader::new(&self.link, &self.config, fetch).run(destination).await
    }

    /// As [`Self::fetch`], but a destination of fewer blocks gets the last ones of the range. So an
    /// engine can claim on arrival, and learn later how much of the prompt it has itself.
    pub async fn fetch_last(
        &self,
        fetch: Fetch<'_>,
        destination: impl Future<Output = Option<Blocks>>,
    ) -> (Result<Blocks, TransferError>, Record) {
        let mut reader = Reader::new(&self.link, &self.config, fetch);
        reader.takes_last = true;
        reader.run(destination).await
    }

    #[cfg(test)]
    pub(crate) fn service(&self) -> Arc<dyn crate::Service> {
        self.lender.clone()
    }

    /// The node's link, to [release](Link::release) a ticket that will not be fetched.
    pub fn link(&self) -> &Link {
        &self.link
    }
}
