//! Closes a decode leg that is not streamed, on vLLM's Mooncake connector.
//!
//! When such a request is cancelled, decode asks for its blocks a second time. Prefill no longer
//! has them, and one of its 20 senders then waits 480 s for them. A prefill of one token under the
//! same transfer id gives that sender something to send. It must not come while the first blocks
//! are still held: it would take their place, and they would never be freed.

use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use kvgate_protocol::{
    Leg,
    dialect::{Mooncake, tiny_request},
    http::Call,
    json::Object,
};
use tokio::time::{sleep, timeout};

use super::{lease::Lease, reply::read_whole};
use crate::upstream::{ShimSlot, Worker};

/// Time for decode to tokenize a long prompt, and for a large transfer to end.
const FETCH_TIME: Duration = Duration::from_secs(1);
/// How long decode may take to show that it has seen the cancellation.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// `None` if a sender of prefill may have been left waiting.
pub(super) async fn close(lease: &Lease, mut leg: Call) -> Option<()> {
    let decode = lease.sent_to.as_ref()?;
    // Decode and prefill's senders both take requests in order. So once a later hand-off has gone
    // through, this request's has been fetched.
    let fetched = async {
        sleep(FETCH_TIME).await;
        if probe_handoff(lease, decode).await.is_none() {
            // It is then safe only to let the request run to its end.
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        _ = &mut leg => return Some(()),
        fetched = timeout(lease.inbound.config.timeouts.request, fetched) => fetched.ok()?,
    }
    drop(leg);
    // If the first transfer is still under way, decode's second request ends it.
    let _ = timeout(CANCEL_TIMEOUT, ask_decode(lease, decode, None)).await;
    let prefill = prefill_one_token(lease, &lease.members);
    timeout(lease.inbound.config.timeouts.first_token, prefill).await.ok()?
}

async fn probe_handoff(lease: &Lease, decode: &Worker) -> Option<()> {
    let members = Mooncake::for_another_transfer(&lease.members, decode.nonce())?;
    prefill_one_token(lease, &members).await?;
    ask_decode(lease, decode, Some(&members)).await
}

async fn prefill_one_token(lease: &Lease, members: &Object) -> Option<()> {
    let body = Mooncake::tiny_prefill(lease.inbound.request.body.get("model"), members)?;
    let mut request = lease.inbound.upstream(body, &lease.request_id, lease.prefill_rank);
    *request.uri_mut() = Uri::from_static("/v1/completions");
    read_whole(Leg::Prefill, lease.prefill().client.send(request).await.ok()?).await.ok().map(drop)
}

/// Asks for one token, and waits for it.
async fn ask_decode(lease: &Lease, decode: &Worker, members: Option<&Object>) -> Option<()> {
    let body = tiny_request(lease.inbound.request.body.get("model")).ok()?;
    let none = Object::parse(Bytes::from_static(b"{}")).ok()?;
    let shim_slot = decode.shim().map(ShimSlot::unreserved);
    let request = lease.decode_request(
        members.unwrap_or(&none),
        &body,
        shim_slot.as_ref(),
        lease.decode_rank,
    );
    let mut request = request.await.ok()?;
    *request.uri_mut() = Uri::from_static("/v1/completions");
    read_whole(Leg::Decode, decode.client.send(request).await.ok()?).await.ok().map(drop)
}
