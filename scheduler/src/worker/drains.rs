//! Which shims may drain their engine for a restart, so that some decode workers always serve.
//!
//! Replicas share no state, and still agree. Every replica sorts the shims in the same order, and
//! waits 1.5 s before it grants a drain request, by when it has heard of all earlier requests.

use std::time::Duration;

use crate::ids::Time;

const REQUEST_AGE_MIN: Duration = Duration::from_millis(1500);

/// What a shim last reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShimPhase {
    /// It serves. So does a worker that has no shim.
    Serving,
    /// It still serves, and asks to drain.
    WantsDrain,
    /// It is draining, or drained.
    Draining,
    /// Its stream of reports has broken.
    Silent,
}

/// Where a decode worker stands in a drain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DrainState {
    /// No drain is asked for.
    #[default]
    Serving,
    /// The shim has been asking since this time.
    Requested(Time),
    /// The drain is granted, and the shim has not yet confirmed it. The driver must tell the shim.
    Granted,
    /// The shim is draining, or drained.
    Out,
    /// The shim is silent, so it may be draining on another replica's grant.
    Unknown,
}

impl DrainState {
    pub(crate) fn after(self, phase: ShimPhase, now: Time) -> Self {
        match (phase, self) {
            (ShimPhase::Serving, _) => Self::Serving,
            (ShimPhase::WantsDrain, Self::Requested(_) | Self::Granted) => self,
            (ShimPhase::WantsDrain, _) => Self::Requested(now),
            (ShimPhase::Draining, _) => Self::Out,
            (ShimPhase::Silent, _) => Self::Unknown,
        }
    }

    /// Whether the worker gets no requests.
    pub fn is_out(self) -> bool {
        matches!(self, Self::Granted | Self::Out)
    }
}

/// Another decode worker of the same pool.
pub(crate) struct Peer {
    pub(crate) drain: DrainState,
    pub(crate) is_available: bool,
    /// Whether the peer drains first, if both ask.
    pub(crate) goes_first: bool,
}

impl Peer {
    fn is_leaving(&self) -> bool {
        match self.drain {
            DrainState::Requested(_) => self.goes_first && self.is_available,
            drain => drain.is_out(),
        }
    }

    fn keeps_serving(&self) -> bool {
        self.is_available && self.drain != DrainState::Unknown && !self.is_leaving()
    }
}

/// At most half of a pool's decode workers drain at once, and never the last one that serves.
pub(crate) fn may_drain(drain: DrainState, peers: &[Peer], now: Time) -> bool {
    let DrainState::Requested(since) = drain else { return false };
    let leaving = 1 + peers.iter().filter(|peer| peer.is_leaving()).count();
    now >= since + REQUEST_AGE_MIN
        && 2 * leaving <= 1 + peers.len()
        && peers.iter().any(Peer::keeps_serving)
}

#[cfg(test)]
mod tests {
    use super::{DrainState::*, *};

    const REQUESTED: DrainState = Requested(Time::ZERO);

    /// Which of these workers may drain, each judged on the same view. `None` is one that is down.
    fn granted(states: &[Option<DrainState>], now: Time) -> Vec<usize> {
        let may = |&asker: &usize| {
            let others = states.iter().enumerate().filter(|&(index, _)| index != asker);
            let peers = others.map(|(index, state)| Peer {
                drain: state.unwrap_or(Serving),
                is_available: state.is_some_and(|state| !state.is_out()),
                goes_first: index < asker,
            });
            let peers: Vec<_> = peers.collect();
            states[asker].is_some_and(|state| may_drain(state, &peers, now))
        };
        (0..states.len()).filter(may).collect()
    }

    #[test]
    fn half_may_drain_in_order_once_their_requests_are_old_enough() {
        assert_eq!(granted(&[Some(REQUESTED); 5], REQUEST_AGE_MIN), [0, 1]);
        assert_eq!(granted(&[Some(Serving), Some(REQUESTED)], REQUEST_AGE_MIN), [1]);
        assert!(granted(&[Some(REQUESTED); 5], Time::ZERO).is_empty());
    }

    #[test]
    fn in_no_state_is_the_last_one_that_serves_drained() {
        let choices = [Serving, REQUESTED, Granted, Out, Unknown].map(Some);
        for count in 1..=4 {
            for code in 0..6_usize.pow(count) {
                let state = |digit| choices.get(code / 6_usize.pow(digit) % 6).copied().flatten();
                let states: Vec<_> = (0..count).map(state).collect();
                let serving = states.iter().filter(|state| choices[..2].contains(state)).count();
                let granted = granted(&states, REQUEST_AGE_MIN).len();
                assert!(granted == 0 || granted < serving, "{states:?}");
            }
        }
    }

    #[test]
    fn a_grant_outlasts_a_request_that_was_already_on_its_way() {
        assert_eq!(Granted.after(ShimPhase::WantsDrain, Time::ZERO), Granted);
    }
}
