//! A client's key, with which the gateway reads the pages of a worker that it has no key for.

use std::{collections::VecDeque, time::Duration};

use http::{HeaderMap, HeaderName, StatusCode, header};
use kvgate_http::Client;
use parking_lot::Mutex;
use tokio::time::timeout;
use twox_hash::XxHash3_64;

const REFUSED_KEYS_MAX: usize = 64;

/// The headers of a request that may hold a key.
#[derive(Clone)]
pub(crate) struct Credentials(pub(super) HeaderMap);

impl Credentials {
    /// `None` if the request has no key.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let names = [header::AUTHORIZATION, HeaderName::from_static("x-api-key")];
        let present = names.into_iter().filter_map(|name| {
            // A copy, since the value itself would keep the client's whole buffer alive.
            let mut value = http::HeaderValue::from_bytes(headers.get(&name)?.as_bytes()).ok()?;
            value.set_sensitive(true);
            Some((name, value))
        });
        Some(Self(present.collect())).filter(|credentials| !credentials.0.is_empty())
    }

    fn digest(&self) -> u64 {
        let values = self.0.values();
        values.fold(0, |seed, value| XxHash3_64::oneshot_with_seed(seed, value.as_bytes()))
    }
}

pub(crate) fn is_refusal(status: StatusCode) -> bool {
    matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

/// What a worker has said to a client's key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyVerdict {
    /// The worker has a key now, this one or another client's.
    Unlocked,
    Refused,
    Unknown,
}

/// The key is kept only in memory, and is sent only to the worker that has accepted it.
#[derive(Default)]
pub(crate) struct BorrowedKey {
    accepted: Mutex<Option<Credentials>>,
    /// Digests of the keys that the worker has refused since its last check.
    refused: Mutex<VecDeque<u64>>,
    /// A worker is asked about one key at a time.
    offer_lock: tokio::sync::Mutex<()>,
}

impl BorrowedKey {
    pub(crate) fn get(&self) -> Option<Credentials> {
        self.accepted.lock().clone()
    }

    /// A check was refused. `had_key` says whether it had the borrowed key.
    pub(crate) fn on_check_refused(&self, had_key: bool) {
        self.accepted.lock().take_if(|_| had_key);
        self.refused.lock().clear();
    }

    /// Whether an offer of this key would have to wait, or would tell nothing new.
    pub(crate) fn is_settled_or_busy(&self, credentials: &Credentials) -> bool {
        self.known_verdict(credentials).is_some() || self.offer_lock.try_lock().is_err()
    }

    fn known_verdict(&self, credentials: &Credentials) -> Option<KeyVerdict> {
        if self.accepted.lock().is_some() {
            return Some(KeyVerdict::Unlocked);
        }
        self.refused.lock().contains(&credentials.digest()).then_some(KeyVerdict::Refused)
    }

    /// Keeps the key if the worker lists its models to it.
    pub(crate) async fn offer(
        &self,
        client: &Client,
        credentials: &Credentials,
        limit: Duration,
    ) -> KeyVerdict {
        let ask = async {
            let _offer_lock = self.offer_lock.lock().await;
            if let Some(verdict) = self.known_verdict(credentials) {
                return verdict;
            }
            let reply = client.get_with("/v1/models", credentials.0.clone()).await;
            match reply.map(|reply| reply.status()) {
                Ok(status) if is_refusal(status) => {
                    let mut refused = self.refused.lock();
                    refused.truncate(REFUSED_KEYS_MAX - 1);
                    refused.push_front(credentials.digest());
                    KeyVerdict::Refused
                }
                // A proxy that has let the key through may have no such page behind it.
                Ok(status) if status.is_success() || status == StatusCode::NOT_FOUND => {
                    *self.accepted.lock() = Some(credentials.clone());
                    KeyVerdict::Unlocked
                }
                _ => KeyVerdict::Unknown,
            }
        };
        timeout(limit, ask).await.unwrap_or(KeyVerdict::Unknown)
    }
}
