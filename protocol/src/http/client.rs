//! An HTTP/1.1 client whose connections have no task of their own.
//!
//! Whoever polls a call or its body drives the connection. So a slow reader holds the server back,
//! and dropping either closes the connection at once, which is how engines learn of a cancel.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, Uri, header};
use hyper::{
    body::{Body, Frame, Incoming, SizeHint},
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};

use super::{BodyError, Origin, Pieces, collect, server::BUFFER_BYTES_MAX};

/// Below the five seconds after which vLLM and SGLang close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_MAX: usize = 256;
/// For the small replies that [`Client::get`] is for.
const GET_BYTES_MAX: usize = 16 << 20;

/// Why no response came. No variant's message holds the server's address.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// Nothing was sent.
    #[error("could not connect: {0}")]
    Connect(io::Error),
    /// A connection that had been idle broke, most likely closed by the server as it was reused.
    #[error("closed an idle connection")]
    Stale,
    /// The server may have acted on the request.
    #[error("broke the connection: {0}")]
    Broken(hyper::Error),
    /// The response began, and could not be read.
    #[error("sent a bad reply: {0}")]
    Body(#[from] BodyError),
}

/// Calls one server, and keeps some idle connections to it. Clones share them.
#[derive(Clone)]
pub struct Client(Arc<Pool>);

struct Pool {
    origin: Origin,
    host: Option<HeaderValue>,
    connect_timeout: Duration,
    /// Oldest first.
    idle: Mutex<VecDeque<(Instant, Box<Connection>)>>,
}

impl Client {
    /// Connects only when it is used.
    pub fn new(origin: Origin, connect_timeout: Duration) -> Self {
        let host = HeaderValue::try_from(origin.authority()).ok();
        Self(Arc::new(Pool { origin, host, connect_timeout, idle: Mutex::default() }))
    }

    /// The server.
    pub fn origin(&self) -> &Origin {
        &self.0.origin
    }

    /// Starts a request, whose URI is a path. It goes out as the call is polled.
    pub async fn start(&self, mut request: Request<Pieces>) -> Result<Call, ClientError> {
        if let Some(host) = &self.0.host {
            request.headers_mut().insert(header::HOST, host.clone());
        }
        let (mut connection, reused) = match self.take_idle() {
            Some(connection) => (connection, true),
            None => (Box::pin(self.connect()).await?, false),
        };
        let response = Box::pin(connection.sender.send_request(request));
        Ok(Call { connection: Some(connection), response, reused, client: self.clone() })
    }

    /// Sends a request that is safe to repeat, and repeats it if its connection was stale.
    pub async fn send(&self, request: Request<Pieces>) -> Result<Response<Download>, ClientError> {
        match self.start(request.clone()).await?.await {
            Err(ClientError::Stale) => self.start(request).await?.await,
            outcome => outcome,
        }
    }

    /// Fetches a small resource whole.
    pub async fn get(&self, path: &'static str) -> Result<Response<Bytes>, ClientError> {
        let mut request = Request::new(Pieces::default());
        *request.uri_mut() = Uri::from_static(path);
        let (head, body) = self.send(request).await?.into_parts();
        Ok(Response::from_parts(head, collect(body, GET_BYTES_MAX).await?))
    }

    /// Closes the connections that have been idle too long. Call it now and then.
    pub fn close_idle(&self) {
        let mut idle = self.0.idle.lock();
        let expired = idle.partition_point(|(since, _)| since.elapsed() >= IDLE_TIMEOUT);
        let expired: Vec<_> = idle.drain(..expired).collect();
        drop((idle, expired));
    }

    fn take_idle(&self) -> Option<Box<Connection>> {
        loop {
            let (since, mut connection) = self.0.idle.lock().pop_back()?;
            if since.elapsed() < IDLE_TIMEOUT && connection.is_usable() {
                return Some(connection);
            }
        }
    }

    fn put_idle(&self, mut connection: Box<Connection>) {
        if connection.is_usable() {
            let mut idle = self.0.idle.lock();
            if idle.len() < IDLE_MAX {
                idle.push_back((Instant::now(), connection));
            }
        }
    }

    async fn connect(&self) -> Result<Box<Connection>, ClientError> {
        let stream = timeout(self.0.connect_timeout, TcpStream::connect(self.0.origin.authority()));
        let stream =
            stream.await.unwrap_or_else(|late| Err(late.into())).map_err(ClientError::Connect)?;
        stream.set_nodelay(true).map_err(ClientError::Connect)?;
        let socket = Socket(Arc::new(Mutex::new(stream)));
        let mut builder = http1::Builder::new();
        let handshake =
            builder.max_buf_size(BUFFER_BYTES_MAX).handshake(TokioIo::new(socket.clone()));
        let (sender, driver) = handshake.await.map_err(ClientError::Broken)?;
        Ok(Box::new(Connection { sender, driver: Some(driver), socket }))
    }
}

struct Connection {
    sender: SendRequest<Pieces>,
    /// `None` once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Socket>, Pieces>>,
    socket: Socket,
}

impl Connection {
    /// Does the I/O. Errors reach the response or the body by themselves.
    fn drive(&mut self, cx: &mut Context<'_>) {
        if self.driver.as_mut().is_some_and(|driver| Pin::new(driver).poll(cx).is_ready()) {
            self.driver = None;
        }
    }

    fn is_usable(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }
}

/// A request on its way. It resolves to the response's head.
pub struct Call {
    connection: Option<Box<Connection>>,
    response: BoxFuture<'static, hyper::Result<Response<Incoming>>>,
    reused: bool,
    client: Client,
}

impl Call {
    /// Tells the server that the caller has left, but goes on listening: a reply that was already
    /// on its way still arrives.
    pub fn hang_up(&self) {
        if let Some(connection) = &self.connection {
            // It fails only if the connection has ended anyway.
            let _ =
                rustix::net::shutdown(&*connection.socket.0.lock(), rustix::net::Shutdown::Write);
        }
    }
}

impl Future for Call {
    type Output = Result<Response<Download>, ClientError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(connection) = &mut self.connection {
            connection.drive(cx);
        }
        // Only the connection can complete it, and the connection has our waker.
        self.response.as_mut().poll(&mut Context::from_waker(Waker::noop())).map(|outcome| {
            let (connection, client) = (self.connection.take(), self.client.clone());
            match outcome {
                Ok(response) => Ok(response.map(|body| Download { body, connection, client })),
                Err(_) if self.reused => {
                    // The others are as old or older.
                    client.0.idle.lock().clear();
                    Err(ClientError::Stale)
                }
                Err(error) => Err(ClientError::Broken(error)),
            }
        })
    }
}

/// A response's body. Read to its end, it frees the connection for another request.
pub struct Download {
    body: Incoming,
    connection: Option<Box<Connection>>,
    client: Client,
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, connection, client } = &mut *self;
        let mut quiet = Context::from_waker(Waker::noop());
        let mut frame = Pin::new(&mut *body).poll_frame(&mut quiet);
        if let (Poll::Pending, Some(connection)) = (&frame, &mut *connection) {
            connection.drive(cx);
            frame = Pin::new(&mut *body).poll_frame(&mut quiet);
        }
        if (matches!(frame, Poll::Ready(None)) || body.is_end_stream())
            && let Some(connection) = connection.take()
        {
            client.put_idle(connection);
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Shared with hyper, so that [`Call::hang_up`] can reach it. The lock is never contended.
#[derive(Clone)]
struct Socket(Arc<Mutex<TcpStream>>);

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(cx)
    }
}
