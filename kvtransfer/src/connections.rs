//! One connection for each peer, made again when it breaks, with back-off.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Address, TransportError, transport::Connection};

const PEERS_MAX: usize = 4096;
const PAUSE_FIRST: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(1);

type Outcome = Result<Arc<dyn Connection>, TransportError>;

#[derive(Default)]
enum State {
    #[default]
    New,
    Connected(Arc<dyn Connection>),
    /// Until `retry_at`, callers get the error at once.
    Failed {
        error: TransportError,
        pause: Duration,
        retry_at: Instant,
    },
}

impl State {
    /// What a caller gets without a new attempt.
    fn outcome(&self, now: Instant) -> Option<Outcome> {
        match self {
            Self::Connected(open) if !open.is_closed() => Some(Ok(Arc::clone(open))),
            Self::Failed { error, retry_at, .. } if now < *retry_at => Some(Err(error.clone())),
            _ => None,
        }
    }

    fn on_attempt(&mut self, outcome: Outcome, now: Instant) {
        let pause = match self {
            Self::Failed { pause, .. } => PAUSE_MAX.min(*pause * 2),
            _ => PAUSE_FIRST,
        };
        let failed = |error| Self::Failed { error, pause, retry_at: now + pause };
        *self = outcome.map_or_else(failed, Self::Connected);
    }
}

/// Its lock is held through an attempt, so that all who want the peer share one.
type Slot = Arc<tokio::sync::Mutex<State>>;

#[derive(Default)]
pub(crate) struct Connections(Mutex<HashMap<Address, Slot>>);

impl Connections {
    /// The open connection, or what comes of `connect`.
    pub(crate) async fn to(
        &self,
        peer: &Address,
        connect: impl Future<Output = Outcome>,
    ) -> Outcome {
        let slot = self.slot(peer)?;
        let mut state = slot.lock().await;
        if let Some(outcome) = state.outcome(Instant::now()) {
            return outcome;
        }
        let outcome = connect.await;
        state.on_attempt(outcome.clone(), Instant::now());
        outcome
    }

    fn slot(&self, peer: &Address) -> Result<Slot, TransportError> {
        let mut slots = self.0.lock();
        if let Some(slot) = slots.get(peer) {
            return Ok(Arc::clone(slot));
        }
        // A closed connection has given up its resources already; only its slot is left.
        let now = Instant::now();
        slots.retain(|_, slot| {
            Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|it| it.outcome(now).is_some())
        });
        if slots.len() >= PEERS_MAX {
            return Err(TransportError::Busy);
        }
        Ok(Arc::clone(slots.entry(peer.clone()).or_default()))
    }

    #[cfg(test)]
    pub(crate) fn replace(&self, peer: &Address, with: Arc<dyn Connection>) {
        self.0.lock().insert(peer.clone(), Arc::new(State::Connected(with).into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn attempts_at_a_dead_peer_thin_out() {
        let (connections, start) = (Connections::default(), Instant::now());
        let (peer, mut attempts) = ("verbs://127.0.0.1:1".parse().unwrap(), Vec::new());
        for _ in 0..400 {
            let connect = async {
                attempts.push(start.elapsed().as_millis());
                Err(TransportError::TimedOut)
            };
            assert!(matches!(connections.to(&peer, connect).await, Err(TransportError::TimedOut)));
            tokio::time::advance(Duration::from_millis(10)).await;
        }
        assert_eq!(attempts, [0, 20, 60, 140, 300, 620, 1260, 2260, 3260]);
    }
}
