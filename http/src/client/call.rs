//! Writes a request, and reads its response's head.

use std::{
    io::{self, Write},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http::{HeaderName, HeaderValue, Method, Response, StatusCode, header};
use kvgate_protocol::Pieces;
use tokio::io::AsyncWrite;

use super::{
    Client, ClientError, Download, Socket, download::Framing, malformed, poll_more, socket,
};

const HEAD_BYTES_MAX: usize = 64 << 10;
const HEADERS_MAX: usize = 100;

/// A request as it goes on the wire.
#[derive(Clone)]
pub struct Message {
    client: Client,
    unsent: Pieces,
    expects_body: bool,
}

impl Message {
    pub(super) fn new<'a>(
        client: &Client,
        method: &Method,
        target: &str,
        headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>,
        mut unsent: Pieces,
    ) -> Self {
        let (prefix, authority) = (client.0.origin.path(), &client.0.authority);
        let mut head = Vec::with_capacity(512);
        // Paths and the types of `http` hold no line breaks, so nothing here can add a line.
        for text in [method.as_str(), " ", prefix, target, " HTTP/1.1\r\nhost: ", authority] {
            head.extend_from_slice(text.as_bytes());
        }
        for (name, value) in headers {
            for bytes in [b"\r\n", name.as_str().as_bytes(), b": ", value.as_bytes()] {
                head.extend_from_slice(bytes);
            }
        }
        if method == Method::POST || unsent.has_remaining() {
            // Writing to a vector cannot fail.
            let _ = write!(head, "\r\ncontent-length: {}", unsent.remaining());
        }
        head.extend_from_slice(b"\r\n\r\n");
        unsent.push_front(head.into());
        Self { client: client.clone(), unsent, expects_body: method != Method::HEAD }
    }

    /// Takes a connection. The request goes out as the call is polled.
    pub async fn start(self) -> Result<Call, ClientError> {
        let idle = self.client.take_idle();
        let may_be_stale = idle.is_some();
        let socket = match idle {
            Some(socket) => socket,
            None => {
                Box::pin(self.client.connect(b"http/1.1")).await.map_err(ClientError::Connect)?
            }
        };
        let unread = Bytes::new();
        Ok(Call { socket: Some(socket), message: self, unread, may_be_stale, can_write: true })
    }

    /// Sends it, and sends it once more if its connection was [stale](ClientError::Stale).
    pub async fn send(self) -> Result<Response<Download>, ClientError> {
        match self.clone().start().await?.await {
            Err(ClientError::Stale) => self.start().await?.await,
            outcome => outcome,
        }
    }
}

/// A request on its way. It resolves to the response's head.
pub struct Call {
    /// `None` once it has passed to the response's body.
    socket: Option<Socket>,
    message: Message,
    unread: Bytes,
    /// Whether the connection had been idle, and has not yet shown that it is alive.
    may_be_stale: bool,
    can_write: bool,
}

impl Call {
    /// Tells the server that the caller has left, but goes on listening: a reply that was already
    /// on its way still arrives.
    pub fn hang_up(&mut self) {
        self.can_write = false;
        self.may_be_stale = false;
        self.socket.iter().for_each(socket::hang_up);
    }

    /// Whether it is certain that the server cannot have acted on the request. A crash after
    /// reading the request and an idle timeout both close the connection, but only after a crash
    /// have the request's bytes been acknowledged. A reset proves neither.
    fn never_arrived(&self, error: &io::Error) -> bool {
        let is_closed =
            matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe);
        self.message.unsent.has_remaining()
            || (is_closed && self.socket.as_ref().is_some_and(socket::has_unacknowledged_bytes))
    }

    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Response<Download>>> {
        let socket = self.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let unsent = &mut self.message.unsent;
        while self.can_write && unsent.has_remaining() {
            let mut slices = [io::IoSlice::new(&[]); 16];
            let count = unsent.chunks_vectored(&mut slices);
            match Pin::new(&mut *socket).poll_write_vectored(cx, &slices[..count]) {
                Poll::Ready(Ok(written @ 1..)) => unsent.advance(written),
                // The server may have refused the body, and said why.
                Poll::Ready(_) => self.can_write = false,
                Poll::Pending => break,
            }
        }
        // TLS keeps what the socket did not take.
        if self.can_write && matches!(Pin::new(&mut *socket).poll_flush(cx), Poll::Ready(Err(_))) {
            self.can_write = false;
        }
        let (head, keeps_alive) = loop {
            match take_head(&mut self.unread)? {
                Some((head, _)) if head.status().is_informational() => continue,
                Some(head) => break head,
                None if ready!(poll_more(socket, &mut self.unread, cx))? => {
                    self.may_be_stale = false
                }
                None => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            }
        };
        let framing = Framing::of(&head, self.message.expects_body)?;
        let is_reusable = keeps_alive && self.can_write && !unsent.has_remaining();
        let home = is_reusable.then(|| self.message.client.clone());
        let download =
            Download::new(self.socket.take(), std::mem::take(&mut self.unread), framing, home);
        Poll::Ready(Ok(head.map(|()| download)))
    }
}

impl Future for Call {
    type Output = Result<Response<Download>, ClientError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_head(cx).map_err(|error| {
            if !self.may_be_stale {
                return ClientError::Broken(error);
            }
            // The other idle connections are as old as this one, or older.
            self.message.client.0.idle.lock().clear();
            if self.never_arrived(&error) { ClientError::Stale } else { ClientError::Broken(error) }
        })
    }
}

/// Takes a whole head from the start of `unread`, with whether its connection may be used again.
fn take_head(unread: &mut Bytes) -> io::Result<Option<(Response<()>, bool)>> {
    if unread.is_empty() {
        return Ok(None);
    }
    let mut headers = [std::mem::MaybeUninit::uninit(); HEADERS_MAX];
    let mut parsed = httparse::Response::new(&mut []);
    let outcome = httparse::ParserConfig::default().parse_response_with_uninit_headers(
        &mut parsed,
        unread,
        &mut headers,
    );
    let len = match outcome {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) if unread.len() < HEAD_BYTES_MAX => return Ok(None),
        _ => return Err(malformed("its reply is not HTTP/1")),
    };
    let mut head = Response::new(());
    *head.status_mut() =
        StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(io::Error::other)?;
    head.headers_mut().reserve(parsed.headers.len() + 2);
    for header in &*parsed.headers {
        let name = HeaderName::from_bytes(header.name.as_bytes()).map_err(io::Error::other)?;
        let value = HeaderValue::from_maybe_shared(unread.slice_ref(header.value));
        head.headers_mut().append(name, value.map_err(io::Error::other)?);
    }
    let options = head
        .headers()
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    let keeps_alive = parsed.version == Some(1)
        && !{ options }.any(|option| option.trim_ascii().eq_ignore_ascii_case(b"close"));
    unread.advance(len);
    Ok(Some((head, keeps_alive)))
}
