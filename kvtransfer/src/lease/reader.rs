//! The reader's side of a lease: claim, read, commit.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::{
    Digest, Record, Refusal, Ticket,
    ticket::Token,
    wire::{self, Action, Answer, Grant, Request},
};
use crate::{
    Blocks, Link, NodeConfig, TransportError, Verify,
    transport::{self, Connection},
};

/// Each request of the protocol can be repeated, so one whose answer is lost is sent again.
const CALL_ATTEMPTS: u32 = 2;

/// What a reader wants from a lease.
#[derive(Clone, Debug)]
pub struct Fetch<'a> {
    /// Names the transfer in its [`Record`].
    pub request_id: &'a str,
    /// From the lender.
    pub ticket: &'a Ticket,
    /// The reader's own digest of what the blocks must hold.
    pub digest: Digest,
    /// Which of the lent blocks to read. An empty range only releases the lease.
    pub blocks: Range<u32>,
}

/// Why no blocks came of a transfer. The reader should compute them itself, or fail.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The ticket is of a protocol version that this build does not speak.
    #[error("the ticket has version {0}, and this reader speaks {ours}", ours = wire::VERSION)]
    Version(u8),
    /// The lent blocks are not those of this request.
    #[error("the ticket is for another prompt, model or layout")]
    Mismatch,
    /// The lender said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The lender could not be reached, or stopped answering.
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The destination gave too few blocks, or none.
    #[error("there are no blocks to read into")]
    NoRoom,
    /// The bytes that arrived are not those that were lent.
    #[error("the blocks failed their checksum")]
    Checksum,
    /// The reader demands a checksum, and the lender takes none.
    #[error("the lender takes no checksums, and this reader demands them")]
    NoChecksum,
}

impl TransferError {
    /// A word from a closed set, for metrics and logs.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Version(_) => "version",
            Self::Mismatch | Self::Refused(Refusal::Mismatch) => "mismatch",
            Self::Refused(Refusal::Expired) => "expired",
            Self::Refused(_) => "refused",
            Self::Transport(TransportError::TimedOut) => "timeout",
            Self::Transport(_) => "transport",
            Self::NoRoom => "no_room",
            Self::Checksum | Self::NoChecksum => "checksum",
        }
    }
}

