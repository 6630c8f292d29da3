//! Finds out whose a request is: its key, its tenant and its class.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName};
use kvgate_protocol::{ApiError, Key, KeyDigest};
use kvgate_scheduler::{Class, Quota, TenantKey};

use crate::{
    config::{ClientKey, Config, Tenancy},
    proxy::{Caller, Tenant},
};

/// llm-d's header for the time in which a client wants its first token.
const DEADLINE_HEADER: HeaderName = HeaderName::from_static("x-llm-d-slo-ttft-ms");

struct Client {
    key: Arc<ClientKey>,
    tenant: Arc<Tenant>,
}

pub(super) struct Clients {
    by_key: HashMap<KeyDigest, Client>,
    tenancy: Tenancy,
}

impl Clients {
    pub(super) fn new(config: &Config) -> Self {
        let entries = config.keys.clients.iter().map(|key| {
            let digest = key.key.digest();
            let tenant = Tenant {
                name: key.name.as_str().into(),
                key: TenantKey::default().child(digest.as_ref()),
                quota: key.quota,
            };
            (digest, Client { key: Arc::new(key.clone()), tenant: Arc::new(tenant) })
        });
        Self { by_key: entries.collect(), tenancy: config.tenancy.clone() }
    }

    /// Fills `caller` in, as far as it gets, so that a refusal can be logged with the key's name.
    pub(super) fn identify(
        &self,
        headers: &HeaderMap,
        caller: &mut Caller,
    ) -> Result<(), ApiError> {
        let client = self.client(headers)?;
        caller.key = client.map(|client| Arc::clone(&client.key));
        caller.tenant = self.tenant(headers, client);
        let highest = client.map_or(Class::Interactive, |client| client.key.class);
        caller.class = self.class(headers)?.max(highest);
        Ok(())
    }

    /// `None` if clients need no key.
    fn client(&self, headers: &HeaderMap) -> Result<Option<&Client>, ApiError> {
        if self.by_key.is_empty() {
            return Ok(None);
        }
        let client = KeyDigest::presented(headers).and_then(|key| self.by_key.get(&key));
        client.map(Some).ok_or_else(|| Key::refusal("API"))
    }

    /// A header names a tenant within its key, so that no client can use another key's tenants.
    fn tenant(&self, headers: &HeaderMap, client: Option<&Client>) -> Option<Arc<Tenant>> {
        let of_key = client.map(|client| &client.tenant);
        let Some(header) = &self.tenancy.tenant_header else { return of_key.cloned() };
        // A proxy may add its value after one that the client sent.
        let name =
            headers.get_all(header).iter().next_back().map_or(&[][..], |name| name.as_bytes());
        let text = String::from_utf8_lossy(name);
        let tenant = match of_key {
            Some(of_key) if name.is_empty() => return Some(Arc::clone(of_key)),
            Some(of_key) => Tenant::new(
                &format!("{}/{text}", of_key.name),
                of_key.key.child(name),
                of_key.quota,
            ),
            None if name.is_empty() && self.tenancy.quota == Quota::default() => return None,
            None => Tenant::new(&text, TenantKey::default().child(name), self.tenancy.quota),
        };
        Some(Arc::new(tenant))
    }

    fn class(&self, headers: &HeaderMap) -> Result<Class, ApiError> {
        let header = &self.tenancy.priority_header;
        let Some(name) = headers.get(header).filter(|name| !name.is_empty()) else {
            return Ok(Class::Default);
        };
        let unknown =
            || ApiError::invalid(format!("{header}: expected interactive, default or bulk"));
        Class::named(name.as_bytes()).ok_or_else(unknown)
    }
}

/// How long a request is willing to wait in the queue.
pub(super) fn max_wait(headers: &HeaderMap) -> Option<Duration> {
    let millis: f64 = headers.get(DEADLINE_HEADER)?.to_str().ok()?.parse().ok()?;
    Duration::try_from_secs_f64(millis / 1e3).ok().filter(|wait| !wait.is_zero())
}
