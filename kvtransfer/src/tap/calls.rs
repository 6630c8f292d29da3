//! The calls to a tap's control address, from other taps, the gateway and `kvgate chaos`.

use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Address, Ledger, Link, LinkConfig, Record, TransportError, TransportKind, lease::wire,
};

/// Variants are encoded by position, so a new one goes at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum Call<'a> {
    /// Answered with whether the request's blocks are held.
    IsHeld { request: &'a str },
    /// Carries a [`Record`] as text.
    Report { request: &'a str, record: &'a str },
    /// Answered with the request's record as text, if it has one.
    GetRecord { request: &'a str },
    /// Answered with a [`Status`](super::Status), if the tap has a fault key.
    GetStatus,
    /// Carries a signed fault plan. Answered with the reason, if the plan is refused.
    SetPlan { order: &'a [u8], signature: &'a [u8] },
}

/// Plain TCP with no authentication, like the engine's own side channel on the same host.
pub(super) fn link_config() -> LinkConfig {
    LinkConfig { transport: Some(TransportKind::Tcp), insecure: true, ..LinkConfig::default() }
}

/// A link for calls to taps. Its connections are not the engine's, so they stay off its ledger.
pub(crate) fn dial() -> Result<Link, TransportError> {
    Link::dial_only(&link_config(), &Ledger::new(0))
}

pub(super) async fn call<T: DeserializeOwned>(
    link: &Link,
    tap: &Address,
    call: &Call<'_>,
) -> Result<T, TransportError> {
    wire::decode(&link.call(tap, wire::encode(call), Duration::ZERO).await?)
}

pub(crate) async fn record_of(
    link: &Link,
    tap: &Address,
    request: &str,
) -> Result<Option<Record>, TransportError> {
    let text: Option<String> = call(link, tap, &Call::GetRecord { request }).await?;
    text.map(|text| Record::parse(text.as_bytes()).ok_or(TransportError::Malformed)).transpose()
}
