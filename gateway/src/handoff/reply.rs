//! A worker's reply that is not streamed.

use bytes::Bytes;
use http::Response;
use kvgate_protocol::{
    Leg,
    http::{Download, collect, strip_hop_by_hop},
    reply,
};

use super::failure::Failure;

/// Replies with `logprobs` or embeddings can be large.
const REPLY_BYTES_MAX: usize = 256 << 20;

/// Reads the whole reply, and passes it if it is a success, both by its status and by its content.
pub(super) async fn read_whole(
    leg: Leg,
    reply: Response<Download>,
) -> Result<Response<Bytes>, Failure> {
    let (mut head, body) = reply.into_parts();
    let body = collect(body, REPLY_BYTES_MAX).await;
    let body = body.map_err(|error| Failure::connection(leg, &error.into()))?;
    strip_hop_by_hop(&mut head.headers);
    if head.status.is_success() {
        match reply::failure(&body) {
            Some(failure) => head.status = failure.status,
            None => return Ok(Response::from_parts(head, body)),
        }
    }
    Err(Failure::answered(leg, Response::from_parts(head, body)))
}
