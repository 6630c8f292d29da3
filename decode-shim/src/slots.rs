//! Slots that are reserved and not yet used, as a state machine with no I/O.

use std::{collections::HashMap, time::Instant};

use kvtransfer::PeerId;

struct Reserved<P, O> {
    permit: P,
    offer: Option<O>,
    peer: PeerId,
    deadline: Instant,
}

/// Holds a permit `P` for each slot, and its offer `O` once that is made.
pub(crate) struct Slots<P, O>(HashMap<String, Reserved<P, O>>);

impl<P, O> Slots<P, O> {
    pub(crate) fn new() -> Self {
        Self(HashMap::new())
    }

    /// A repeat keeps the slot as it is, and drops the second permit.
    pub(crate) fn reserve(&mut self, slot: String, permit: P, peer: PeerId, deadline: Instant) {
        self.0.entry(slot).or_insert(Reserved { permit, offer: None, peer, deadline });
    }

    /// From now on the offer's deadline counts. Returns whether the slot was still there.
    pub(crate) fn offer(&mut self, slot: &str, offer: O, now: Instant, deadline: Instant) -> bool {
        let Some(reserved) = self.0.get_mut(slot).filter(|it| now < it.deadline) else {
            return false;
        };
        (reserved.offer, reserved.deadline) = (Some(offer), deadline);
        true
    }

    /// Hands the slot to its one request, unless that comes too late.
    pub(crate) fn take(&mut self, slot: &str, now: Instant) -> Option<(P, Option<O>)> {
        self.0.remove(slot).filter(|it| now < it.deadline).map(|it| (it.permit, it.offer))
    }

    pub(crate) fn peer_gone(&mut self, peer: PeerId) {
        self.0.retain(|_, reserved| reserved.peer != peer);
    }

    /// Returns how many slots went unused.
    pub(crate) fn expire(&mut self, now: Instant) -> usize {
        self.0.extract_if(|_, reserved| reserved.deadline <= now).count()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const PEER: PeerId = PeerId(1);

    #[test]
    fn an_offer_is_used_once_and_never_late() {
        let (mut slots, start) = (Slots::new(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        for slot in ["in time", "late"] {
            slots.reserve(slot.into(), (), PEER, at(100));
            assert!(slots.offer(slot, "ticket", at(1), at(5)));
        }
        assert_eq!(slots.take("in time", at(4)), Some(((), Some("ticket"))));
        assert_eq!(slots.take("in time", at(4)), None);
        assert_eq!(slots.take("late", at(5)), None);
        assert!(!slots.offer("never reserved", "ticket", at(1), at(5)));
    }

    #[test]
    fn slots_go_with_their_time_or_their_gateway() {
        let (mut slots, now) = (Slots::<u8, ()>::new(), Instant::now());
        let later = now + Duration::from_secs(1);
        slots.reserve("due".into(), 0, PEER, now);
        slots.reserve("orphaned".into(), 1, PEER, later);
        slots.reserve("kept".into(), 2, PeerId(2), later);
        assert_eq!(slots.expire(now), 1);
        slots.peer_gone(PEER);
        assert_eq!((slots.take("orphaned", now), slots.take("kept", now)), (None, Some((2, None))));
    }
}
