//! Finds out whose a request is: its key, its tenant, its namespaces and its class.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName};
use kvgate_http::{Key, KeyDigest};
use kvgate_protocol::{ApiError, Isolation, Namespace};
use kvgate_scheduler::{Class, Quota, TenantKey};

use crate::{
    config::{ClientKey, Config, Tenancy, TenantCache},
    dispatch::{Caller, Tenant},
};

/// llm-d's header for the time in which a client wants its first token.
const DEADLINE_HEADER: HeaderName = HeaderName::from_static("x-llm-d-slo-ttft-ms");
/// What SMG's `--trust-tenant-header` reads by default.
const SMG_TENANT_HEADER: HeaderName = HeaderName::from_static("x-smg-tenant-id");

struct Client {
    key: Arc<ClientKey>,
    tenant: Arc<Tenant>,
    namespace: Namespace,
    shared_cache: Option<Namespace>,
}

pub(super) struct Clients {
    by_key: HashMap<KeyDigest, Client>,
    tenancy: Tenancy,
    has_one_tenant: bool,
    needs_salt: bool,
}

impl Clients {
    pub(super) fn new(config: &Config) -> Self {
        let entries = config.keys.clients.iter().map(|key| {
            let digest = key.key.digest();
            let tenant = Tenant {
                name: key.name.as_str().into(),
                key: TenantKey::of_key(digest.as_ref()),
                quota: key.quota,
            };
            let cache = |name: &String| Namespace::default().child("cache", name.as_bytes());
            let client = Client {
                key: Arc::new(key.clone()),
                tenant: Arc::new(tenant),
                namespace: key.namespace(),
                shared_cache: key.shared_cache.as_ref().map(cache),
            };
            (digest, client)
        });
        let by_key = entries.collect();
        let tenancy = config.tenancy.clone();
        let needs_salt =
            tenancy.cache == TenantCache::Separate && has_several_caches(&by_key, &tenancy);
        let has_one_tenant = tenancy.tenant_header.is_none()
            && are_equal(by_key.values().map(|client| client.namespace));
        Self { by_key, tenancy, has_one_tenant, needs_salt }
    }

    /// Fills `caller` in step by step, so that even a refusal can be logged with the key's name.
    pub(super) fn identify(
        &self,
        headers: &HeaderMap,
        caller: &mut Caller,
    ) -> Result<(), ApiError> {
        let client = self.client(headers)?;
        caller.key = client.map(|client| Arc::clone(&client.key));
        let name = self.tenant_name(headers)?;
        caller.tenant = self.tenant(name, client);
        caller.isolation = self.isolation(name, client);
        caller.is_only_tenant = self.has_one_tenant;
        caller.needs_salt = self.needs_salt;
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

    /// `None` if no header is trusted, and empty if the request names no tenant.
    fn tenant_name<'a>(&self, headers: &'a HeaderMap) -> Result<Option<&'a [u8]>, ApiError> {
        let Some(header) = &self.tenancy.tenant_header else { return Ok(None) };
        // A proxy may add its value after one that the client sent.
        match headers.get_all(header).iter().next_back() {
            Some(name) => Ok(Some(name.as_bytes())),
            // Behind a proxy that was set up for SMG, all tenants would otherwise be one.
            None if headers.contains_key(SMG_TENANT_HEADER) => Err(ApiError::invalid(format!(
                "tenants are named by {header}, and not by {SMG_TENANT_HEADER}: see --tenant-header-name"
            ))),
            None => Ok(Some(&[])),
        }
    }

    /// A request that names no tenant has a namespace too. Without one, it could use any salt or id.
    fn isolation(&self, name: Option<&[u8]>, client: Option<&Client>) -> Option<Isolation> {
        let of_key = client.map(|client| client.namespace);
        let ids = match name {
            None => of_key?,
            Some([]) => of_key.unwrap_or_default(),
            Some(name) => of_key.unwrap_or_default().child("tenant", name),
        };
        let cache = client.and_then(|client| client.shared_cache).unwrap_or(ids);
        Some(Isolation { ids, cache: (self.tenancy.cache != TenantCache::Shared).then_some(cache) })
    }

    /// A header names a tenant within its key, so that no client can use another key's tenants.
    fn tenant(&self, name: Option<&[u8]>, client: Option<&Client>) -> Option<Arc<Tenant>> {
        let of_key = client.map(|client| &client.tenant);
        let Some(name) = name else { return of_key.cloned() };
        let text = String::from_utf8_lossy(name);
        let tenant = match of_key {
            Some(of_key) if name.is_empty() => return Some(Arc::clone(of_key)),
            Some(of_key) => Tenant::new(
                &format!("{}/{text}", of_key.name),
                of_key.key.child(name),
                of_key.quota,
            ),
            None if name.is_empty() && self.tenancy.quota == Quota::default() => return None,
            // It is the same tenant as before a reload gave it a quota.
            None if name.is_empty() => Tenant::new("", TenantKey::default(), self.tenancy.quota),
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

fn has_several_caches(by_key: &HashMap<KeyDigest, Client>, tenancy: &Tenancy) -> bool {
    let has_own_cache = |client: &Client| client.shared_cache.is_none();
    let is_divided_by_header = tenancy.tenant_header.is_some()
        && (by_key.is_empty() || by_key.values().any(has_own_cache));
    let caches = by_key.values().map(|client| client.shared_cache.unwrap_or(client.namespace));
    is_divided_by_header || !are_equal(caches)
}

fn are_equal(mut namespaces: impl Iterator<Item = Namespace>) -> bool {
    namespaces.next().is_none_or(|first| namespaces.all(|namespace| namespace == first))
}

/// How long a request is willing to wait in the queue.
pub(super) fn max_wait(headers: &HeaderMap) -> Option<Duration> {
    let millis: f64 = headers.get(DEADLINE_HEADER)?.to_str().ok()?.parse().ok()?;
    Duration::try_from_secs_f64(millis / 1e3).ok().filter(|wait| !wait.is_zero())
}
