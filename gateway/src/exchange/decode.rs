//! The decode leg, up to its whole reply or its stream's first event.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use hyper::body::Body;
use kvgate_protocol::{
    Leg,
    dialect::Release,
    http::{
        BodyError, ClientError, Download, Pieces, is_event_stream, set_header, strip_hop_by_hop,
    },
    json::Object,
    reply::Events,
    shim::SLOT_HEADER,
    sse::{self, Framer},
};
use tokio::time::{timeout, timeout_at};

use super::{
    failure::Failure,
    handoff::{Handoff, Lease},
    inbound::{Inbound, read_whole},
    seat::Seat,
};
use crate::{Shared, fleet::ShimSlot};

/// Comments that come before the first event are kept up to this size, and dropped beyond it.
const PREAMBLE_BYTES_MAX: usize = 4096;

pub(super) enum Content {
    Whole(Bytes),
    Stream(Stream),
}

/// A worker's stream, in whole events.
pub(super) struct Stream {
    /// Read already, to see that the stream begins well.
    first: Bytes,
    download: Download,
    framer: Framer,
}

impl Stream {
    /// `None` at the end. A last event that is cut short is dropped.
    pub(super) fn poll_events(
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

pub(super) async fn run(
    shared: &Shared,
    inbound: &Inbound,
    seat: &mut Seat,
    rank: Option<u32>,
    handoff: Option<&mut Handoff>,
) -> Result<Response<Content>, Failure> {
    let reply = async {
        let head = match handoff {
            Some(handoff) => send_with(handoff, seat, rank).await?,
            None => {
                let mut request = inbound.upstream(
                    inbound.request.body.bytes().clone().into(),
                    &inbound.id,
                    rank,
                );
                name_slot(&mut request, seat.shim_slot.as_ref());
                seat.worker.client.start(request).await.map_err(failed)?.await.map_err(failed)?
            }
        };
        if let Some(mut slot) = seat.shim_slot.take() {
            slot.used = true;
        }
        if head.status().is_success() && is_event_stream(head.headers()) {
            return first_event(head).await;
        }
        Ok(read_whole(Leg::Decode, head).await?.map(Content::Whole))
    };
    // A reply that is not streamed shows nothing until its last token: the request's limit holds.
    if !inbound.request.is_streamed() {
        return reply.await;
    }
    let limit = shared.config.timeouts.first_token;
    timeout(limit, reply).await.map_err(|_| Failure::too_slow(Leg::Decode))?
}

async fn send_with(
    handoff: &mut Handoff,
    seat: &Seat,
    rank: Option<u32>,
) -> Result<Response<Download>, Failure> {
    let lease = handoff.lease().ok_or_else(Failure::lease_missed)?;
    let request =
        with_handoff(lease, &lease.inbound.request.body, seat.shim_slot.as_ref(), rank).await?;
    // A stock engine keeps the lease alive only once it has the request, which a stream's head shows.
    let is_stock = lease.shared.config.dialect.traits().release != Release::Ticket;
    let head_deadline = (is_stock && lease.inbound.request.is_streamed()).then_some(lease.deadline);

    let call = seat.worker.client.start(request).await.map_err(failed)?;
    // Again, since connecting takes time too.
    if handoff.is_expired() {
        return Err(Failure::lease_missed());
    }
    handoff.on_sent(&seat.worker);
    let head = match head_deadline {
        Some(deadline) => {
            timeout_at(deadline.into(), call).await.map_err(|_| Failure::lease_missed())?
        }
        None => call.await,
    };
    handoff.on_reaction();
    head.map_err(failed)
}

/// A request for decode. The hand-off rides in its body, or is first offered to the shim.
pub(super) async fn with_handoff(
    lease: &Lease,
    body: &Object,
    shim_slot: Option<&ShimSlot>,
    rank: Option<u32>,
) -> Result<Request<Pieces>, Failure> {
    let body = match shim_slot {
        None => body.merge(&lease.members),
        Some(slot) => {
            let ttl = lease.deadline.saturating_duration_since(Instant::now());
            let offered = slot.offer(&lease.id, lease.members.bytes().clone(), ttl).await;
            offered.map_err(|error| Failure::shim(&error))?;
            body.bytes().clone().into()
        }
    };
    let mut request = lease.inbound.upstream(body, &lease.id, rank);
    name_slot(&mut request, shim_slot);
    Ok(request)
}

fn name_slot(request: &mut Request<Pieces>, slot: Option<&ShimSlot>) {
    set_header(request.headers_mut(), SLOT_HEADER, slot.map(|slot| &slot.name));
}

/// Holds the head back until there is an event, since a stream may open with its own failure.
async fn first_event(reply: Response<Download>) -> Result<Response<Content>, Failure> {
    let (mut head, download) = reply.into_parts();
    strip_hop_by_hop(&mut head.headers);
    let mut stream = Stream { first: Bytes::new(), download, framer: Framer::default() };
    let mut preamble = Vec::new();
    loop {
        let events = poll_fn(|cx| stream.poll_events(cx)).await;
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
            return Ok(Response::from_parts(head, Content::Stream(stream)));
        }
        if preamble.len() + events.len() <= PREAMBLE_BYTES_MAX {
            preamble.extend_from_slice(&events);
        }
    }
}
