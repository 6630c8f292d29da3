//! Reads a response's body.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http::{Response, header};
use hyper::body::{Body, Frame, SizeHint};

use super::{Client, Socket, malformed, poll_more};

const LINE_BYTES_MAX: usize = 8 << 10;

/// What comes next in a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    Bytes(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Nothing,
}

impl Framing {
    /// By RFC 9112, section 6.3.
    pub(super) fn of(head: &Response<()>, expects_body: bool) -> io::Result<Self> {
        let values = |name| head.headers().get_all(name).iter();
        if !expects_body || matches!(head.status().as_u16(), 204 | 304) {
            return Ok(Self::Nothing);
        }
        if let Some(coding) = values(header::TRANSFER_ENCODING).next_back() {
            let is_chunked = coding.as_bytes().eq_ignore_ascii_case(b"chunked");
            return is_chunked
                .then_some(Self::ChunkSize)
                .ok_or_else(|| malformed("its transfer coding is unknown"));
        }
        let Some(first) = values(header::CONTENT_LENGTH).next() else {
            return Ok(Self::UntilClose);
        };
        match first.to_str().ok().and_then(|length| length.parse().ok()) {
            Some(length) if values(header::CONTENT_LENGTH).all(|length| length == first) => {
                Ok(if length == 0 { Self::Nothing } else { Self::Bytes(length) })
            }
            _ => Err(malformed("its length is unclear")),
        }
    }

    /// Takes the next data from `unread`, if there is any, and passes over the framing around it.
    fn take_data(&mut self, unread: &mut Bytes) -> io::Result<Option<Bytes>> {
        while !unread.is_empty() && *self != Self::Nothing {
            let mut up_to = |left: u64| {
                let data = unread.split_to(left.min(unread.len() as u64) as usize);
                (left - data.len() as u64, Some(data))
            };
            let (next, data) = match *self {
                Self::UntilClose => (Self::UntilClose, up_to(u64::MAX).1),
                Self::Bytes(left) => match up_to(left) {
                    (0, data) => (Self::Nothing, data),
                    (left, data) => (Self::Bytes(left), data),
                },
                Self::Chunk(left) => match up_to(left) {
                    (0, data) => (Self::ChunkEnd, data),
                    (left, data) => (Self::Chunk(left), data),
                },
                _ => match memchr::memchr(b'\n', unread) {
                    Some(newline) => {
                        let next = self.after_line(&unread[..=newline])?;
                        unread.advance(newline + 1);
                        (next, None)
                    }
                    None if unread.len() < LINE_BYTES_MAX => break,
                    None => return Err(malformed("a line of its framing is too long")),
                },
            };
            *self = next;
            if data.is_some() {
                return Ok(data);
            }
        }
        Ok(None)
    }

    fn after_line(self, line: &[u8]) -> io::Result<Self> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Ok(Self::ChunkSize),
            (Self::Trailers, b"\r\n") => Ok(Self::Nothing),
            (Self::Trailers, _) => Ok(Self::Trailers),
            (Self::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line) {
                    Ok(httparse::Status::Complete((_, 0))) => Ok(Self::Trailers),
                    Ok(httparse::Status::Complete((_, size))) => Ok(Self::Chunk(size)),
                    _ => Err(malformed("a chunk's size is malformed")),
                }
            }
            _ => Err(malformed("a chunk is malformed")),
        }
    }
}

/// A response's body. Read to its end, it frees the connection for another request.
pub struct Download {
    socket: Option<Socket>,
    unread: Bytes,
    framing: Framing,
    /// Where the connection goes at the end, if it can be used again.
    home: Option<Client>,
}

impl Download {
    pub(super) fn new(
        socket: Option<Socket>,
        unread: Bytes,
        framing: Framing,
        home: Option<Client>,
    ) -> Self {
        let mut download = Self { socket, unread, framing, home };
        download.free_connection_if_done();
        download
    }

    fn free_connection_if_done(&mut self) {
        if self.framing == Framing::Nothing
            && let (Some(socket), Some(home)) = (self.socket.take(), self.home.take())
            && self.unread.is_empty()
        {
            home.put_idle(socket);
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        loop {
            let data = this.framing.take_data(&mut this.unread)?;
            this.free_connection_if_done();
            let (None, Some(socket)) = (&data, &mut this.socket) else {
                return Poll::Ready(data.map(|data| Ok(Frame::data(data))));
            };
            if !ready!(poll_more(socket, &mut this.unread, cx))? {
                if this.framing != Framing::UntilClose {
                    return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into())));
                }
                this.framing = Framing::Nothing;
                this.home = None;
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.framing == Framing::Nothing
    }

    fn size_hint(&self) -> SizeHint {
        match self.framing {
            Framing::Bytes(left) => SizeHint::with_exact(left),
            Framing::Nothing => SizeHint::with_exact(0),
            _ => SizeHint::new(),
        }
    }
}
