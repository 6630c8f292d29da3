//! The reader's side of a lease: claim, read, commit.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;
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
/// Between the claims of a lease that is promised, and not yet there.
const EARLY_PAUSE_FIRST: Duration = Duration::from_millis(1);
const EARLY_PAUSE_MAX: Duration = Duration::from_millis(16);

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
    /// Whether a destination of fewer blocks gets the last of the range.
    pub(crate) takes_last: bool,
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
        Self {
            link,
            config,
            fetch,
            claimant: Token::random(),
            takes_last: false,
            committed: false,
            record,
        }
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
        let link = self.link;
        let (blocks, checksum) = tokio::select! {
            read = self.read(&connection, grant, destination, &mut clock) => read?,
            error = keep_renewed(link, &*connection, ticket, claimant, renewal) => return Err(error),
        };

        // The commit goes first, so that the lender's blocks are free while the checksum runs.
        ask::<Grant>(link, &*connection, ticket, Action::Commit { claimant }).await?;
        self.committed = true;
        if self.config.verify == Verify::Checksum
            && checksum != Some(wire::combine(&blocks.checksums(self.fetch.blocks.len()).await))
        {
            return Err(TransferError::Checksum);
        }
        self.record.commit = lap(&mut clock);
        Ok(blocks)
    }

    async fn claim(&mut self, connection: &dyn Connection) -> Result<Grant, TransferError> {
        let Fetch { ticket, digest, ref blocks, .. } = self.fetch;
        let (start, mut pause) = (tokio::time::Instant::now(), EARLY_PAUSE_FIRST);
        let patience = ticket.time_to_live().min(self.config.read_timeout);
        let grant: Grant = loop {
            let claim = Action::Claim { claimant: self.claimant, digest, blocks: blocks.clone() };
            match ask(self.link, connection, ticket, claim).await {
                Err(TransferError::Refused(Refusal::Unknown))
                    if ticket.promised && start.elapsed() < patience => {}
                answer => break answer?.ok_or(TransportError::Malformed)?,
            }
            sleep(pause).await;
            pause = EARLY_PAUSE_MAX.min(pause * 2);
        };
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

    /// The blocks, and the checksum that they should have.
    async fn read(
        &mut self,
        connection: &Arc<dyn Connection>,
        mut grant: Grant,
        destination: impl Future<Output = Option<Blocks>>,
        clock: &mut Instant,
    ) -> Result<(Blocks, Option<u64>), TransferError> {
        let blocks = destination.await.filter(|blocks| !blocks.is_empty());
        self.record.wait = lap(clock);
        let blocks = blocks.ok_or(TransferError::NoRoom)?;
        if blocks.len() < self.fetch.blocks.len() {
            if !self.takes_last {
                return Err(TransferError::NoRoom);
            }
            self.fetch.blocks.start = self.fetch.blocks.end - blocks.len() as u32;
            grant = self.claim(&**connection).await?;
        }
        if (blocks.block_size(), blocks.planes()) != (grant.block_size, grant.extents.planes()) {
            return Err(TransferError::Mismatch);
        }
        let count = self.fetch.blocks.len();
        let read = transport::read(connection, grant.key, grant.extents, blocks, count);
        let blocks = timeout(self.config.read_timeout, read).await;
        self.record.read = lap(clock);
        Ok((blocks.map_err(TransportError::from)??, grant.checksum))
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.record.publish();
        let (claimant, committed) = (Some(self.claimant), self.committed);
        let record = self.config.report_to_lender.then(|| self.record.to_string());
        if committed && record.is_none() {
            return;
        }
        let (link, ticket) = (self.link.clone(), self.fetch.ticket.clone());
        self.link.spawn(async move {
            // If this is lost, the lease expires.
            if !committed {
                let _ = release(&link, &ticket, claimant).await;
            }
            if let Some(record) = record {
                let _ = ask_lender::<Grant>(&link, &ticket, Action::Report { record }).await;
            }
        });
    }
}

pub(crate) async fn release(
    link: &Link,
    ticket: &Ticket,
    claimant: Option<Token>,
) -> Result<(), TransferError> {
    ask_lender::<Grant>(link, ticket, Action::Release { claimant }).await.map(drop)
}

pub(crate) async fn record_of(
    link: &Link,
    ticket: &Ticket,
) -> Result<Option<String>, TransferError> {
    ask_lender(link, ticket, Action::Inquire).await
}

async fn ask_lender<T: DeserializeOwned>(
    link: &Link,
    ticket: &Ticket,
    action: Action,
) -> Result<Option<T>, TransferError> {
    ask(link, &*link.connection(&ticket.address).await?, ticket, action).await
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
        if let Err(error) = ask::<Grant>(link, connection, ticket, Action::Renew { claimant }).await
        {
            return error;
        }
    }
}

async fn ask<T: DeserializeOwned>(
    link: &Link,
    connection: &dyn Connection,
    ticket: &Ticket,
    action: Action,
) -> Result<Option<T>, TransferError> {
    let request =
        wire::encode(&Request { incarnation: ticket.incarnation, lease: ticket.lease, action });
    for _ in 0..CALL_ATTEMPTS {
        if let Ok(reply) = timeout(link.call_timeout(), connection.call(request.clone())).await {
            return Ok(wire::decode::<Answer<T>>(&reply?).ok_or(TransportError::Malformed)??);
        }
    }
    Err(TransportError::TimedOut.into())
}

fn lap(clock: &mut Instant) -> Duration {
    let start = std::mem::replace(clock, Instant::now());
    *clock - start
}
