//! Clients' keys, and the rate that each may send at.

use std::{collections::HashMap, sync::Arc, time::Instant};

use http::{HeaderMap, StatusCode};
use kvgate_protocol::{ApiError, Key, KeyDigest};
use parking_lot::Mutex;

use crate::config::{Bucket, ClientKey};

pub(super) struct Client {
    pub(super) key: Arc<ClientKey>,
    bucket: Option<Arc<Mutex<Bucket>>>,
}

impl Client {
    /// Counts one request against the key's rate.
    pub(super) fn take_request(&self) -> Result<(), ApiError> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        bucket.lock().take(Instant::now()).map_err(|wait| {
            let status = StatusCode::TOO_MANY_REQUESTS;
            let error = ApiError::new(status, "rate_limited", "this key is over its rate");
            ApiError { retry_after: Some(wait.as_secs() as u32 + 1), ..error }
        })
    }
}

pub(super) struct Clients(HashMap<KeyDigest, Client>);

impl Clients {
    /// A key whose rate has not changed keeps its bucket, so that a reload refills no bucket.
    pub(super) fn new(keys: &[ClientKey], before: Option<&Self>) -> Self {
        let entries = keys.iter().map(|key| {
            let digest = key.key.digest();
            let kept = before.and_then(|before| before.0.get(&digest)?.bucket.clone());
            let kept = kept.filter(|bucket| Some(bucket.lock().rate) == key.rate);
            let bucket = kept.or_else(|| Some(Arc::new(Mutex::new(Bucket::full(key.rate?)))));
            (digest, Client { key: Arc::new(key.clone()), bucket })
        });
        Self(entries.collect())
    }

    /// Whose key these headers have. `None` if clients need no key.
    pub(super) fn identify(&self, headers: &HeaderMap) -> Result<Option<&Client>, ApiError> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let client = KeyDigest::presented(headers).and_then(|key| self.0.get(&key));
        client.map(Some).ok_or_else(|| Key::refusal("API"))
    }
}
