//! Clients' keys, and the rate that each may send at.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderMap, Response, StatusCode, header};
use kvgate_protocol::{
    ApiError, Key, KeyDigest,
    http::{Body, set_header},
};
use parking_lot::Mutex;

use crate::config::{ClientKey, Rate};

/// A token bucket, kept as the time at which it is full again.
struct Bucket {
    rate: Rate,
    full_at: Instant,
}

impl Bucket {
    /// Takes one request, or says how long until it could.
    fn take(&mut self, now: Instant) -> Result<(), Duration> {
        let full_at = self.full_at.max(now) + self.rate.period / self.rate.count.get();
        match (full_at - now).checked_sub(self.rate.period) {
            Some(wait) if !wait.is_zero() => return Err(wait),
            _ => self.full_at = full_at,
        }
        Ok(())
    }
}

pub(super) struct Clients(HashMap<KeyDigest, Option<Arc<Mutex<Bucket>>>>);

impl Clients {
    /// A key whose rate has not changed keeps its bucket, so that a reload refills no bucket.
    pub(super) fn new(keys: &[ClientKey], before: Option<&Self>) -> Self {
        let entries = keys.iter().map(|ClientKey { key, rate }| {
            let kept = before.and_then(|before| before.0.get(&key.digest())?.clone());
            let kept = kept.filter(|bucket| Some(bucket.lock().rate) == *rate);
            let new = |rate| Arc::new(Mutex::new(Bucket { rate, full_at: Instant::now() }));
            (key.digest(), kept.or_else(|| rate.map(new)))
        });
        Self(entries.collect())
    }

    /// The answer to a request that must not pass. It comes before the body is read.
    pub(super) fn refusal(&self, headers: &HeaderMap) -> Option<Response<Body>> {
        if self.0.is_empty() {
            return None;
        }
        let count =
            |cause| metrics::counter!("kvgate_refused_total", "cause" => cause).increment(1);
        let Some(bucket) = KeyDigest::presented(headers).and_then(|key| self.0.get(&key)) else {
            count("bad_key");
            return Some(Key::refusal("API").response());
        };
        let wait = bucket.as_ref()?.lock().take(Instant::now()).err()?;
        count("rate_limited");
        let status = StatusCode::TOO_MANY_REQUESTS;
        let mut response =
            ApiError::new(status, "rate_limited", "this key is over its rate").response();
        set_header(response.headers_mut(), header::RETRY_AFTER, Some(wait.as_secs() + 1));
        Some(response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_one_for_each_share_of_the_period() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut bucket = Bucket { rate: "3/min".parse().unwrap(), full_at: start };
        let taken = [0, 0, 0, 0, 19, 20, 20].map(|at| bucket.take(start + at * second).err());
        assert_eq!(taken, [0, 0, 0, 20, 1, 0, 20].map(|wait| (wait > 0).then(|| wait * second)));
        assert_eq!((0..9).filter(|_| bucket.take(start + 9999 * second).is_ok()).count(), 3);
    }
}
