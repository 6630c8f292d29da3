//! Envoy's messages, as the body of a request or of a response.

use std::{
    io,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use hyper::body::{Body, Frame, SizeHint};

use super::messages::{End, HttpHeaders, Part};

pub(super) struct EnvoyBody<S> {
    parts: S,
    /// What is left of its `content-length`.
    unread: Option<u64>,
    end: Arc<OnceLock<End>>,
}

impl<S> EnvoyBody<S> {
    /// `end` is set when the body has ended.
    pub(super) fn new(head: &HttpHeaders, parts: S, end: &Arc<OnceLock<End>>) -> Self {
        if head.end_of_stream {
            let _ = end.set(End::Headers);
        }
        Self { parts, unread: head.content_length(), end: Arc::clone(end) }
    }
}

impl<S: Stream<Item = Part> + Unpin> Body for EnvoyBody<S> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.parts.poll_next_unpin(cx)) {
            Some(Part::RequestBody(piece) | Part::ResponseBody(piece)) => {
                if piece.end_of_stream {
                    let _ = self.end.set(End::Body);
                }
                let length = piece.body.len() as u64;
                self.unread = self.unread.and_then(|unread| unread.checked_sub(length));
                Some(Ok(Frame::data(piece.body)))
            }
            Some(Part::RequestTrailers(_) | Part::ResponseTrailers(_)) => {
                let _ = self.end.set(End::Trailers);
                None
            }
            _ => Some(Err(io::Error::other(
                "the proxy has sent something else before the body's end",
            ))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.end.get().is_some()
    }

    fn size_hint(&self) -> SizeHint {
        self.unread.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
