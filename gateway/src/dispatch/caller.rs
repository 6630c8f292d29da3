//! Who sent a request.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use kvgate_protocol::{Isolation, Namespace};
use kvgate_scheduler::{Class, Quota, Sender, TenantKey};

use crate::config::ClientKey;

const LOGGED_TEXT_MAX: usize = 128;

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
}

impl Caller {
    pub(crate) fn key_name(&self) -> Option<&str> {
        self.key.as_ref().map(|key| &*key.name)
    }

    /// Its tenant's name, unless that is the key's.
    pub(crate) fn tenant_name(&self) -> Option<&str> {
        self.tenant
            .as_ref()
            .map(|tenant| &*tenant.name)
            .filter(|&name| Some(name) != self.key_name())
    }

    /// The namespace of its stored responses.
    pub(crate) fn namespace(&self) -> Option<Namespace> {
        self.isolation.map(|isolation| isolation.ids)
    }

    pub(crate) fn sender(&self) -> Sender {
        Sender {
            tenant: self.tenant.as_ref().map(|tenant| tenant.key).unwrap_or_default(),
            class: self.class,
        }
    }

    pub(crate) fn quota(&self) -> Option<Quota> {
        self.tenant.as_ref().map(|tenant| tenant.quota).filter(|&quota| quota != Quota::default())
    }
}

/// As much of a client's text as a log line takes.
pub(crate) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LOGGED_TEXT_MAX)]
}
