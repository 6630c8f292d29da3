//! The decode leg, up to its whole reply or its stream's first token.

use bytes::Bytes;
use http::Response;
use kvgate_http::{ClientError, Download, is_event_stream};
use kvgate_protocol::Leg;
use tokio::time::{Instant, timeout_at};

use super::{
    aborts::AbortCheck, evidence::Evidence, failure::Failure, guard::Handoff, inbound::Inbound,
    reply::read_answer, stream::EventStream,
};
use crate::{
    dispatch::{DecodeSlot, ReplyGuard},
    engines::Release,
};

pub(crate) enum Content {
    /// A large reply has a guard.
    Whole(Bytes, Option<ReplyGuard>),
    Stream(EventStream),
}

fn failed(error: ClientError) -> Failure {
    Failure::connection(Leg::Decode, &error)
}

pub(crate) async fn run_decode(
    inbound: &Inbound,
    slot: &mut DecodeSlot,
    handoff: Option<&mut Handoff>,
    evidence: &Evidence,
) -> Result<Response<Content>, Failure> {
    let aborts = AbortCheck::begin(inbound, slot.worker()).await;
    // A reply that is not streamed shows nothing until its last token.
    let timeouts = &inbound.config.timeouts;
    let limit = if inbound.request.is_streamed() { timeouts.first_token } else { timeouts.request };
    let deadline = Instant::now() + limit;
    let head = async {
        match handoff {
            Some(handoff) => send_with_handoff(handoff, slot).await,
            None => send_alone(inbound, slot, evidence.salt(inbound)).await,
        }
    };
    let head = timeout_at(deadline, head).await.map_err(|_| Failure::too_slow(Leg::Decode))??;
    if let Some(shim_slot) = slot.shim_slot.take() {
        shim_slot.mark_used();
    }
    if head.status().is_success() && is_event_stream(head.headers()) {
        return Ok(EventStream::begin(inbound, head, aborts, deadline).await?.map(Content::Stream));
    }
    let reply = timeout_at(deadline, read_answer(head, &inbound.budget)).await;
    let reply = reply.map_err(|_| Failure::too_slow(Leg::Decode))??;
    if let Some(aborts) = aborts {
        Box::pin(aborts.finish()).await?;
    }
    Ok(reply.map(|(bytes, guard)| Content::Whole(bytes, guard)))
}

async fn send_alone(
    inbound: &Inbound,
    slot: &DecodeSlot,
    salt: Option<Bytes>,
) -> Result<Response<Download>, Failure> {
    // A shim takes these only over its link. Here they hold the token ids of a chat that is resumed.
    if let Some(shim_slot) = &slot.shim_slot
        && let Some(params) = inbound.request.body.only("kv_transfer_params")
    {
        let offer = shim_slot.offer(&inbound.id, params.bytes().clone(), inbound.config.kv_lease);
        Box::pin(offer).await.map_err(|error| Failure::offer_failed(&error))?;
    }
    let request = inbound.for_decode(slot, salt)?;
    slot.worker().client.start(request).await.map_err(failed)?.await.map_err(failed)
}

async fn send_with_handoff(
    handoff: &mut Handoff,
    slot: &DecodeSlot,
) -> Result<Response<Download>, Failure> {
    let lease = handoff.lease().ok_or_else(Failure::lease_missed)?;
    // A stock engine that has not even sent a stream's headers is not renewing the lease.
    let is_stock = slot.worker().dialect.traits().release != Release::Ticket;
    let head_deadline = (is_stock && lease.inbound.request.is_streamed()).then_some(lease.deadline);
    let request = {
        let body = lease.inbound.body_for(slot.worker())?;
        lease
            .decode_request(lease.salt.clone(), &body, slot.shim_slot.as_ref(), slot.rank())
            .await?
    };

    let call = slot.worker().client.start(request).await.map_err(failed)?;
    // Connecting takes time too.
    if handoff.is_expired() {
        return Err(Failure::lease_missed());
    }
    let call = handoff.send(call, slot);
    match head_deadline {
        Some(deadline) => {
            timeout_at(deadline.into(), call).await.map_err(|_| Failure::lease_missed())?
        }
        None => call.await,
    }
    .map_err(failed)
}
