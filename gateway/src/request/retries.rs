//! Whether a request whose attempt has failed gets another, and of what kind.

use std::mem::replace;

use crate::handoff::Blame;

/// An attempt on a connection that the engine had closed never reached the engine. Up to this many
/// of those are repeated without counting as retries.
const STALE_CONNECTIONS_MAX: u32 = 2;
/// Up to this many attempts whose worker cannot be reached do not count as retries, since many
/// workers can die at once.
const DEAD_ENDS_MAX: u32 = 32;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Retry {
    /// The request has reached no engine.
    AtOnce,
    AfterPause,
    /// Decode computes the prompt, since another hand-off might not be confirmed either.
    WithoutPrefill,
}

pub(super) struct Retries {
    left: u32,
    stale_connections: u32,
    dead_ends: u32,
    has_lost_lease: bool,
}

impl Retries {
    pub(super) fn new(limit: u32) -> Self {
        Self { left: limit, stale_connections: 0, dead_ends: 0, has_lost_lease: false }
    }

    /// Whether the retry that was just granted is the last.
    pub(crate) fn is_last(&self) -> bool {
        self.left == 0
    }

    /// With `is_dead_end`, the attempt could not reach a worker that it had not tried before.
    pub(super) fn after(&mut self, blame: Blame, is_dead_end: bool) -> Option<Retry> {
        if blame == Blame::StaleConnection && self.stale_connections < STALE_CONNECTIONS_MAX {
            self.stale_connections += 1;
            return Some(Retry::AtOnce);
        }
        if is_dead_end && self.left > 0 && self.dead_ends < DEAD_ENDS_MAX {
            self.dead_ends += 1;
            return Some(Retry::AtOnce);
        }
        // No worker has failed, and the next attempt cannot end this way.
        if blame == Blame::NoEvidence {
            return Some(Retry::WithoutPrefill);
        }
        self.left = self.left.checked_sub(1)?;
        let leases_keep_ending =
            blame == Blame::Lease && (replace(&mut self.has_lost_lease, true) || self.left == 0);
        Some(if leases_keep_ending { Retry::WithoutPrefill } else { Retry::AfterPause })
    }
}

#[cfg(test)]
mod tests {
    use super::{Retry::*, *};

    fn after<const N: usize>(limit: u32, blames: [Blame; N]) -> [Option<Retry>; N] {
        let mut retries = Retries::new(limit);
        blames.map(|blame| retries.after(blame, false))
    }

    #[test]
    fn prefill_is_given_up_at_the_second_lost_lease_or_on_the_last_retry() {
        assert_eq!(after(9, [Blame::Lease; 2]), [Some(AfterPause), Some(WithoutPrefill)]);
        assert_eq!(after(1, [Blame::Lease, Blame::Worker]), [Some(WithoutPrefill), None]);
        assert_eq!(after(0, [Blame::NoEvidence, Blame::Lease]), [Some(WithoutPrefill), None]);
    }

    #[test]
    fn attempts_that_reach_no_engine_are_free_up_to_a_limit() {
        assert_eq!(after(0, [Blame::StaleConnection; 3]), [Some(AtOnce), Some(AtOnce), None]);
        let mut retries = Retries::new(1);
        let granted = std::iter::from_fn(|| retries.after(Blame::Worker, true));
        assert_eq!(granted.count(), DEAD_ENDS_MAX as usize + 1);
    }
}
