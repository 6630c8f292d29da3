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

use kvgate_protocol::{
    ApiError,
    dialect::{KvTransfer, Release},
    json::{self, Edit, Object},
};
use ring::digest::{Context, SHA256};
use tokio::time::{sleep, sleep_until};

use super::{
    failure::{Blame, Failure},
    inbound::Inbound,
    lease::less_margin,
};
use crate::{
    config::Config,
    upstream::{Epoch, Worker},
};

/// vLLM's `kv_lease_duration` is a number of whole seconds.
const SHORTEST_LEASE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) enum Evidence {
    /// The engines never read late, or find that out themselves.
    #[default]
    NotNeeded,
    /// Prefill's count of expired leases.
    Counter(Arc<Worker>, Arc<Epoch>),
    /// Prefill has no such count. No lease can have run out before this time.
    Clock(Instant),
}

impl Evidence {
    /// For a hand-off that prefill has just made. `epoch` is from before its leg began. Returns the
    /// hand-off's members too, with decode's cache salt.
    pub(super) fn of(
        prefill: &Arc<Worker>,
        epoch: Option<Arc<Epoch>>,
        inbound: &Inbound,
        members: Object,
    ) -> Result<(Self, Object), ApiError> {
        if !prefill.dialect.traits().may_read_late || KvTransfer::tickets(&members).is_some() {
            return Ok((Self::NotNeeded, members));
        }
        let (evidence, epoch_id) = match epoch {
            Some(epoch) => (Self::Counter(Arc::clone(prefill), Arc::clone(&epoch)), epoch.id()),
            // Nothing shows what other requests have cached, so this one shares no blocks with them.
            None => {
                let lease = inbound.config.kv_lease.min(SHORTEST_LEASE);
                (Self::Clock(Instant::now() + less_margin(lease)), rand::random())
            }
        };
        let engine_id = json::get(members.bytes(), &["kv_transfer_params", "remote_engine_id"]);
        let salt = salt_of([
            prefill.url.as_bytes(),
            engine_id.unwrap_or_default(),
            bytemuck::bytes_of(&epoch_id.map(u64::to_le)),
            inbound.request.body.get("cache_salt").unwrap_or_default(),
        ]);
        let salted = members.splice(&[Edit::Set("cache_salt", salt.into())]);
        Ok((evidence, Object::parse(salted.into_bytes())?))
    }

    /// Whether it is already certain that no answer could be confirmed.
    pub(super) fn is_void(&self) -> bool {
        match self {
            Self::NotNeeded => false,
            Self::Counter(_, epoch) => epoch.has_ended(),
            Self::Clock(deadline) => Instant::now() >= *deadline,
        }
    }

    /// Ends when decode's leg is no longer worth waiting for.
    pub(crate) async fn until_void(&self, config: &Config) -> Failure {
        match self {
            Self::NotNeeded => std::future::pending().await,
            Self::Counter(prefill, epoch) => {
                epoch.until_ended().await;
                // In push mode, the blocks of a request that is closed in decode's queue wait out
                // their lease. That would end the next epoch too, and so on for ever.
                if prefill.dialect.traits().release == Release::CappedDecode {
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
            Self::Counter(prefill, epoch) => {
                Box::pin(prefill.expired_leases.confirm(epoch, prefill, config)).await
            }
            Self::NotNeeded | Self::Clock(_) => true,
        };
        if is_confirmed { Ok(()) } else { Err(self.failure()) }
    }

    fn failure(&self) -> Failure {
        Failure::unconfirmed_read(match self {
            Self::Clock(_) => Blame::NoEvidence,
            Self::NotNeeded | Self::Counter(..) => Blame::Lease,
        })
    }
}

/// A JSON string. The hash is cryptographic, since a client chooses the last part.
fn salt_of(parts: [&[u8]; 4]) -> String {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    let digest = hash.finish();
    let half = digest.as_ref().first_chunk().copied().unwrap_or_default();
    format!("\"{:032x}\"", u128::from_be_bytes(half))
}
