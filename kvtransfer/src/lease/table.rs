//! The lender's leases, as a state machine with no I/O and no clock of its own.
//!
//! ```text
//! Offered ──claim──> Claimed ──commit──> Done
//!    └──────────────────┴──── release, expiry, peer gone ──> Void
//! ```

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::ticket::Token;
use crate::PeerId;

/// How many ended leases are remembered, for repeated commits and for exact refusals.
const ENDED_MAX: usize = 16_384;

/// Why a lender said no.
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
    /// A lease has one claimant, and this is not it.
    #[error("the lease belongs to another reader")]
    Taken,
    /// Only a claimed lease can be renewed or committed.
    #[error("the lease was never claimed")]
    NotClaimed,
    /// The claim follows its own commit.
    #[error("the lease is already committed")]
    Committed,
    /// The digest or the range does not match what was lent.
    #[error("the lease holds other blocks than were asked for")]
    Mismatch,
    /// The request could not be decoded.
    #[error("the lender could not read the request")]
    Malformed,
}

struct Claim {
    claimant: Token,
    peer: PeerId,
    /// No renewal reaches past this.
    cap: Instant,
}

struct Open<T> {
    held: T,
    deadline: Instant,
    claim: Option<Claim>,
}

#[derive(Clone, Copy)]
enum Ended {
    Done { claimant: Token },
    Void(Refusal),
}

/// Holds a `T` for each open lease, and drops it when the lease ends.
pub(crate) struct Table<T> {
    ttl: Duration,
    claim_max: Duration,
    open: HashMap<Token, Open<T>>,
    deadlines: BTreeSet<(Instant, Token)>,
    ended: HashMap<Token, Ended>,
    ended_order: VecDeque<Token>,
}

impl<T> Table<T> {
    /// A lease lasts `ttl` from its offer, claim or last renewal, and `claim_max` from its claim.
    pub(crate) fn new(ttl: Duration, claim_max: Duration) -> Self {
        let (open, deadlines, ended, ended_order) = Default::default();
        Self { ttl, claim_max, open, deadlines, ended, ended_order }
    }

    /// A lease that has been offered before, or was released ahead of its offer, holds nothing.
    pub(crate) fn offer(&mut self, lease: Token, held: T, now: Instant) {
        if self.open.contains_key(&lease) || self.ended.contains_key(&lease) {
            return;
        }
        let deadline = now + self.ttl;
        self.open.insert(lease, Open { held, deadline, claim: None });
        self.deadlines.insert((deadline, lease));
    }

    /// Claims the lease if `grant` accepts what it holds. The same claimant may claim again.
    pub(crate) fn claim<G>(
        &mut self,
        lease: Token,
        claimant: Token,
        peer: PeerId,
        now: Instant,
        grant: impl FnOnce(&T) -> Option<G>,
    ) -> Result<G, Refusal> {
        let cap = now + self.claim_max;
        let open = self.open_to(lease, claimant, now)?;
        let granted = grant(&open.held).ok_or(Refusal::Mismatch)?;
        open.claim.get_or_insert(Claim { claimant, peer, cap });
        self.renew(lease, claimant, now).map(|()| granted)
    }

    pub(crate) fn renew(
        &mut self,
        lease: Token,
        claimant: Token,
        now: Instant,
    ) -> Result<(), Refusal> {
        let wanted = now + self.ttl;
        let open = self.open_to(lease, claimant, now)?;
        let deadline = wanted.min(open.claim.as_ref().ok_or(Refusal::NotClaimed)?.cap);
        let old = std::mem::replace(&mut open.deadline, deadline);
        self.deadlines.remove(&(old, lease));
        self.deadlines.insert((deadline, lease));
        Ok(())
    }

    /// Succeeds only if the blocks were held from the claim until now, or until an earlier commit.
    pub(crate) fn commit(
        &mut self,
        lease: Token,
        claimant: Token,
        now: Instant,
    ) -> Result<(), Refusal> {
        match self.open_to(lease, claimant, now) {
            Ok(Open { claim: None, .. }) => Err(Refusal::NotClaimed),
            Ok(_) => {
                self.end(lease, Ended::Done { claimant });
                Ok(())
            }
            Err(Refusal::Committed) => Ok(()),
            Err(refusal) => Err(refusal),
        }
    }

    /// A reader names itself, and then cannot end another's claim. Others end it regardless.
    pub(crate) fn release(&mut self, lease: Token, reader: Option<Token>, now: Instant) {
        self.expire(now);
        if !self.open.contains_key(&lease) && !self.ended.contains_key(&lease) {
            self.remember(lease, Ended::Void(Refusal::Released));
        } else if reader.is_none_or(|reader| self.open_to(lease, reader, now).is_ok()) {
            self.end(lease, Ended::Void(Refusal::Released));
        }
    }

    pub(crate) fn peer_gone(&mut self, peer: PeerId) {
        let claimed = |open: &Open<T>| open.claim.as_ref().is_some_and(|claim| claim.peer == peer);
        let leases: Vec<_> =
            self.open.iter().filter(|(_, open)| claimed(open)).map(|(&lease, _)| lease).collect();
        for lease in leases {
            self.end(lease, Ended::Void(Refusal::PeerGone));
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

    /// The lease, if it is open and either unclaimed or claimed by `reader`.
    fn open_to(
        &mut self,
        lease: Token,
        reader: Token,
        now: Instant,
    ) -> Result<&mut Open<T>, Refusal> {
        self.expire(now);
        match self.open.get_mut(&lease) {
            Some(Open { claim: Some(claim), .. }) if claim.claimant != reader => {
                Err(Refusal::Taken)
            }
            Some(open) => Ok(open),
            None => Err(match self.ended.get(&lease) {
                Some(Ended::Done { claimant }) if *claimant == reader => Refusal::Committed,
                Some(Ended::Done { .. }) => Refusal::Taken,
                Some(Ended::Void(refusal)) => *refusal,
                None => Refusal::Unknown,
            }),
        }
    }

    fn end(&mut self, lease: Token, how: Ended) {
        let Some(open) = self.open.remove(&lease) else { return };
        self.deadlines.remove(&(open.deadline, lease));
        let how_label = match how {
            Ended::Done { .. } => "committed",
            Ended::Void(Refusal::Expired) => "expired",
            Ended::Void(Refusal::PeerGone) => "peer_gone",
            Ended::Void(_) => "released",
        };
        metrics::counter!("kvtransfer_leases_ended_total", "how" => how_label).increment(1);
        self.remember(lease, how);
    }

    fn remember(&mut self, lease: Token, how: Ended) {
        if self.ended_order.len() == ENDED_MAX
            && let Some(oldest) = self.ended_order.pop_front()
        {
            self.ended.remove(&oldest);
        }
        self.ended.insert(lease, how);
        self.ended_order.push_back(lease);
    }
}

#[cfg(test)]
mod tests;
