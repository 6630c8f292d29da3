//! Who sent a request, and the log of those who are refused.

use std::{
    net::SocketAddr,
    num::NonZeroU32,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use kvgate_protocol::ApiError;
use parking_lot::Mutex;

use crate::config::{Bucket, ClientKey, Rate};

/// A refusal costs its sender nothing, so anybody could otherwise fill the log.
const REFUSALS_LOGGED: Rate =
    Rate { count: NonZeroU32::new(20).unwrap(), period: Duration::from_secs(1) };
const LOGGED_TEXT_MAX: usize = 128;

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) address: Option<SocketAddr>,
    pub(crate) key: Option<Arc<ClientKey>>,
}

impl Caller {
    pub(super) fn key_name(&self) -> Option<&str> {
        self.key.as_ref().map(|key| &*key.name)
    }

    /// For a refusal that comes before the request has a record.
    pub(crate) fn log_refusal(&self, path: &str, error: &ApiError) {
        let Some(unlogged) = may_log_refusal() else { return };
        tracing::info!(
            path = shortened(path),
            outcome = %error.cause,
            status = error.status.as_u16(),
            client = self.address.map(display),
            key = self.key_name(),
            unlogged_refusals = (unlogged > 0).then_some(unlogged),
            "refused"
        );
    }
}

/// If a refusal may be logged now, returns how many were left out before it.
pub(super) fn may_log_refusal() -> Option<u64> {
    static LOG: LazyLock<Mutex<(Bucket, u64)>> =
        LazyLock::new(|| Mutex::new((Bucket::full(REFUSALS_LOGGED), 0)));
    let (bucket, unlogged) = &mut *LOG.lock();
    if bucket.take(Instant::now()).is_err() {
        *unlogged += 1;
        return None;
    }
    Some(std::mem::take(unlogged))
}

/// As much of a client's text as a log line takes.
pub(super) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LOGGED_TEXT_MAX)]
}
