//! The lender's leases, as a state machine with no I/O and no clock of its own.
//!
//! ```text
//! Offered ──claim──> Claimed ──commit──> Done
//!    └──────────────────┴──── release, expiry, peer gone ──> Void
//! ```
//!
//! A lease with several readers is not claimed. Each reader opens a share of it, which is a lease of
//! its own that keeps the same blocks. So the blocks are free when the last share has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::ids::SecretId;
use crate::recent::Recent;
use crate::{PeerId, shard::READERS_MAX, transport::RAILS_MAX};

/// Why a lender refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The lease never existed, or ended long ago.
    #[error("the lease is unknown")]
    Unknown,
    /// The ticket is from before the lender's last start.
    #[error("the lender has restarted")]
    Restarted,
    /// The lease was not claimed or renewed in time.
    #[error("the lease has expired")]
    Expired,
    /// A holder of the ticket gave the lease up.
    #[error("the lease was released")]
    Released,
    /// The claimant's connection closed.
    #[error("the lease ended with its reader's connection")]
    PeerGone,
    /// Another reader has claimed the lease.
    #[error("the lease belongs to another reader")]
    Taken,
    /// Only a claimed lease can be renewed or committed.
    #[error("the lease was never claimed")]
    NotClaimed,
    /// The same reader has already committed the lease.
    #[error("the lease is already committed")]
    Committed,
    /// The digest or the range does not match what was lent.
    #[error("the lease is for another prompt, model or layout")]
    Mismatch,
    /// The request could not be decoded.
    #[error("the lender could not read the request")]
    Malformed,
}

struct Claim {
    claimant: SecretId,
    /// The connections over which the reader has claimed or renewed: one for each of its rails.
    /// The claim ends when the last of them closes.
    peers: Vec<PeerId>,
    /// Renewals cannot extend the lease past this time.
    renewal_limit: Instant,
}

struct Open<T> {
    held: T,
    deadline: Instant,
    claim: Option<Claim>,
    /// Set once a share has been opened.
    shares: Option<Shares>,
}

#[derive(Clone, Copy)]
struct Shares {
    count: u16,
    opened: u16,
}

#[derive(Clone, Copy)]
enum Ended {
    Done {
        claimant: SecretId,
    },
    /// All its shares have been opened.
    Shared,
    Void(Refusal),
}

/// Holds a `T` for each open lease, and drops it when the lease ends.
pub(crate) struct LeaseTable<T> {
    ttl: Duration,
    claim_max: Duration,
    open: BTreeMap<SecretId, Open<T>>,
    deadlines: BTreeSet<(Instant, SecretId)>,
    /// Remembered to confirm a repeated commit, and to name the cause of a refusal.
    ended: Recent<SecretId, Ended>,
}

impl<T> LeaseTable<T> {
    /// A lease lasts `ttl` from its offer, claim or last renewal, and `claim_max` from its claim.
    pub(crate) fn new(ttl: Duration, claim_max: Duration) -> Self {
        Self {
            ttl,
            claim_max,
            open: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            ended: Recent::new(),
        }
    }

    /// Opens a lease. If it was offered before, or was released before this offer, `held` is
    /// dropped at once.
    pub(crate) fn offer(&mut self, lease: SecretId, held: T, now: Instant) {
        if self.knows(lease) {
            return;
        }
        let deadline = now + self.ttl;
        self.open.insert(lease, Open { held, deadline, claim: None, shares: None });
        self.deadlines.insert((deadline, lease));
    }

    /// Opens share number `index` of `count`. `select` picks the share's part of what the lease
    /// holds. It is idempotent.
    pub(crate) fn open_share(
        &mut self,
        lease: SecretId,
        index: u16,
        count: u16,
        now: Instant,
        select: impl FnOnce(&T) -> Option<T>,
    ) -> Result<&T, Refusal> {
        self.expire(now);
        let share = lease.share(index);
        if !self.knows(share) {
            let Some(open) = self.open.get_mut(&lease) else { return Err(self.why_ended(lease)) };
            if open.claim.is_some() {
                return Err(Refusal::Taken);
            }
            let shares = open.shares.unwrap_or(Shares { count, opened: 0 });
            let is_expected = index < count && count <= READERS_MAX && count == shares.count;
            let held =
                is_expected.then(|| select(&open.held)).flatten().ok_or(Refusal::Mismatch)?;
            open.shares = Some(Shares { count, opened: shares.opened + 1 });
            self.offer(share, held, now);
            if shares.opened + 1 == count {
                self.end(lease, Ended::Shared);
            }
        }
        self.open.get(&share).map(|open| &open.held).ok_or_else(|| self.why_ended(share))
    }

    /// Claims the lease if `grant` accepts what it holds. The same claimant may claim again.
    pub(crate) fn claim<G>(
        &mut self,
        lease: SecretId,
        claimant: SecretId,
        peer: PeerId,
        now: Instant,
        grant: impl FnOnce(&mut T) -> Option<G>,
    ) -> Result<G, Refusal> {
        let renewal_limit = now + self.claim_max;
        let open = self.lease_for(lease, claimant, now)?;
        if open.shares.is_some() {
            return Err(Refusal::Taken);
        }
        let granted = grant(&mut open.held).ok_or(Refusal::Mismatch)?;
        open.claim.get_or_insert(Claim { claimant, peers: Vec::new(), renewal_limit });
        self.renew(lease, claimant, peer, now).map(|()| granted)
    }

