//! The decode leg, up to its whole reply or its stream's first event.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Response, header};
use hyper::body::Body;
use kvgate_protocol::{
    Leg,
    dialect::Release,
    http::{BodyError, ClientError, Download, is_event_stream, strip_hop_by_hop},
    reply::Events,
    sse::{self, Framer},
};
use tokio::time::{Instant, timeout, timeout_at};

use super::{failure::Failure, guard::Handoff, inbound::Inbound, reply::read_answer};
use crate::dispatch::{DecodeSlot, ReplyGuard};

/// Comments before the first event are keep-alives, which an operator has turned on for the proxies
/// between us and the client. They are held back this long, or up to this size, in case the engine's
/// failure follows. After that the answer has begun, and is not tried again.
const PREAMBLE_TIME_MAX: Duration = Duration::from_secs(1);
const PREAMBLE_BYTES_MAX: usize = 4096;

pub(crate) enum Content {
    /// A large reply has a guard.
    Whole(Bytes, Option<ReplyGuard>),
    Stream(EventStream),
}

/// A worker's stream, in whole events.
pub(crate) struct EventStream {
    /// The events that were read to see that the stream begins well.
    first: Bytes,
    /// False if those are only comments.
    pub(crate) has_data: bool,
    download: Download,
    framer: Framer,
}

impl EventStream {
    /// `None` at the end. A last event that is cut short is dropped.
    pub(crate) fn poll_events(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Failure>>> {
        let mut events = std::mem::take(&mut self.first);
        while events.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut self.download).poll_frame(cx)) else {
                return Poll::Ready(None);
            };
            let frame = frame.map_err(|error| failed(BodyError::from(error).into()))?;
            let pushed = self.framer.push(frame.into_data().unwrap_or_default());
            events = pushed
                .map_err(|_| Failure::bad_reply(Leg::Decode, "sent an event that is too large"))?;
        }
        Poll::Ready(Some(Ok(events)))
    }
}

fn failed(error: ClientError) -> Failure {
    Failure::connection(Leg::Decode, &error)
}

pub(crate) async fn run_decode(
    inbound: &Inbound,
    slot: &mut DecodeSlot,
    handoff: Option<&mut Handoff>,
) -> Result<Response<Content>, Failure> {
    let reply = async {
        let head = match handoff {
            Some(handoff) => send_with_handoff(handoff, slot).await?,
            None => send_alone(inbound, slot).await?,
        };
        if let Some(shim_slot) = slot.shim_slot.take() {
            shim_slot.mark_used();
        }
        if head.status().is_success() && is_event_stream(head.headers()) {
            return first_event(head).await;
        }
        Ok(read_answer(head, &inbound.budget)
            .await?
            .map(|(bytes, guard)| Content::Whole(bytes, guard)))
    };
    // A reply that is not streamed shows nothing until its last token, so only the request's own
    // timeout applies to it.
    if !inbound.request.is_streamed() {
        return reply.await;
    }
    let limit = inbound.config.timeouts.first_token;
    timeout(limit, reply).await.map_err(|_| Failure::too_slow(Leg::Decode))?
}

async fn send_alone(inbound: &Inbound, slot: &DecodeSlot) -> Result<Response<Download>, Failure> {
    // A shim takes these only over its link. Here they hold the token ids of a chat that is resumed.
    if let Some(shim_slot) = &slot.shim_slot
        && let Some(params) = inbound.request.body.only("kv_transfer_params")
    {
        let offer = shim_slot.offer(&inbound.id, params.bytes().clone(), inbound.config.kv_lease);
        Box::pin(offer).await.map_err(|error| Failure::offer_failed(&error))?;
    }
    let request = inbound.for_decode(slot)?.map(Into::into);
    slot.worker().client.start(request).await.map_err(failed)?.await.map_err(failed)
}

async fn send_with_handoff(
    handoff: &mut Handoff,
    slot: &DecodeSlot,
) -> Result<Response<Download>, Failure> {
    let lease = handoff.lease().ok_or_else(Failure::lease_missed)?;
    // A stock engine keeps the lease alive only once it has the request. A stream's headers show that.
    let is_stock = slot.worker().dialect.traits().release != Release::Ticket;
    let head_deadline = (is_stock && lease.inbound.request.is_streamed()).then_some(lease.deadline);
    let request = {
        let body = lease.inbound.body_for(slot.worker())?;
        lease.decode_request(&body, slot.shim_slot.as_ref(), slot.rank()).await?
    };

    let call = slot.worker().client.start(request).await.map_err(failed)?;
    // Connecting takes time too.
    if handoff.is_expired() {
        return Err(Failure::lease_missed());
    }
    handoff.on_sent(slot.worker());
    let head = match head_deadline {
        Some(deadline) => {
            timeout_at(deadline.into(), call).await.map_err(|_| Failure::lease_missed())?
        }
        None => call.await,
    };
    handoff.on_decode_reacted();
    head.map_err(failed)
}

/// Holds the headers back until there is an event, since a stream may open with its own failure.
async fn first_event(reply: Response<Download>) -> Result<Response<Content>, Failure> {
    let (mut head, download) = reply.into_parts();
    strip_hop_by_hop(&mut head.headers);
    let mut stream =
        EventStream { first: Bytes::new(), has_data: false, download, framer: Framer::default() };
    let mut preamble = Vec::new();
    let mut hold_until = None;
    while preamble.len() < PREAMBLE_BYTES_MAX {
        let next = poll_fn(|cx| stream.poll_events(cx));
        let events = match hold_until {
            None => next.await,
            Some(deadline) => match timeout_at(deadline, next).await {
                Ok(events) => events,
                Err(_) => break,
            },
        };
        let events =
            events.ok_or_else(|| Failure::bad_reply(Leg::Decode, "sent an empty stream"))??;
        let found = Events::inspect(&events);
        if let Some((failure, end)) = found.failure {
            head.status = failure.status;
            head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
            let error = events.slice_ref(sse::data(&events[..end]).last().unwrap_or_default());
            return Err(Failure::answered(Leg::Decode, Response::from_parts(head, error)));
        }
        if found.has_data {
            stream.first =
                if preamble.is_empty() { events } else { [&preamble, &*events].concat().into() };
            stream.has_data = true;
            return Ok(Response::from_parts(head, Content::Stream(stream)));
        }
        preamble.extend_from_slice(&events);
        hold_until.get_or_insert_with(|| Instant::now() + PREAMBLE_TIME_MAX);
    }
    stream.first = preamble.into();
    Ok(Response::from_parts(head, Content::Stream(stream)))
}
