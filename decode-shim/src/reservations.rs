//! The slots that gateways have asked for and not yet used, as a state machine with no I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use kvtransfer::PeerId;

/// A cancel can overtake its reservation, or come on a newer connection. It is remembered this long.
const CANCEL_MEMORY: Duration = Duration::from_secs(60);
const CANCELS_MAX: usize = 16_384;

enum State<W, P, O> {
    /// No slot is free yet. Dropping `W` ends the wait.
    Waiting(W),
    Granted {
        permit: P,
        offer: Option<O>,
        deadline: Instant,
    },
}

/// Holds a permit `P` for each granted slot, and its offer `O` once that is made.
pub(crate) struct Reservations<W, P, O> {
    by_name: HashMap<String, (PeerId, State<W, P, O>)>,
    /// The names that were cancelled before they were asked for, with when to forget each.
    cancelled: HashMap<String, Instant>,
}

impl<W, P, O> Reservations<W, P, O> {
    pub(crate) fn new() -> Self {
        Self { by_name: HashMap::new(), cancelled: HashMap::new() }
    }

    /// Notes a request for a slot. Returns false if it was cancelled already, or is a repeat.
    pub(crate) fn ask(&mut self, name: &str, peer: PeerId, wait: W) -> bool {
        let is_new = !self.cancelled.contains_key(name) && !self.by_name.contains_key(name);
        if is_new {
            self.by_name.insert(name.to_owned(), (peer, State::Waiting(wait)));
        }
        is_new
    }

    /// Returns false, and drops the permit, if the gateway has given up or gone since it asked.
    pub(crate) fn grant(&mut self, name: &str, permit: P, deadline: Instant) -> bool {
        let Some((_, state @ State::Waiting(_))) = self.by_name.get_mut(name) else { return false };
        *state = State::Granted { permit, offer: None, deadline };
        true
    }

    /// No slot came free in time.
    pub(crate) fn refuse(&mut self, name: &str) {
        self.by_name.remove(name);
    }

    /// From now on the offer's deadline counts. Returns whether the slot was still there.
    pub(crate) fn offer(&mut self, name: &str, new: O, now: Instant, until: Instant) -> bool {
        match self.by_name.get_mut(name) {
            Some((_, State::Granted { offer, deadline, .. })) if now < *deadline => {
                *offer = Some(new);
                *deadline = until;
                true
            }
            _ => false,
        }
    }

    /// Hands the slot to its one request, unless that comes too late.
    pub(crate) fn take(&mut self, name: &str, now: Instant) -> Option<(P, Option<O>)> {
        match self.by_name.remove(name)? {
            (_, State::Granted { permit, offer, deadline }) if now < deadline => {
                Some((permit, offer))
            }
            _ => None,
        }
    }

    /// Returns whether the slot was known.
    pub(crate) fn cancel(&mut self, name: &str, now: Instant) -> bool {
        let was_known = self.by_name.remove(name).is_some();
        if !was_known && self.cancelled.len() < CANCELS_MAX {
            self.cancelled.insert(name.to_owned(), now + CANCEL_MEMORY);
        }
        was_known
    }

    pub(crate) fn peer_gone(&mut self, gone: PeerId) {
        self.by_name.retain(|_, (peer, _)| *peer != gone);
    }

    /// Returns how many slots went unused.
    pub(crate) fn expire(&mut self, now: Instant) -> usize {
        self.cancelled.retain(|_, until| now < *until);
        let expired = self.by_name.extract_if(
            |_, (_, state)| matches!(state, State::Granted { deadline, .. } if *deadline <= now),
        );
        expired.count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: PeerId = PeerId(1);

    #[test]
    fn an_offer_is_used_once_and_never_late() {
        let mut slots = Reservations::new();
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        for name in ["in time", "late"] {
            assert!(slots.ask(name, PEER, ()) && slots.grant(name, (), at(100)));
            assert!(slots.offer(name, "ticket", at(1), at(5)));
        }
        assert_eq!(slots.take("in time", at(4)), Some(((), Some("ticket"))));
        assert_eq!(slots.take("in time", at(4)), None);
        assert_eq!(slots.take("late", at(5)), None);
        assert!(!slots.offer("never reserved", "ticket", at(1), at(5)));
    }

    #[test]
    fn slots_go_with_their_time_or_their_gateway() {
        let mut slots = Reservations::<(), u8, ()>::new();
        let now = Instant::now();
        let later = now + Duration::from_secs(1);
        for (name, peer, deadline) in [("due", 1, now), ("orphaned", 1, later), ("kept", 2, later)]
        {
            assert!(slots.ask(name, PeerId(peer), ()) && slots.grant(name, 7, deadline));
        }
        assert_eq!(slots.expire(now), 1);
        slots.peer_gone(PEER);
        assert_eq!(slots.take("orphaned", now), None);
        assert_eq!(slots.take("kept", now), Some((7, None)));
    }

    #[test]
    fn a_reservation_that_was_given_up_is_never_granted() {
        let mut slots = Reservations::<(), (), ()>::new();
        let now = Instant::now();
        assert!(slots.ask("cancelled", PEER, ()) && slots.ask("orphaned", PeerId(2), ()));
        assert!(slots.cancel("cancelled", now) && !slots.cancel("overtaken", now));
        slots.peer_gone(PeerId(2));
        assert!(!slots.grant("cancelled", (), now) && !slots.grant("orphaned", (), now));
        assert!(!slots.ask("overtaken", PEER, ()));
    }
}
