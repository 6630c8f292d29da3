//! Which shims may drain, so that some decodes always serve. There is no I/O here.
//!
//! Replicas share no state. They agree because they put the shims in the same order, and because a
//! wish must first stand for long enough that each has heard of every earlier one.

use std::time::{Duration, Instant};

use kvgate_protocol::shim::Phase;

const WISH_AGE_MIN: Duration = Duration::from_millis(1500);

/// Where a decode worker stands, by its shim's last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    /// So does a worker that has no shim.
    Serving,
    Wanting {
        since: Instant,
    },
    /// Granted, and not yet confirmed.
    Granted,
    Out,
    /// Its shim is silent, so it may be out on another replica's grant.
    Unknown,
}

impl Turn {
    pub(super) fn after(self, phase: Phase, now: Instant) -> Self {
        match (phase, self) {
            (Phase::Serving, _) => Self::Serving,
            (Phase::WantsDrain, Self::Wanting { .. } | Self::Granted) => self,
            (Phase::WantsDrain, _) => Self::Wanting { since: now },
            (Phase::Draining | Phase::Drained, _) => Self::Out,
            (Phase::Unspecified, _) => Self::Unknown,
        }
    }

    pub(super) fn is_out(self) -> bool {
        matches!(self, Self::Granted | Self::Out)
    }
}

/// Another decode worker that serves the same models.
pub(super) struct Peer {
    pub(super) turn: Turn,
    pub(super) is_available: bool,
    /// Whether it goes first, if both want to drain.
    pub(super) goes_first: bool,
}

/// At most half are out at once, and never the last one that serves.
pub(super) fn may_drain(turn: Turn, peers: &[Peer], now: Instant) -> bool {
    let Turn::Wanting { since } = turn else { return false };
    let is_leaving = |peer: &&Peer| match peer.turn {
        Turn::Wanting { .. } => peer.goes_first && peer.is_available,
        turn => turn.is_out(),
    };
    let stays = |peer: &Peer| peer.is_available && peer.turn != Turn::Unknown && !is_leaving(&peer);
    let leaving = 1 + peers.iter().filter(is_leaving).count();
    now - since >= WISH_AGE_MIN && 2 * leaving <= 1 + peers.len() && peers.iter().any(stays)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these workers may drain, each judged on the same view. `None` is one that is down.
    fn granted(turns: &[Option<Turn>], now: Instant) -> Vec<usize> {
        let may = |&me: &usize| {
            let others = turns.iter().enumerate().filter(|&(index, _)| index != me);
            let peer = |(index, turn): (usize, &Option<Turn>)| Peer {
                turn: turn.unwrap_or(Turn::Serving),
                is_available: turn.is_some_and(|turn| !turn.is_out()),
                goes_first: index < me,
            };
            turns[me]
                .is_some_and(|turn| may_drain(turn, &others.map(peer).collect::<Vec<_>>(), now))
        };
        (0..turns.len()).filter(may).collect()
    }

    #[test]
    fn half_may_drain_in_order_once_their_wishes_have_stood() {
        let since = Instant::now();
        let (wanting, later) = (Some(Turn::Wanting { since }), since + WISH_AGE_MIN);
        assert_eq!(granted(&[wanting; 5], later), [0, 1]);
        assert_eq!(granted(&[Some(Turn::Serving), wanting], later), [1]);
        assert!(granted(&[wanting; 5], since).is_empty());
    }

    #[test]
    fn in_no_state_is_the_last_one_that_serves_drained() {
        let since = Instant::now();
        let wanting = Turn::Wanting { since };
        let states = [Turn::Serving, wanting, Turn::Granted, Turn::Out, Turn::Unknown].map(Some);
        for count in 1..=4 {
            for code in 0..6_usize.pow(count) {
                let state = |digit| states.get(code / 6_usize.pow(digit) % 6).copied().flatten();
                let turns: Vec<_> = (0..count).map(state).collect();
                let serving = turns.iter().filter(|it| states[..2].contains(it)).count();
                let granted = granted(&turns, since + WISH_AGE_MIN).len();
                assert!(granted == 0 || granted < serving, "{turns:?}");
            }
        }
    }

    #[test]
    fn a_grant_outlasts_a_wish_that_was_already_on_its_way() {
        assert_eq!(Turn::Granted.after(Phase::WantsDrain, Instant::now()), Turn::Granted);
    }
}
