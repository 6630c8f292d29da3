//! How requests are told apart by tenant and by class.

use http::HeaderName;
use kvgate_scheduler::Quota;

/// How requests are told apart by tenant and by class.
#[derive(Clone, Debug)]
pub struct Tenancy {
    /// The header with which a request asks for a class.
    pub priority_header: HeaderName,
    /// The header that names a tenant, if a trusted proxy sets one.
    pub tenant_header: Option<HeaderName>,
    /// The quota of each such tenant, where clients have no keys.
    pub quota: Quota,
    /// Whether tenants share the engines' prefix caches.
    pub cache: TenantCache,
}

/// Whether tenants share the engines' prefix caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum TenantCache {
    /// Each has its own salt. A request whose engine would ignore the salt is refused.
    Separate,
    /// Each has its own salt. A request whose engine ignores the salt is served all the same.
    BestEffort,
    /// The gateway adds no salt.
    Shared,
}

impl TenantCache {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Separate, Self::BestEffort, Self::Shared];

    /// The name in the settings.
    pub fn name(self) -> &'static str {
        self.into()
    }
}
