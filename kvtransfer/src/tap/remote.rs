//! The client with which `kvgate chaos` sends fault plans to a tap.

use std::time::Duration;

use super::{
    calls::{Call, call, dial},
    injector::{Order, signing_key},
    status::Status,
};
use crate::{Address, FaultPlan, Link, TransportError};

/// Why a tap did not do as it was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RemoteError {
    /// The tap cannot be reached.
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The tap's engine has no fault key.
    #[error("it was started without KVTRANSFER_FAULT_KEY")]
    NoKey,
    /// The tap refused the plan, for this reason.
    #[error("{0}")]
    Refused(String),
}

/// The tap of another process.
pub struct RemoteTap {
    link: Link,
    address: Address,
}

impl RemoteTap {
    /// A client of the tap at `address`. It must be made inside a Tokio runtime.
    pub fn new(address: Address) -> Result<Self, TransportError> {
        Ok(Self { link: dial()?, address })
    }

    /// What the tap can inject, and what its ledger lists.
    pub async fn status(&self) -> Result<Status, RemoteError> {
        let status: Option<Status> = call(&self.link, &self.address, &Call::GetStatus).await?;
        status.ok_or(RemoteError::NoKey)
    }

    /// Puts a plan in force for this long, which is at most a minute. The key is not sent.
    pub async fn send(
        &self,
        plan: &FaultPlan,
        lasts: Duration,
        key: &str,
    ) -> Result<(), RemoteError> {
        let order =
            Order { plan: plan.to_string(), lasts, challenge: self.status().await?.challenge };
        let order = postcard::to_stdvec(&order).or(Err(TransportError::Malformed))?;
        let signature = ring::hmac::sign(&signing_key(key), &order);
        let set = Call::SetPlan { order: &order, signature: signature.as_ref() };
        call::<Result<(), String>>(&self.link, &self.address, &set)
            .await?
            .map_err(RemoteError::Refused)
    }
}
