//! Whether an answer can rest on a late read: one of blocks whose lease had run out.
//!
//! Stock vLLM's decode does not notice such a read. It answers from another request's KV, and keeps
//! that KV in its prefix cache for later requests. So decode's leg gets a cache salt that names the
//! prefill worker and its count of expired leases, as it was before the prefill began. While that
//! count stands, every block under the salt was read in time, whichever replica sent its request.
//! An answer is passed on only if the count still stands after its first token.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvgate_protocol::json::Object;
use kvgate_scheduler::Prompt;
use tokio::time::{sleep, sleep_until};

use super::{
    failure::{Blame, Failure},
    inbound::Inbound,
    lease::less_margin,
};
use crate::{
    config::Config,
    engines::KvSource,
    upstream::{CachedFrom, Epoch, Worker},
};

/// vLLM's `kv_lease_duration` is a number of whole seconds.
const SHORTEST_LEASE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Evidence {
    /// The engines never read late, or find that out themselves.
    NotNeeded,
    /// Prefill's count of expired leases.
    Counter { prefill: Arc<Worker>, epoch: Arc<Epoch>, source: KvSource },
    /// Prefill has no such count. No lease can have run out before this time.
    Clock(Instant),
}

impl Evidence {
    /// For a hand-off that prefill has just made. `epoch` is from before its leg began. Returns
    /// the JSON of decode's cache salt too.
    pub(super) fn of(
        prefill: &Arc<Worker>,
        epoch: Option<Arc<Epoch>>,
        inbound: &Inbound,
        members: &Object,
    ) -> (Self, Option<Bytes>) {
        let late_reads = prefill.dialect.capabilities().late_reads;
        let Some(engine_id) = late_reads.and_then(|it| (it.lender)(members)) else {
            return (Self::NotNeeded, None);
        };
        let (evidence, source) = match epoch {
            Some(epoch) => {
                let source = source_of(prefill, &epoch, engine_id);
                (Self::Counter { prefill: Arc::clone(prefill), epoch, source }, source)
            }
            // Nothing shows what other requests have cached, so this one shares no blocks with them.
            None => {
                let lease = inbound.config.kv_lease.min(SHORTEST_LEASE);
                (Self::Clock(Instant::now() + less_margin(lease)), KvSource(rand::random()))
            }
        };
        (evidence, Some(source.salt(inbound.request.cache_salt().as_deref())))
    }

    /// For a request whose legs another proxy runs. `None` if no answer could be confirmed.
    pub(crate) async fn of_forwarded(prefill: &Arc<Worker>, config: &Config) -> Option<Self> {
        let Some(expired_leases) = prefill.expired_leases(config) else {
            return Some(Self::NotNeeded);
        };
        let Some(epoch) = expired_leases.epoch().await else {
            // That proxy chooses the dialect, so ours may be only the default.
            let engine = prefill.dialect.capabilities().engine;
            let speaks_it = prefill.stated_engine().is_some_and(|it| it.owner == engine.owner);
            return (!speaks_it).then_some(Self::NotNeeded);
        };
        let source = source_of(prefill, &epoch, b"");
        Some(Self::Counter { prefill: Arc::clone(prefill), epoch, source })
    }

    /// For a request that skips prefill: the evidence of the earlier turn whose blocks `decode` has
    /// cached.
    pub(crate) fn of_earlier_turn(decode: &Worker, prompt: &Prompt) -> Self {
        let sources = decode.sources.lock();
        let from = prompt.prefixes().find_map(|prefix| sources.get(prefix));
        from.filter(|from| !from.epoch.has_ended())
            .and_then(|CachedFrom { prefill, epoch, source }| {
                let prefill = prefill.upgrade()?;
                Some(Self::Counter { prefill, epoch: Arc::clone(epoch), source: *source })
            })
            .unwrap_or(Self::NotNeeded)
    }

    /// Keeps this evidence for the next turn of the conversation.
    pub(crate) fn remember(&self, decode: &Worker, prompt: &Prompt) {
        if let Self::Counter { prefill, epoch, source } = self
            && let Some(prefix) = prompt.prefixes().next()
        {
            let from = CachedFrom {
                prefill: Arc::downgrade(prefill),
                epoch: Arc::clone(epoch),
                source: *source,
            };
            decode.sources.lock().insert(prefix, from);
        }
    }

    /// The JSON of `cache_salt`, for a request that is not sent with a hand-off.
    pub(crate) fn salt(&self, inbound: &Inbound) -> Option<Bytes> {
        let Self::Counter { source, .. } = self else { return None };
        Some(source.salt(inbound.request.cache_salt().as_deref()))
    }

    /// Whether it is already certain that no answer could be confirmed.
    pub(super) fn is_void(&self) -> bool {
        match self {
            Self::NotNeeded => false,
            Self::Counter { epoch, .. } => epoch.has_ended(),
            Self::Clock(deadline) => Instant::now() >= *deadline,
        }
    }

    /// Ends when decode's leg is no longer worth waiting for.
    pub(crate) async fn until_void(&self, config: &Config) -> Failure {
        match self {
            Self::NotNeeded => std::future::pending().await,
            Self::Counter { prefill, epoch, .. } => {
                epoch.until_ended().await;
                // Stranded blocks would end the next epoch too, and so on for ever.
                if prefill
                    .dialect
                    .capabilities()
                    .late_reads
                    .is_some_and(|it| it.closing_strands_blocks)
                {
                    Box::pin(sleep(config.kv_lease)).await;
                }
            }
            Self::Clock(deadline) => Box::pin(sleep_until((*deadline).into())).await,
        }
        self.failure()
    }

    /// Call it once decode has given a token. Only then may the client have that token.
    pub(crate) async fn confirm(&self, config: &Config) -> Result<(), Failure> {
        let is_confirmed = match self {
            _ if self.is_void() => false,
            Self::Counter { prefill, epoch, .. } => match prefill.expired_leases(config) {
                Some(expired_leases) => Box::pin(expired_leases.confirm(epoch)).await,
                None => false,
            },
            Self::NotNeeded | Self::Clock(_) => true,
        };
        if is_confirmed { Ok(()) } else { Err(self.failure()) }
    }

    fn failure(&self) -> Failure {
        Failure::unconfirmed_read(match self {
            Self::Clock(_) => Blame::NoEvidence,
            Self::NotNeeded | Self::Counter { .. } => Blame::Lease,
        })
    }
}

fn source_of(prefill: &Worker, epoch: &Epoch, engine_id: &[u8]) -> KvSource {
    // Unless its settings name it, an engine draws a UUID at each start.
    let is_uuid = [8, 13, 18, 23].iter().all(|&at| engine_id.get(at) == Some(&b'-'));
    let epoch_id = epoch.id(is_uuid).map(u64::to_le_bytes);
    KvSource::of(&[prefill.url.as_bytes(), engine_id, epoch_id.as_flattened()])
}