/// One transfer. On drop it publishes its record, and releases a lease that it did not commit.
pub(crate) struct Reader<'a> {
    link: &'a Link,
    config: &'a NodeConfig,
    fetch: Fetch<'a>,
    claimant: Token,
    committed: bool,
    record: Record,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(link: &'a Link, config: &'a NodeConfig, fetch: Fetch<'a>) -> Self {
        let record = Record {
            request_id: fetch.request_id.to_owned(),
            peer: fetch.ticket.address.socket(),
            transport: link.transport(),
            lane: "none".into(),
            blocks: 0,
            bytes: 0,
            claim: Duration::ZERO,
            wait: Duration::ZERO,
            read: Duration::ZERO,
            commit: Duration::ZERO,
            outcome: "cancelled",
        };
        Self { link, config, fetch, claimant: Token::random(), committed: false, record }
    }

    pub(crate) async fn run(
        mut self,
        destination: impl Future<Output = Option<Blocks>>,
    ) -> (Result<Blocks, TransferError>, Record) {
        let outcome = self.transfer(destination).await;
        self.record.outcome = outcome.as_ref().map_or_else(TransferError::label, |_| Record::OK);
        if outcome.is_ok() {
            self.link.ledger().count_bytes_read(self.record.bytes);
        }
        (outcome, self.record.clone())
    }

    async fn transfer(
        &mut self,
        destination: impl Future<Output = Option<Blocks>>,
    ) -> Result<Blocks, TransferError> {
        let (ticket, claimant) = (self.fetch.ticket, self.claimant);
        if ticket.version != wire::VERSION {
            return Err(TransferError::Version(ticket.version));
        }
        if ticket.digest != self.fetch.digest || self.fetch.blocks.end > ticket.blocks {
            return Err(TransferError::Mismatch);
        }
        if self.fetch.blocks.is_empty() {
            return destination.await.ok_or(TransferError::NoRoom);
        }

        let mut clock = Instant::now();
        let connection = self.link.connection(&ticket.address).await?;
        let grant = self.claim(&*connection).await?;
        self.record.claim = lap(&mut clock);

        let renewal = Duration::from_millis(grant.ttl_ms / 3).max(Duration::from_millis(1));
        let (checksum, count) = (grant.checksum, self.fetch.blocks.len());
        let link = self.link;
        let blocks = tokio::select! {
            blocks = self.read(&connection, grant, destination, &mut clock) => blocks?,
            error = keep_renewed(link, &*connection, ticket, claimant, renewal) => return Err(error),
        };

        // The commit goes first, so that the lender's blocks are free while the checksum runs.
        ask(self.link, &*connection, ticket, Action::Commit { claimant }).await?;
        self.committed = true;
        if self.config.verify == Verify::Checksum
            && checksum != Some(wire::combine(&blocks.checksums(count).await))
        {
            return Err(TransferError::Checksum);
        }
        self.record.commit = lap(&mut clock);
        Ok(blocks)
    }

    async fn claim(&mut self, connection: &dyn Connection) -> Result<Grant, TransferError> {
        let Fetch { ticket, digest, ref blocks, .. } = self.fetch;
        let claim = Action::Claim { claimant: self.claimant, digest, blocks: blocks.clone() };
        let grant =
            ask(self.link, connection, ticket, claim).await?.ok_or(TransportError::Malformed)?;
        if Some(grant.extents.len()) != grant.block_size.checked_mul(blocks.len())
            || !grant.extents.fits(grant.key.len)
        {
            return Err(TransportError::Malformed.into());
        }
        if self.config.verify == Verify::Checksum && grant.checksum.is_none() {
            return Err(TransferError::NoChecksum);
        }
        self.record.lane = connection.lane();
        self.record.blocks = blocks.len() as u64;
        self.record.bytes = grant.extents.len() as u64;
        Ok(grant)
    }

    async fn read(
        &mut self,
        connection: &Arc<dyn Connection>,
        grant: Grant,
        destination: impl Future<Output = Option<Blocks>>,
        clock: &mut Instant,
    ) -> Result<Blocks, TransferError> {
        let count = self.fetch.blocks.len();
        let blocks = destination.await.filter(|blocks| blocks.len() >= count);
        self.record.wait = lap(clock);
        let blocks = blocks.ok_or(TransferError::NoRoom)?;
        if blocks.block_size() != grant.block_size {
            return Err(TransferError::Mismatch);
        }
        let read = transport::read(connection, grant.key, grant.extents, blocks, count);
        let blocks = timeout(self.config.read_timeout, read).await;
        self.record.read = lap(clock);
        Ok(blocks.map_err(TransportError::from)??)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.record.publish();
        if !self.committed {
            let (link, ticket) = (self.link.clone(), self.fetch.ticket.clone());
            let claimant = Some(self.claimant);
            // If this is lost, the lease expires.
            self.link.spawn(async move { drop(release(&link, &ticket, claimant).await) });
        }
    }
}

pub(crate) async fn release(
    link: &Link,
    ticket: &Ticket,
    claimant: Option<Token>,
) -> Result<(), TransferError> {
    let connection = link.connection(&ticket.address).await?;
    ask(link, &*connection, ticket, Action::Release { claimant }).await.map(drop)
}

/// Ends only when the lease is lost.
async fn keep_renewed(
    link: &Link,
    connection: &dyn Connection,
    ticket: &Ticket,
    claimant: Token,
    interval: Duration,
) -> TransferError {
    loop {
        sleep(interval).await;
        if let Err(error) = ask(link, connection, ticket, Action::Renew { claimant }).await {
            return error;
        }
    }
}

async fn ask(
    link: &Link,
    connection: &dyn Connection,
    ticket: &Ticket,
    action: Action,
) -> Result<Option<Grant>, TransferError> {
    let request =
        wire::encode(&Request { incarnation: ticket.incarnation, lease: ticket.lease, action });
    for _ in 0..CALL_ATTEMPTS {
        if let Ok(reply) = timeout(link.call_timeout(), connection.call(request.clone())).await {
            return Ok(wire::decode::<Answer>(&reply?).ok_or(TransportError::Malformed)??);
        }
    }
    Err(TransportError::TimedOut.into())
}

fn lap(clock: &mut Instant) -> Duration {
    let start = std::mem::replace(clock, Instant::now());
    *clock - start
}
