//! A large reply on its way to the client. It counts against the limits until the client has it.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use kvgate_protocol::Pieces;

use super::life::OpenRequest;
use crate::dispatch::ReplyGuard;

/// The server takes the next piece only when the client has taken the one before.
const PIECE_BYTES: usize = 256 << 10;

pub(super) struct LargeReply {
    pub(super) unsent: Pieces,
    pub(super) _guard: ReplyGuard,
    pub(super) open: Box<OpenRequest>,
}

impl Body for LargeReply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let length = self.unsent.chunk().len().min(PIECE_BYTES);
        let piece = self.unsent.copy_to_bytes(length);
        if !self.unsent.has_remaining() {
            self.open.record.outcome = "ok";
        }
        Poll::Ready((length > 0).then(|| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        !self.unsent.has_remaining()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.unsent.remaining() as u64)
    }
}
