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
}
