//! Who sent a request, and the log of those who are refused.

use std::{
    collections::HashSet,
    net::SocketAddr,
    num::NonZeroU32,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use kvgate_protocol::{ApiError, Isolation, Namespace};
use kvgate_scheduler::{Bucket, Class, Quota, Rate, Sender, TenantKey};
use parking_lot::Mutex;

use crate::config::ClientKey;

/// A refusal costs its sender nothing, so anybody could otherwise fill the log.
const REFUSALS_LOGGED: Rate =
    Rate { count: NonZeroU32::new(20).unwrap(), period: Duration::from_secs(1) };
const LOGGED_TEXT_MAX: usize = 128;
/// Further tenants share one label in the metrics.
const TENANT_LABELS_MAX: usize = 100;

#[derive(Clone, Default)]
pub(crate) struct Caller {
    pub(crate) address: Option<SocketAddr>,
    pub(crate) key: Option<Arc<ClientKey>>,
    pub(crate) tenant: Option<Arc<Tenant>>,
    /// `None` if the gateway has no tenants.
    pub(crate) isolation: Option<Isolation>,
    /// Whether every key of the gateway is its tenant's.
    pub(crate) is_only_tenant: bool,
    /// Whether its request must be refused if the engine would ignore its cache salt.
    pub(crate) needs_salt: bool,
    pub(crate) class: Class,
    /// How long it is willing to wait in the queue.
    pub(crate) max_wait: Option<Duration>,
}

/// A client's key, or a name that a trusted proxy has given.
pub(crate) struct Tenant {
    pub(crate) name: Arc<str>,
    pub(crate) key: TenantKey,
    pub(crate) quota: Quota,
}

impl Tenant {
    pub(crate) fn new(name: &str, key: TenantKey, quota: Quota) -> Self {
        Self { name: shortened(name).into(), key, quota }
    }

    /// Its name in the metrics.
    pub(super) fn label(&self) -> Arc<str> {
        static LABELS: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);
        static OTHER: LazyLock<Arc<str>> = LazyLock::new(|| "other".into());
        let mut labels = LABELS.lock();
        if labels.len() < TENANT_LABELS_MAX {
            labels.insert(Arc::clone(&self.name));
        }
        Arc::clone(labels.get(&self.name).unwrap_or(&OTHER))
    }
}

impl Caller {
    pub(super) fn key_name(&self) -> Option<&str> {
        self.key.as_ref().map(|key| &*key.name)
    }

    /// Its tenant's name, unless that is the key's.
    pub(super) fn tenant_name(&self) -> Option<&str> {
        self.tenant
            .as_ref()
            .map(|tenant| &*tenant.name)
            .filter(|&name| Some(name) != self.key_name())
    }

    /// The namespace of its stored responses.
    pub(super) fn namespace(&self) -> Option<Namespace> {
        self.isolation.map(|isolation| isolation.ids)
    }

    pub(super) fn sender(&self) -> Sender {
        Sender {
            tenant: self.tenant.as_ref().map(|tenant| tenant.key).unwrap_or_default(),
            class: self.class,
        }
    }

    pub(super) fn quota(&self) -> Option<Quota> {
        self.tenant.as_ref().map(|tenant| tenant.quota).filter(|&quota| quota != Quota::default())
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
            tenant = self.tenant_name(),
            unlogged_refusals = (unlogged > 0).then_some(unlogged),
            "refused"
        );
    }
}

/// If a refusal may be logged now, returns how many were left out before it.
pub(super) fn may_log_refusal() -> Option<u64> {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    static LOG: LazyLock<Mutex<(Bucket, u64)>> = LazyLock::new(Mutex::default);
    let now = STARTED.elapsed();
    let (bucket, unlogged) = &mut *LOG.lock();
    if bucket.wait(Some(REFUSALS_LOGGED), now).is_some() {
        *unlogged += 1;
        return None;
    }
    bucket.take(Some(REFUSALS_LOGGED), 1, now);
    Some(std::mem::take(unlogged))
}

/// As much of a client's text as a log line takes.
pub(super) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LOGGED_TEXT_MAX)]
}
