//! An HTTP/1.1 client whose connections have no task and no buffer of their own.
//!
//! Whoever polls a call or its body does the I/O. So a slow reader holds the server back, and
//! dropping either closes the connection at once, which is how engines learn of a cancel. hyper's
//! client passes each chunk through a channel, and cannot half-close; this one only frames messages,
//! and leaves their parsing to `httparse`.

mod call;
mod download;
mod socket;

use std::{
    collections::VecDeque,
    io,
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response};
use kvgate_protocol::Pieces;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, ReadBuf},
    runtime::{self, Handle},
    time::timeout,
};

use self::socket::Socket;
pub use self::{
    call::{Call, Message},
    download::Download,
};
use super::{BodyError, ClientTls, Origin, collect, tls::HTTP2};

/// Below the five seconds after which vLLM and SGLang close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_MAX: usize = 1024;
/// For the small replies that [`Client::get`] is for.
const GET_BYTES_MAX: usize = 16 << 20;
const READ_BYTES_MAX: usize = 32 << 10;

/// Why no response came. No variant's message holds the server's address.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// Nothing was sent.
    #[error("could not be reached: {0}")]
    Connect(io::Error),
    /// The server closed an idle connection just as it was reused, and never had the whole request.
    #[error("closed an idle connection")]
    Stale,
    /// The server may have acted on the request.
    #[error("broke the connection: {0}")]
    Broken(io::Error),
    /// The response began, and could not be read.
    #[error("sent a bad reply: {0}")]
    Body(#[from] BodyError),
}

impl ClientError {
    /// Whether nothing listens at the server's port.
    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused)
    }

    /// Whether this process lacks descriptors or memory, which is no fault of the server.
    pub fn is_local(&self) -> bool {
        let lacks = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM];
        matches!(self, Self::Connect(error) if error.raw_os_error().is_some_and(|code| lacks.contains(&code)))
    }
}

/// Calls one server, and keeps some idle connections to it. Clones share them.
#[derive(Clone)]
pub struct Client(Arc<Pool>);

struct Pool {
    origin: Origin,
    authority: String,
    connect_timeout: Duration,
    tls: Option<ClientTls>,
    /// By runtime, since a socket's events go to the one that opened it.
    idle: Mutex<Vec<(runtime::Id, Idle)>>,
}

/// Oldest first.
type Idle = VecDeque<(Instant, Socket)>;

impl Client {
    /// Connects only when it is used.
    pub fn new(origin: Origin, connect_timeout: Duration) -> Self {
        Self::with_tls(origin, connect_timeout, None)
    }

    /// Without `tls`, an `https://` server is verified against the system's certificates.
    pub fn with_tls(origin: Origin, connect_timeout: Duration, tls: Option<ClientTls>) -> Self {
        Self(Arc::new(Pool {
            authority: origin.authority(),
            origin,
            connect_timeout,
            tls,
            idle: Mutex::default(),
        }))
    }

    /// The server.
    pub fn origin(&self) -> &Origin {
        &self.0.origin
    }

    /// A POST to a path, with headers that name no host and no length.
    pub fn post<'a>(
        &self,
        target: &str,
        headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>,
        body: Pieces,
    ) -> Message {
        Message::new(self, &Method::POST, target, headers, body)
    }

    /// [Sends](Message::send) a request whose URI is a path.
    pub fn send(
        &self,
        request: Request<Pieces>,
    ) -> impl Future<Output = Result<Response<Download>, ClientError>> + use<> {
        let (head, body) = request.into_parts();
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        Message::new(self, &head.method, target, &head.headers, body).send()
    }

    /// Fetches a small resource whole.
    pub async fn get(&self, path: &'static str) -> Result<Response<Bytes>, ClientError> {
        self.get_with(path, HeaderMap::new()).await
    }

    /// The same, with headers such as a key.
    pub async fn get_with(
        &self,
        path: &'static str,
        headers: HeaderMap,
    ) -> Result<Response<Bytes>, ClientError> {
        let message = Message::new(self, &Method::GET, path, &headers, Pieces::default());
        let (head, body) = message.send().await?.into_parts();
        Ok(Response::from_parts(head, collect(body, GET_BYTES_MAX).await?))
    }

    /// Closes the connections that have been idle too long. Call it now and then.
    pub fn close_idle(&self) {
        let mut expired = Vec::new();
        self.0.idle.lock().retain_mut(|(_, idle)| {
            let count = idle.partition_point(|(since, _)| since.elapsed() >= IDLE_TIMEOUT);
            expired.extend(idle.drain(..count));
            !idle.is_empty()
        });
    }

    fn with_idle<T>(&self, work: impl FnOnce(&mut Idle) -> T) -> Option<T> {
        let here = Handle::try_current().ok()?.id();
        let mut all = self.0.idle.lock();
        let index = all.iter().position(|(runtime, _)| *runtime == here).unwrap_or_else(|| {
            all.push((here, Idle::new()));
            all.len() - 1
        });
        Some(work(&mut all[index].1))
    }

    fn take_idle(&self) -> Option<Socket> {
        loop {
            let (since, mut socket) = self.with_idle(Idle::pop_back)??;
            if socket::is_quiet(&mut socket) && since.elapsed() < IDLE_TIMEOUT {
                return Some(socket);
            }
        }
    }

    fn put_idle(&self, socket: Socket) {
        self.with_idle(|idle| {
            if idle.len() < IDLE_MAX {
                idle.push_back((Instant::now(), socket));
            }
        });
    }

    /// A new connection, on which the caller speaks HTTP/2.
    pub async fn connect_http2(&self) -> io::Result<Socket> {
        self.connect(HTTP2).await
    }

    async fn connect(&self, protocol: &[u8]) -> io::Result<Socket> {
        let Pool { origin, tls, connect_timeout, .. } = &*self.0;
        timeout(*connect_timeout, socket::connect(origin, tls.as_ref(), protocol)).await?
    }
}

/// Adds what has arrived to `unread`. Returns false at the end of the stream.
fn poll_more(
    socket: &mut Socket,
    unread: &mut Bytes,
    cx: &mut Context<'_>,
) -> Poll<io::Result<bool>> {
    let mut space = [MaybeUninit::uninit(); READ_BYTES_MAX];
    let mut arrived = ReadBuf::uninit(&mut space);
    ready!(Pin::new(socket).poll_read(cx, &mut arrived))?;
    *unread = [unread, arrived.filled()].concat().into();
    Poll::Ready(Ok(!arrived.filled().is_empty()))
}

fn malformed(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests;
