//! The decode leg, up to its whole reply or its stream's first token.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;
use kvgate_http::{ClientError, Download, ReplyBody, is_event_stream};
use kvgate_protocol::{Leg, reply::Reply};
use tokio::{sync::watch, time::Instant};

use super::{
    aborts::AbortCheck,
    evidence::Evidence,
    failure::Failure,
    guard::Handoff,
    inbound::{Inbound, LegHeaders},
    lease::offer,
    reply::read_answer,
    stream::{EventStream, by},
};
use crate::{
    dispatch::{DecodeSlot, ReplyGuard},
    upstream::Worker,
};

pub(crate) enum Content {
    /// A large reply comes with its charge to the budget.
    Whole(Box<Reply>, Option<ReplyGuard>),
    Stream(EventStream),
}

/// Reads decode's reply until it is known that the answer has begun well.
pub(crate) struct AnswerReader {
    /// For a stream's first token. A reply that is not streamed has only the request's own limit.
    pub(crate) deadline: Option<Instant>,
    /// How long an engine that has begun may keep its first output to itself.
    hidden_output: Duration,
    keep_alive: Option<watch::Sender<Bytes>>,
    aborts: Option<Box<AbortCheck>>,
}

impl AnswerReader {
    /// Call it before the request is sent.
    pub(crate) async fn new(inbound: &Inbound, worker: &Arc<Worker>) -> Self {
        let Inbound { config, request, .. } = inbound;
        let may_hide_output = request.is_streamed() && request.may_hide_output();
        Self {
            aborts: AbortCheck::begin(inbound, worker).await,
            deadline: request.is_streamed().then(|| Instant::now() + config.timeouts.first_token),
            hidden_output: if may_hide_output {
                config.timeouts.hidden_output
            } else {
                Duration::ZERO
            },
            keep_alive: inbound.keep_alive.clone(),
        }
    }

    pub(crate) async fn read(
        self,
        head: Response<impl ReplyBody>,
        slot: &mut DecodeSlot,
    ) -> Result<Response<Content>, Failure> {
        // A 5xx may come from a proxy in front of the shim, so the slot is then cancelled on drop.
        if let Some(shim_slot) = slot.shim_slot.take_if(|_| !head.status().is_server_error()) {
            shim_slot.mark_used();
        }
        let Self { deadline, hidden_output, keep_alive, aborts } = self;
        if head.status().is_success() && is_event_stream(head.headers()) {
            let head = head.map(BodyExt::boxed_unsync);
            let begun = EventStream::begin(head, aborts, deadline, hidden_output, keep_alive);
            return Ok(begun.await?.map(Content::Stream));
        }
        let reply = by(deadline, pin!(read_answer(head, slot))).await??;
        if let Some(aborts) = aborts {
            Box::pin(aborts.finish()).await?;
        }
        Ok(reply.map(|(reply, guard)| Content::Whole(Box::new(reply), guard)))
    }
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
    let reader = AnswerReader::new(inbound, slot.worker()).await;
    let head = match handoff {
        Some(handoff) => by(reader.deadline, pin!(send_with_handoff(handoff, slot))).await,
        None => by(reader.deadline, pin!(send_alone(inbound, slot, evidence.salt(inbound)))).await,
    };
    reader.read(head??, slot).await
}

async fn send_alone(
    inbound: &Inbound,
    slot: &DecodeSlot,
    salt: Option<Bytes>,
) -> Result<Response<Download>, Failure> {
    // A shim takes `kv_transfer_params` only over its link. Here they hold the token ids of a chat
    // that is resumed.
    if let Some(shim_slot) = &slot.shim_slot
        && let Some(params) = inbound.request.body.only("kv_transfer_params")
    {
        offer(shim_slot, &inbound.id, params.splice(&[]), inbound.config.kv_lease).await?;
    }
    let body = inbound.body_alone(slot.worker(), salt);
    let message = inbound.post(slot.worker(), None, &LegHeaders::of(&inbound.id, slot), body);
    message.start().await.map_err(failed)?.await.map_err(failed)
}

async fn send_with_handoff(
    handoff: &mut Handoff,
    slot: &DecodeSlot,
) -> Result<Response<Download>, Failure> {
    let lease = handoff.lease().ok_or_else(Failure::lease_missed)?;
    let (inbound, worker) = (&lease.inbound, slot.worker());
    // A stock engine that has not even sent a stream's headers is not renewing the lease.
    let is_stock = !worker.dialect.capabilities().has_tickets;
    let head_deadline = (is_stock && inbound.request.is_streamed()).then_some(lease.deadline);
    let message = {
        let body = inbound.body_for(worker);
        let members = match &handoff.tapped_members {
            Some(members) => (members, None),
            None => (&lease.members, lease.salt.clone()),
        };
        let body = lease.decode_body(members, &body, slot.shim_slot.as_ref()).await?;
        inbound.post(worker, None, &LegHeaders::of(&lease.request_id, slot), body)
    };
    let call = message.start().await.map_err(failed)?;
    // Connecting takes time too.
    if handoff.is_expired() {
        return Err(Failure::lease_missed());
    }
    let head = by(head_deadline.map(Instant::from), pin!(handoff.send(call, slot))).await;
    head.map_err(|_| Failure::lease_missed())?.map_err(failed)
}