    pub(crate) fn renew(
        &mut self,
        lease: SecretId,
        claimant: SecretId,
        peer: PeerId,
        now: Instant,
    ) -> Result<(), Refusal> {
        let wanted = now + self.ttl;
        let open = self.lease_for(lease, claimant, now)?;
        let claim = open.claim.as_mut().ok_or(Refusal::NotClaimed)?;
        if !claim.peers.contains(&peer) && claim.peers.len() < RAILS_MAX {
            claim.peers.push(peer);
        }
        let deadline = wanted.min(claim.renewal_limit);
        let old = std::mem::replace(&mut open.deadline, deadline);
        self.deadlines.remove(&(old, lease));
        self.deadlines.insert((deadline, lease));
        Ok(())
    }

    /// Succeeds only if the blocks were held from the claim until now, or until an earlier commit.
    pub(crate) fn commit(
        &mut self,
        lease: SecretId,
        claimant: SecretId,
        now: Instant,
    ) -> Result<(), Refusal> {
        match self.lease_for(lease, claimant, now) {
            Ok(Open { claim: None, .. }) => Err(Refusal::NotClaimed),
            Ok(_) => {
                self.end(lease, Ended::Done { claimant });
                Ok(())
            }
            Err(Refusal::Committed) => Ok(()),
            Err(refusal) => Err(refusal),
        }
    }

    /// Ends a lease. A `reader` can end only an unclaimed lease or its own claim. With `None`, as
    /// from a gateway, any lease ends, and so do all its shares.
    pub(crate) fn release(&mut self, lease: SecretId, reader: Option<SecretId>, now: Instant) {
        self.expire(now);
        if !self.knows(lease) {
            self.ended.add(lease, Ended::Void(Refusal::Released));
        } else if reader.is_none_or(|reader| self.lease_for(lease, reader, now).is_ok()) {
            self.end(lease, Ended::Void(Refusal::Released));
        }
        while reader.is_none()
            && let Some((&share, _)) = self.open.range(lease.with_shares()).next()
        {
            self.end(share, Ended::Void(Refusal::Released));
        }
    }

    pub(crate) fn peer_gone(&mut self, peer: PeerId) {
        let mut orphaned = Vec::new();
        for (&lease, open) in &mut self.open {
            let Some(claim) = &mut open.claim else { continue };
            claim.peers.retain(|&other| other != peer);
            if claim.peers.is_empty() {
                orphaned.push(lease);
            }
        }
        for lease in orphaned {
            self.end(lease, Ended::Void(Refusal::PeerGone));
        }
    }

    /// The refusal for a request that was still waiting when its lease ended.
    pub(crate) fn why_ended(&self, lease: SecretId) -> Refusal {
        match self.ended.get(lease) {
            Some(Ended::Done { .. }) => Refusal::Committed,
            Some(Ended::Shared) => Refusal::Taken,
            Some(Ended::Void(refusal)) => *refusal,
            None => Refusal::Unknown,
        }
    }

    /// Ends the leases that are due. Returns when the next one will be.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let &(deadline, lease) = self.deadlines.first()?;
            if deadline > now {
                return Some(deadline);
            }
            self.end(lease, Ended::Void(Refusal::Expired));
        }
    }

    /// Returns the lease if it is open, and either unclaimed or claimed by `reader`.
    fn lease_for(
        &mut self,
        lease: SecretId,
        reader: SecretId,
        now: Instant,
    ) -> Result<&mut Open<T>, Refusal> {
        self.expire(now);
        match self.open.get_mut(&lease) {
            Some(Open { claim: Some(claim), .. }) if claim.claimant != reader => {
                Err(Refusal::Taken)
            }
            Some(open) => Ok(open),
            None => Err(match self.ended.get(lease) {
                Some(Ended::Done { claimant }) if *claimant == reader => Refusal::Committed,
                Some(Ended::Done { .. } | Ended::Shared) => Refusal::Taken,
                Some(Ended::Void(refusal)) => *refusal,
                None => Refusal::Unknown,
            }),
        }
    }

    fn end(&mut self, lease: SecretId, how: Ended) {
        let Some(open) = self.open.remove(&lease) else { return };
        self.deadlines.remove(&(open.deadline, lease));
        let how_label = match how {
            // Its shares are counted as they end.
            Ended::Shared => return self.ended.add(lease, how),
            Ended::Done { .. } => "committed",
            Ended::Void(Refusal::Expired) => "expired",
            Ended::Void(Refusal::PeerGone) => "peer_gone",
            Ended::Void(_) => "released",
        };
        metrics::counter!("kvtransfer_leases_ended_total", "how" => how_label).increment(1);
        self.ended.add(lease, how);
    }

    fn knows(&self, lease: SecretId) -> bool {
        self.open.contains_key(&lease) || self.ended.get(lease).is_some()
    }
}

#[cfg(test)]
mod tests;
