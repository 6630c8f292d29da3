//! The reader's side of a lease: claim, read, commit.

use std::{
    ops::Range,
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::{
    Digest, Record, Refusal, Ticket, TransferError,
    ids::SecretId,
    remote::{Answer, Remote},
    wire::{self, Action, Checksum, Expected, Grant, Share, Taken},
};
use crate::{
    Blocks, Link, MemoryKind, NodeConfig, TransportError, Verify, checksum::ReaderChecksum,
    transport,
};

/// The back-off between claims, when the ticket was issued before its blocks were lent.
const CLAIM_BACKOFF_FIRST: Duration = Duration::from_millis(1);
const CLAIM_BACKOFF_MAX: Duration = Duration::from_millis(16);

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

/// How far a reader has come with its lease.
#[derive(Clone, Copy, PartialEq)]
enum LeaseState {
    Open,
    /// The blocks came in a reply, which also confirms them. The commit only lets the lender drop
    /// its copy of that reply.
    Taken,
    Committed,
}

/// One transfer. On drop it publishes its record, and releases a lease that it did not commit.
pub(crate) struct Reader<'a> {
    link: &'a Link,
    config: &'a NodeConfig,
    fetch: Fetch<'a>,
    claimant: SecretId,
    /// Whether a destination with too few blocks receives the last blocks of the range.
    pub(crate) accepts_suffix: bool,
    /// Set if the ticket is of a share, which has to be opened first.
    share: Option<Share>,
    lease: LeaseState,
    phase_start: Instant,
    record: Record,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(link: &'a Link, config: &'a NodeConfig, fetch: Fetch<'a>) -> Self {
        let record = Record::new(fetch.request_id, Some(&fetch.ticket.address), link.transport());
        Self {
            link,
            config,
            fetch,
            claimant: SecretId::random(),
            accepts_suffix: false,
            share: None,
            lease: LeaseState::Open,
            phase_start: Instant::now(),
            record,
        }
    }

    pub(crate) fn of_share(mut self, share: Share) -> Self {
        self.share = Some(share);
        self.accepts_suffix = true;
        self
    }

    /// Releases the lease, and leaves a record with this outcome.
    pub(crate) fn end_unread(mut self, outcome: &'static str) {
        self.record.outcome = outcome;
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
        let ticket = self.fetch.ticket;
        let claimant = self.claimant;
        ticket.check_version().map_err(TransferError::Version)?;
        if ticket.digest != self.fetch.digest || self.fetch.blocks.end > ticket.blocks {
            return Err(TransferError::Mismatch);
        }
        if self.fetch.blocks.is_empty() {
            return destination.await.ok_or(TransferError::NoRoom);
        }

        self.phase_start = Instant::now();
        let lender = Remote::connect(self.link, ticket).await?;
        if let Some(share) = &self.share {
            let open = || lender.call(Action::OpenShare(share.clone()));
            self.fetch.blocks = 0..self.once_lent(open).await?;
        }
        let (blocks, grant) = self.wait_for_room(&lender, destination).await?;
        if let Some(taken) = self.take(&lender, &blocks).await? {
            return self.copy_in(taken, blocks).await;
        }
        let grant = match grant {
            Some(grant) => grant,
            None => self.claim(&lender).await?,
        };
        let renewing = lender.keep_renewed(claimant, grant.ttl_ms);
        let (blocks, is_intact) = tokio::select! {
            biased;
            read = self.read(&lender, grant, blocks) => read?,
            error = renewing => return Err(error),
        };

        // The commit goes first: if the lease has ended, that is why the checksums differ.
        lender.call::<Grant>(Action::Commit { claimant }).await?;
        self.lease = LeaseState::Committed;
        if !is_intact {
            return Err(TransferError::Checksum);
        }
        self.record.commit = end_phase(&mut self.phase_start);
        Ok(blocks)
    }

    /// Waits for the destination, and narrows the range to fit it. If the destination is not ready,
    /// the lease is claimed first, and that grant is returned unless the range has changed.
    async fn wait_for_room(
        &mut self,
        lender: &Remote<'_>,
        destination: impl Future<Output = Option<Blocks>>,
    ) -> Result<(Blocks, Option<Grant>), TransferError> {
        let mut destination = pin!(destination);
        let (blocks, mut grant) = match destination.as_mut().now_or_never() {
            Some(blocks) => (blocks, None),
            None => {
                let grant = self.claim(lender).await?;
                let blocks = tokio::select! {
                    blocks = destination => blocks,
                    error = lender.keep_renewed(self.claimant, grant.ttl_ms) => return Err(error),
                };
                self.record.wait = end_phase(&mut self.phase_start);
                (blocks, Some(grant))
            }
        };
        let blocks = blocks.filter(|blocks| !blocks.is_empty()).ok_or(TransferError::NoRoom)?;
        // Both sides' blocks end with the prompt, so spare ones would shift every token.
        if self.share.is_some() && blocks.len() > self.fetch.blocks.len() {
            return Err(TransferError::Mismatch);
        }
        if blocks.len() < self.fetch.blocks.len() {
            if !self.accepts_suffix {
                return Err(TransferError::NoRoom);
            }
            self.fetch.blocks.start = self.fetch.blocks.end - blocks.len() as u32;
            grant = None;
        }
        Ok((blocks, grant))
    }

    /// Asks for a small range in one round trip. `None` if it has to be claimed and read.
    async fn take(&mut self, lender: &Remote<'_>, into: &Blocks) -> Answer<Taken> {
        let Fetch { ticket, digest, ref blocks, .. } = self.fetch;
        let key = into.region().key();
        let len = blocks.len() * into.block_size();
        if len > wire::TAKE_BYTES_MAX
            || ticket.revision < wire::REVISION_WITH_TAKE
            || key.kind != MemoryKind::Host
            || !lender.connection.calls_can_carry_blocks()
        {
            return Ok(None);
        }
        let has_checksum = self.config.verify == Verify::Checksum;
        let expected =
            Expected { block_size: into.block_size(), planes: into.planes(), has_checksum };
        let claimant = self.claimant;
        let action = || Action::Take { claimant, digest, blocks: blocks.clone(), expected };
        let taken: Option<Taken> = self.once_lent(|| lender.call(action())).await?;
        if taken.as_ref().is_some_and(|taken| taken.bytes.len() != len) {
            return Err(TransportError::Malformed.into());
        }
        self.record.lane = lender.connection.lane(key, key);
        self.record.blocks = self.fetch.blocks.len() as u64;
        self.record.bytes = len as u64;
        Ok(taken)
    }

    async fn copy_in(&mut self, taken: Taken, mut blocks: Blocks) -> Result<Blocks, TransferError> {
        let ours = self.begin_write(&mut blocks)?;
        let count = self.fetch.blocks.len();
        let (blocks, ours) = transport::copy_in(&taken.bytes, blocks, count, ours).await?;
        self.lease = LeaseState::Taken;
        self.record.read = end_phase(&mut self.phase_start);
        self.is_intact(ours, taken.checksum).then_some(blocks).ok_or(TransferError::Checksum)
    }

    /// Reserves `blocks` for this read, and starts their checksum if one is required.
    fn begin_write(&self, blocks: &mut Blocks) -> Answer<ReaderChecksum> {
        if !blocks.begin_write() {
            return Err(TransferError::BlocksShared);
        }
        let in_lease = self.fetch.blocks.start as usize..self.fetch.blocks.end as usize;
        Ok((self.config.verify == Verify::Checksum).then(|| ReaderChecksum::new(blocks, in_lease)))
    }

    fn is_intact(&self, ours: Option<u64>, theirs: Option<u64>) -> bool {
        self.config.verify != Verify::Checksum || (ours.is_some() && ours == theirs)
    }

    /// Repeats a request for as long as the lender may not yet have lent what its ticket promises.
    async fn once_lent<T, F>(&self, request: impl Fn() -> F) -> Result<T, TransferError>
    where
        F: Future<Output = Answer<T>>,
    {
        let ticket = self.fetch.ticket;
        let start = tokio::time::Instant::now();
        let mut backoff = CLAIM_BACKOFF_FIRST;
        let retry_for = ticket.time_to_live().min(self.config.read_timeout);
        loop {
            match request().await {
                Err(TransferError::Refused(Refusal::Unknown))
                    if ticket.promised && start.elapsed() < retry_for => {}
                answer => return Ok(answer?.ok_or(TransportError::Malformed)?),
            }
            sleep(backoff).await;
            backoff = CLAIM_BACKOFF_MAX.min(backoff * 2);
        }
    }

    async fn claim(&mut self, lender: &Remote<'_>) -> Result<Grant, TransferError> {
        let Fetch { digest, ref blocks, .. } = self.fetch;
        let action = || Action::Claim { claimant: self.claimant, digest, blocks: blocks.clone() };
        let mut grant: Grant = self.once_lent(|| lender.call(action())).await?;
        grant.key.rail_keys = std::mem::take(&mut grant.rail_keys);
        if Some(grant.extents.len()) != grant.block_size.checked_mul(self.fetch.blocks.len())
            || !grant.extents.fits(grant.key.len)
        {
            return Err(TransportError::Malformed.into());
        }
        if self.config.verify == Verify::Checksum && grant.checksum == Checksum::Off {
            return Err(TransferError::NoChecksum);
        }
        // Until there is a destination, assume that it is the same kind of memory as the source.
        self.record.lane = lender.connection.lane(&grant.key, &grant.key);
        self.record.blocks = self.fetch.blocks.len() as u64;
        self.record.bytes = grant.extents.len() as u64;
        self.record.claim += end_phase(&mut self.phase_start);
        Ok(grant)
    }

    /// Reads into `blocks`. Also returns whether they pass their checksum, which they do if none is
    /// required.
    async fn read(
        &mut self,
        lender: &Remote<'_>,
        Grant { key, extents, block_size, checksum, .. }: Grant,
        mut blocks: Blocks,
    ) -> Result<(Blocks, bool), TransferError> {
        if blocks.block_size() != block_size || blocks.planes() != extents.planes() {
            return Err(TransferError::Mismatch);
        }
        let ours = self.begin_write(&mut blocks)?;
        self.record.lane = lender.connection.lane(&key, blocks.region().key());
        let count = self.fetch.blocks.len();
        let verifies = ours.is_some();
        let mut phase_start = self.phase_start;
        let read = transport::read(&lender.connection, key.clone(), extents, blocks, count, ours);
        let mut read_time = None;
        let read = async {
            let outcome = timeout(self.config.read_timeout, read).await;
            read_time = Some(end_phase(&mut phase_start));
            Ok(outcome.map_err(TransportError::from)??)
        };
        let theirs = async {
            match checksum {
                Checksum::Ready(checksum) => Ok(Some(checksum)),
                Checksum::Pending if verifies => self.wait_for_checksum(lender).await,
                Checksum::Pending | Checksum::Off => Ok(None),
            }
        };
        // Request the checksum first, so that its round trip overlaps the read.
        let outcome = tokio::try_join!(biased; theirs, read);
        self.record.read = read_time.unwrap_or_else(|| end_phase(&mut phase_start));
        self.phase_start = phase_start;
        let (theirs, (blocks, ours)) = outcome?;
        // With GPU memory, only the read itself shows whether UCX used the direct lane.
        if [key.kind, blocks.region().key().kind] != [MemoryKind::Host; 2] {
            self.record.lane = lender.connection.lane(&key, blocks.region().key());
        }
        Ok((blocks, self.is_intact(ours, theirs)))
    }

    /// A busy lender may hash for longer than a call may take, so timeouts are retried. Meanwhile
    /// the renewals notice if the lender is gone.
    async fn wait_for_checksum(&self, lender: &Remote<'_>) -> Answer<u64> {
        let start = tokio::time::Instant::now();
        loop {
            let action =
                Action::GetChecksum { claimant: self.claimant, blocks: self.fetch.blocks.clone() };
            match lender.call(action).await {
                Err(TransferError::Transport(TransportError::TimedOut))
                    if start.elapsed() < self.config.read_timeout => {}
                answer => return answer,
            }
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.record.publish();
        let (claimant, lease) = (self.claimant, self.lease);
        let record = self.config.report_to_lender.then(|| self.record.to_string());
        if lease == LeaseState::Committed && record.is_none() {
            return;
        }
        let link = self.link.clone();
        let ticket = self.fetch.ticket.clone();
        let whole = self.share.as_ref().map(|share| ticket.of_share(share.index, ticket.digest));
        self.link.runtime().spawn(async move {
            // If the release or the commit is lost, the lease expires by itself.
            if lease == LeaseState::Open {
                // The request has failed, so the lease need not wait for its other readers to come.
                for ticket in whole.iter().chain([&ticket]) {
                    let _ = link
                        .ask::<Grant>(ticket, Action::Release { claimant: Some(claimant) })
                        .await;
                }
            }
            if let Some(record) = record {
                let _ = link.ask::<Grant>(&ticket, Action::Report { record }).await;
            }
            if lease == LeaseState::Taken {
                let _ = link.ask::<Grant>(&ticket, Action::Commit { claimant }).await;
            }
        });
    }
}

fn end_phase(phase_start: &mut Instant) -> Duration {
    let start = std::mem::replace(phase_start, Instant::now());
    *phase_start - start
}
