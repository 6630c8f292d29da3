//! A worker's reply that is not streamed.

use bytes::Bytes;
use http::{Response, response::Parts};
use kvgate_http::{BodyError, ReplyBody, collect, collect_paced, strip_hop_by_hop};
use kvgate_protocol::{Leg, reply::Reply};
use kvgate_scheduler::Upload;

use super::failure::Failure;
use crate::dispatch::{DecodeSlot, ReplyGuard};

/// Replies with `logprobs` or embeddings can be large.
const REPLY_BYTES_MAX: usize = 256 << 20;

/// A reply up to this size fits into the buffer that each client's connection may have.
pub(crate) const UNCHARGED_BYTES_MAX: usize = 64 << 10;

/// Reads the whole reply, and passes it if it is a success, both by its status and by its content.
pub(super) async fn read_whole(
    leg: Leg,
    reply: Response<impl ReplyBody>,
) -> Result<Response<Reply>, Failure> {
    let (head, body) = reply.into_parts();
    checked(leg, head, collect(body, REPLY_BYTES_MAX).await)
}

/// Like [`read_whole`], for decode's answer. A large answer is read only when the budget has room
/// for it.
pub(super) async fn read_answer(
    reply: Response<impl ReplyBody>,
    slot: &DecodeSlot,
) -> Result<Response<(Reply, Option<ReplyGuard>)>, Failure> {
    let length = reply.body().size_hint().exact().map(|length| length as usize);
    if length.is_some_and(|length| !(UNCHARGED_BYTES_MAX..=REPLY_BYTES_MAX).contains(&length)) {
        return Ok(read_whole(Leg::Decode, reply).await?.map(|reply| (reply, None)));
    }
    let guard = slot.reply_guard();
    let (head, body) = reply.into_parts();
    let body = Box::pin(read_charged(body, length, &guard)).await;
    Ok(checked(Leg::Decode, head, body)?.map(|reply| (reply, Some(guard))))
}

async fn read_charged(
    body: impl ReplyBody,
    length: Option<usize>,
    guard: &ReplyGuard,
) -> Result<Bytes, BodyError> {
    let charge = |received, expected| async move {
        if received >= UNCHARGED_BYTES_MAX {
            guard.buffer(Upload { received, expected }).await;
        }
    };
    if let Some(length) = length {
        charge(length, length).await;
        return collect(body, REPLY_BYTES_MAX).await;
    }
    let bytes =
        collect_paced(body, REPLY_BYTES_MAX, |received| charge(received, REPLY_BYTES_MAX)).await?;
    charge(bytes.len(), bytes.len()).await;
    Ok(bytes)
}

fn checked(
    leg: Leg,
    mut head: Parts,
    body: Result<Bytes, BodyError>,
) -> Result<Response<Reply>, Failure> {
    let body = body.map_err(|error| Failure::connection(leg, &error.into()))?;
    strip_hop_by_hop(&mut head.headers);
    if head.status.is_success() {
        let reply = Reply::read(body.clone());
        match reply.failure {
            Some(failure) => head.status = failure.status,
            None => return Ok(Response::from_parts(head, reply)),
        }
    }
    Err(Failure::answered(leg, Response::from_parts(head, body)))
}
