//! A cache of one connection for each peer, which reconnects with back-off.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{Address, TransportError, transport::Connection};

const PEERS_MAX: usize = 4096;
const BACKOFF_FIRST: Duration = Duration::from_millis(20);
const BACKOFF_MAX: Duration = Duration::from_secs(1);

/// A closed connection keeps its buffers until it is dropped, which happens at the next sweep.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

type ConnectResult = Result<Arc<dyn Connection>, TransportError>;

#[derive(Default)]
enum State {
    #[default]
    New,
    Connected(Arc<dyn Connection>),
    /// The last attempt failed. Until `retry_at`, callers get its error without a new attempt.
    Failed {
        error: TransportError,
        backoff: Duration,
        retry_at: Instant,
    },
}

impl State {
    /// The cached connection or error, or `None` if a new attempt is due.
    fn cached_result(&self, now: Instant) -> Option<ConnectResult> {
        match self {
            Self::Connected(open) if !open.is_closed() => Some(Ok(Arc::clone(open))),
            Self::Failed { error, retry_at, .. } if now < *retry_at => Some(Err(error.clone())),
            _ => None,
        }
    }

    fn on_attempt(&mut self, result: ConnectResult, now: Instant) {
        let backoff = match self {
            Self::Failed { backoff, .. } => BACKOFF_MAX.min(*backoff * 2),
            _ => BACKOFF_FIRST,
        };
        let failed = |error| Self::Failed { error, backoff, retry_at: now + backoff };
        *self = result.map_or_else(failed, Self::Connected);
    }
}

/// One peer's state. The lock is held while connecting, so that concurrent callers share one
/// attempt.
type Slot = Arc<tokio::sync::Mutex<State>>;

#[derive(Default)]
struct Peers {
    slots: HashMap<Address, Slot>,
    has_sweeper: bool,
}

impl Peers {
    /// Forgets the peers whose connection has closed or whose back-off is over.
    fn sweep(&mut self) {
        let now = Instant::now();
        self.slots.retain(|_, slot| {
            Arc::strong_count(slot) > 1
                || slot.try_lock().is_ok_and(|state| state.cached_result(now).is_some())
        });
    }
}

async fn sweep_until_empty(peers: Weak<Mutex<Peers>>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let Some(peers) = peers.upgrade() else { return };
        let mut peers = peers.lock();
        peers.sweep();
        if peers.slots.is_empty() {
            return *peers = Peers::default();
        }
    }
}

#[derive(Default)]
pub(crate) struct Connections(Arc<Mutex<Peers>>);

impl Connections {
    /// Returns the open connection to `peer`, and awaits `connect` only if there is none.
    pub(crate) async fn to(
        &self,
        peer: &Address,
        connect: impl Future<Output = ConnectResult>,
    ) -> ConnectResult {
        let slot = self.slot(peer)?;
        let mut state = slot.lock().await;
        if let Some(result) = state.cached_result(Instant::now()) {
            return result;
        }
        let result = connect.await;
        state.on_attempt(result.clone(), Instant::now());
        result
    }

    fn slot(&self, peer: &Address) -> Result<Slot, TransportError> {
        let mut peers = self.0.lock();
        if let Some(slot) = peers.slots.get(peer) {
            return Ok(Arc::clone(slot));
        }
        peers.sweep();
        if peers.slots.len() >= PEERS_MAX {
            return Err(TransportError::Busy);
        }
        if !std::mem::replace(&mut peers.has_sweeper, true) {
            tokio::spawn(sweep_until_empty(Arc::downgrade(&self.0)));
        }
        Ok(Arc::clone(peers.slots.entry(peer.clone()).or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Connections {
        pub(crate) fn replace(&self, peer: &Address, with: Arc<dyn Connection>) {
            self.0.lock().slots.insert(peer.clone(), Arc::new(State::Connected(with).into()));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn attempts_to_reach_a_dead_peer_back_off() {
        let connections = Connections::default();
        let start = Instant::now();
        let peer = "verbs://127.0.0.1:1".parse().unwrap();
        let mut attempts = Vec::new();
        for _ in 0..400 {
            let connect = async {
                attempts.push(start.elapsed().as_millis());
                Err(TransportError::TimedOut)
            };
            assert!(matches!(connections.to(&peer, connect).await, Err(TransportError::TimedOut)));
            tokio::time::advance(Duration::from_millis(10)).await;
        }
        assert_eq!(attempts, [0, 20, 60, 140, 300, 620, 1260, 2260, 3260]);

        // No other peer has to come for this one to be forgotten.
        sleep(2 * SWEEP_INTERVAL).await;
        assert_eq!(connections.0.lock().slots.capacity(), 0);
    }
}
