//! The gateway's side of a decode shim: describe it once, watch it, and ask things on its link.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::rt::TokioIo;
use kvgate_protocol::{
    http::{Client, Socket},
    shim::{
        Accounts, Action, Cancel, DescribeRequest, GrantDrain, LinkKey, LinkRequest, LinkStatus,
        Offer, Reserve, ShimClient, WatchRequest,
    },
};
use kvtransfer::{Address, Link, TransportError};
use tokio::runtime::Handle;
use tonic::{
    Status, Streaming,
    codegen::Service,
    transport::{Channel, Endpoint},
};

use crate::links::Links;

/// Why a shim did not do as it was asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ShimError {
    #[error("its control plane failed: {0}")]
    Control(String),
    #[error("its link failed: {0}")]
    Link(#[from] TransportError),
    #[error("it answered {}", .0.as_str_name())]
    Refused(LinkStatus),
}

/// Gives gRPC the worker's own kind of connection, with its TLS.
struct Dialer(Client);

impl Service<Uri> for Dialer {
    type Response = TokioIo<Socket>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<TokioIo<Socket>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let client = self.0.clone();
        Box::pin(async move { client.connect_http2().await.map(TokioIo::new) })
    }
}

pub(crate) struct ShimLink {
    pub(crate) incarnation: String,
    control: ShimClient<Channel>,
    link: Link,
    address: Address,
    key: LinkKey,
}

impl ShimLink {
    /// Asks the shim where its link is, and tries the link.
    pub(super) async fn describe(client: &Client, links: &Links) -> Result<Self, ShimError> {
        let failed = |error: &dyn std::error::Error| ShimError::Control(error.to_string());
        let endpoint = Endpoint::try_from(format!("http://{}", client.origin().authority()));
        let endpoint = endpoint.map_err(|it| failed(&it))?;
        let channel = endpoint.connect_with_connector(Dialer(client.clone())).await;
        let channel = channel.map_err(|it| failed(&it))?;
        let mut control = ShimClient::new(channel);
        let reply = control.describe(DescribeRequest {}).await;
        let description = reply.map_err(|it| failed(&it))?.into_inner();
        let address: Address = description.link_address.parse()?;
        let (link, key) = (links.to(&address)?, LinkKey::new(&description.link_key));
        let shim = Self { incarnation: description.incarnation, control, link, address, key };
        match shim.ask("", Duration::ZERO, Action::Cancel(Cancel {})).await {
            Ok(()) | Err(ShimError::Refused(LinkStatus::UnknownSlot)) => Ok(shim),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn watch(&self) -> Result<Streaming<Accounts>, Status> {
        Ok(self.control.clone().watch(WatchRequest { grants_drains: true }).await?.into_inner())
    }

    pub(super) async fn grant_drain(&self) -> Result<(), ShimError> {
        self.ask("", Duration::ZERO, Action::GrantDrain(GrantDrain {})).await
    }

    async fn ask(&self, slot: &str, ttl: Duration, action: Action) -> Result<(), ShimError> {
        let wait = match &action {
            Action::Reserve(reserve) => Duration::from_millis(reserve.wait_ms),
            _ => Duration::ZERO,
        };
        let request = LinkRequest {
            slot: slot.to_owned(),
            ttl_ms: ttl.as_millis() as u64,
            action: Some(action),
        };
        match LinkStatus::of_reply(
            self.link.call(&self.address, self.key.seal(&request), wait).await?,
        ) {
            LinkStatus::Ok => Ok(()),
            status => Err(ShimError::Refused(status)),
        }
    }
}

/// A slot at a shim. Unless it is marked as used, it is cancelled on drop.
pub(crate) struct ShimSlot {
    shim: Arc<ShimLink>,
    pub(crate) name: String,
    reserved: bool,
    pub(crate) used: bool,
}

impl ShimSlot {
    /// A slot that is not reserved. An offer for it counts as one that frees an orphan.
    pub(crate) fn unreserved(shim: Arc<ShimLink>) -> Self {
        Self {
            shim,
            name: format!("{:032x}", rand::random::<u128>()),
            reserved: false,
            used: false,
        }
    }

    /// Waits up to `wait` for a slot, which is then kept for `ttl`. `None` if the shim stays full.
    pub(crate) async fn reserve(
        shim: Arc<ShimLink>,
        ttl: Duration,
        wait: Duration,
    ) -> Result<Option<Self>, ShimError> {
        let mut slot = Self::unreserved(shim);
        let reserve = Action::Reserve(Reserve { wait_ms: wait.as_millis() as u64 });
        match slot.shim.ask(&slot.name, ttl, reserve).await {
            Err(ShimError::Refused(LinkStatus::Full)) => {
                slot.used = true;
                Ok(None)
            }
            outcome => {
                slot.reserved = true;
                outcome.map(|()| Some(slot))
            }
        }
    }

    pub(crate) async fn offer(
        &self,
        request_id: &str,
        members: Bytes,
        ttl: Duration,
    ) -> Result<(), ShimError> {
        let offer =
            Offer { request_id: request_id.to_owned(), members, without_slot: !self.reserved };
        self.shim.ask(&self.name, ttl, Action::Offer(offer)).await
    }
}

impl Drop for ShimSlot {
    fn drop(&mut self) {
        if !self.used
            && let Ok(runtime) = Handle::try_current()
        {
            let (shim, name) = (Arc::clone(&self.shim), std::mem::take(&mut self.name));
            // If this is lost, the slot expires.
            runtime.spawn(async move {
                shim.ask(&name, Duration::ZERO, Action::Cancel(Cancel {})).await
            });
        }
    }
}
