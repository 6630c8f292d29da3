//! The gateway's side of a decode shim: its gRPC control plane, and the slots on its link.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::Uri;
use hyper_util::rt::TokioIo;
use kvgate_http::Client;
use kvgate_protocol::shim::{
    Accounts, Action, Cancel, DescribeRequest, GrantDrain, LinkKey, LinkRequest, LinkStatus, Offer,
    Reserve, ShimClient, WatchRequest,
};
use kvtransfer::{Address, Dialer as Links, Link, TransportError};
use tokio::{runtime::Handle, time::sleep};
use tonic::{
    Code, Status, Streaming,
    transport::{Channel, Endpoint},
};

/// A cancel that gets no answer is sent up to this many times, since the slot stays taken until one
/// arrives.
const CANCEL_ATTEMPTS: usize = 6;
const CANCEL_PAUSE: Duration = Duration::from_secs(1);

/// Why a shim did not do as it was asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ShimError {
    #[error("its control plane failed: {0}")]
    Control(String),
    #[error(
        "it speaks another version of the control plane: upgrade the older side, one release at a time"
    )]
    Version,
    #[error("its link failed: {0}")]
    Link(#[from] TransportError),
    #[error("it answered {}", .0.as_str_name())]
    Refused(LinkStatus),
}

pub(crate) struct ShimLink {
    pub(crate) incarnation: String,
    /// The requests that the shim gives its engine at once, from all gateways together.
    pub(crate) slots: usize,
    control: ShimClient<Channel>,
    link: Link,
    address: Address,
    key: LinkKey,
}

impl ShimLink {
    /// Asks the shim where its link is, and tries the link.
    pub(crate) async fn connect(client: &Client, links: &Links) -> Result<Self, ShimError> {
        let failed = |error: &dyn std::error::Error| ShimError::Control(error.to_string());
        // The channel connects through the worker's HTTP client, which adds the TLS.
        let http = client.clone();
        let dialer = tower::service_fn(move |_: Uri| {
            let http = http.clone();
            async move { http.connect_http2().await.map(TokioIo::new) }
        });
        let url = client.origin().clone().with_tls(false).to_string();
        let url: Uri = url.parse().map_err(|error| failed(&error))?;
        let channel = Endpoint::from(url.clone()).connect_with_connector(dialer).await;
        let mut control = ShimClient::with_origin(channel.map_err(|error| failed(&error))?, url);
        let reply = control.describe(DescribeRequest {}).await;
        let description = match reply {
            Ok(reply) => reply.into_inner(),
            // The version is in the name of the gRPC package.
            Err(status) if status.code() == Code::Unimplemented => return Err(ShimError::Version),
            Err(status) => return Err(failed(&status)),
        };
        let address: Address = description.link_address.parse()?;
        let shim = Self {
            incarnation: description.incarnation,
            slots: description.slots as usize,
            control,
            link: links.link_to(&address)?,
            address,
            key: LinkKey::new(&description.link_key),
        };
        shim.cancel("").await?;
        Ok(shim)
    }

    pub(crate) async fn watch(&self) -> Result<Streaming<Accounts>, Status> {
        Ok(self.control.clone().watch(WatchRequest { grants_drains: true }).await?.into_inner())
    }

    pub(crate) async fn grant_drain(&self) -> Result<(), ShimError> {
        self.call("", Duration::ZERO, Action::GrantDrain(GrantDrain {})).await
    }

    async fn cancel(&self, slot: &str) -> Result<(), ShimError> {
        match self.call(slot, Duration::ZERO, Action::Cancel(Cancel {})).await {
            Err(ShimError::Refused(LinkStatus::UnknownSlot)) => Ok(()),
            outcome => outcome,
        }
    }

    async fn call(&self, slot: &str, ttl: Duration, action: Action) -> Result<(), ShimError> {
        let wait = match &action {
            Action::Reserve(reserve) => Duration::from_millis(reserve.wait_ms),
            _ => Duration::ZERO,
        };
        let request = LinkRequest {
            slot: slot.to_owned(),
            ttl_ms: ttl.as_millis() as u64,
            action: Some(action),
        };
        let reply = self.link.call(&self.address, self.key.seal(&request), wait).await?;
        match LinkStatus::of_reply(reply) {
            LinkStatus::Ok => Ok(()),
            status => Err(ShimError::Refused(status)),
        }
    }
}

/// A slot at a shim. It is cancelled on drop, unless a request has used it.
pub(crate) struct ShimSlot {
    shim: Arc<ShimLink>,
    name: String,
    is_reserved: bool,
    needs_cancel: bool,
}

impl ShimSlot {
    /// For a request that only frees an orphan's blocks. The shim keeps other slots for those.
    pub(crate) fn unreserved(shim: Arc<ShimLink>) -> Self {
        let name = format!("{:032x}", rand::random::<u128>());
        Self { shim, name, is_reserved: false, needs_cancel: true }
    }

    /// Waits up to `wait` for a slot, which is then kept for `ttl`. `None` if the shim stays full.
    pub(crate) async fn reserve(
        shim: Arc<ShimLink>,
        ttl: Duration,
        wait: Duration,
    ) -> Result<Option<Self>, ShimError> {
        let mut slot = Self::unreserved(shim);
        slot.is_reserved = true;
        let reserve = Action::Reserve(Reserve { wait_ms: wait.as_millis() as u64 });
        match slot.shim.call(&slot.name, ttl, reserve).await {
            Err(ShimError::Refused(LinkStatus::Full)) => {
                slot.needs_cancel = false;
                Ok(None)
            }
            outcome => outcome.map(|()| Some(slot)),
        }
    }

    /// The name by which the HTTP request refers to this slot.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Gives the shim the hand-off's members, which it splices into the request.
    pub(crate) async fn offer(
        &self,
        request_id: &str,
        members: Bytes,
        ttl: Duration,
    ) -> Result<(), ShimError> {
        let offer =
            Offer { request_id: request_id.to_owned(), members, without_slot: !self.is_reserved };
        self.shim.call(&self.name, ttl, Action::Offer(offer)).await
    }

    /// The shim has answered the request that named the slot, and frees the slot when that ends.
    pub(crate) fn mark_used(mut self) {
        self.needs_cancel = false;
    }
}

impl Drop for ShimSlot {
    fn drop(&mut self) {
        let Some(runtime) = self.needs_cancel.then(Handle::try_current).and_then(Result::ok) else {
            return;
        };
        let shim = Arc::clone(&self.shim);
        let name = std::mem::take(&mut self.name);
        runtime.spawn(async move {
            for _ in 0..CANCEL_ATTEMPTS {
                if !matches!(shim.cancel(&name).await, Err(ShimError::Link(_))) {
                    return;
                }
                sleep(CANCEL_PAUSE).await;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use kvgate_http::{Listener, full};
    use tokio_util::sync::CancellationToken;

    use super::*;

    #[tokio::test]
    async fn a_shim_of_another_version_is_named_as_such() {
        let shim = Listener::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let client =
            Client::new(shim.address().to_string().parse().unwrap(), Duration::from_secs(20));
        let refuse = async |_| Status::unimplemented("").into_http::<()>().map(|()| full(""));
        tokio::spawn(shim.serve(CancellationToken::new(), refuse));
        let connected = ShimLink::connect(&client, &Links::new(Default::default())).await;
        assert!(matches!(connected, Err(ShimError::Version)), "{:?}", connected.err());
    }
}
