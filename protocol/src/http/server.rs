//! Accepts HTTP/1.1 and HTTP/2, plain or over TLS, with bounds on what a client can hold.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    os::fd::AsFd,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::Service};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Body, Origin, ServerTls, http2, tls::HTTP2};
use crate::ApiError;

/// How long, by default, a client may take over its headers, pause in its body, or sit idle.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

const CONNECTIONS_MAX: usize = 65_536;
const BACKLOG: u32 = 4096;
/// Runtimes are filled this many at a time. Under light load, waking a thread costs more than the
/// work that it wakes for, so one thread with several sockets ready beats several with one each.
const TASKS_PER_STEP: usize = 64;
/// Bounds a request's headers, and what is buffered for a client that reads slowly.
const BUFFER_BYTES_MAX: usize = 64 << 10;
const UNREAD_TIMEOUT_MAX: Duration = Duration::from_secs(60);

/// Where a request came from. Each request has it among its extensions.
#[derive(Clone, Copy, Debug)]
pub struct ClientAddress(pub SocketAddr);

/// A bound TCP port.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    client_timeout: Duration,
    open: Arc<AtomicUsize>,
    runtimes: Vec<Handle>,
    tls: Option<ServerTls>,
}

impl Listener {
    /// Binds the address. It must be called inside a Tokio runtime.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit these.
        socket.set_nodelay(true)?;
        set_unread_timeout(&socket, CLIENT_TIMEOUT)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        Ok(Self {
            address: socket.local_addr()?,
            socket,
            client_timeout: CLIENT_TIMEOUT,
            open: Arc::default(),
            runtimes: Vec::new(),
            tls: None,
        })
    }

    /// Replaces [`CLIENT_TIMEOUT`].
    #[must_use]
    pub fn with_client_timeout(self, client_timeout: Duration) -> Self {
        // The option was accepted when the port was bound.
        let _ = set_unread_timeout(&self.socket, client_timeout);
        Self { client_timeout, ..self }
    }

    /// Gives each connection to the least busy of these, in place of the runtime that accepts.
    #[must_use]
    pub fn spread_over(self, runtimes: Vec<Handle>) -> Self {
        Self { runtimes, ..self }
    }

    /// With `tls`, it speaks nothing else.
    #[must_use]
    pub fn with_tls(self, tls: Option<ServerTls>) -> Self {
        Self { tls, ..self }
    }

    /// Its URL.
    pub fn origin(&self) -> Origin {
        Origin::from(self.address).with_tls(self.tls.is_some())
    }

    /// The address, with the port in use.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A live count of its connections.
    pub fn open_connections(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.open)
    }

    /// Serves until `stop`, and then until the requests under way have ended.
    ///
    /// When a client leaves, its request's future or its response's body is dropped.
    pub async fn serve<H, F>(self, stop: CancellationToken, handler: H)
    where
        H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let answer: Arc<AnswerFn> = Arc::new(move |request| Box::pin(handler(request).map(Ok)));
        let connections = TaskTracker::new();
        while let Some(accepted) = stop.run_until_cancelled(self.socket.accept()).await {
            match accepted {
                Ok((stream, client)) if connections.len() < CONNECTIONS_MAX => {
                    // A child token, so that connections do not all take one lock at each poll.
                    let visit = Visit {
                        patience: self.client_timeout,
                        stop: stop.child_token(),
                        tls: self.tls.clone(),
                        _open: Counted::new(&self.open),
                    };
                    let handler = Handler { answer: Arc::clone(&answer), client };
                    let load =
                        |runtime: &&Handle| runtime.metrics().num_alive_tasks() / TASKS_PER_STEP;
                    match self.runtimes.iter().min_by_key(load) {
                        Some(there) => {
                            connections.spawn_on(moved(stream.into_std(), visit, handler), there)
                        }
                        None => connections.spawn(connection(stream, visit, handler)),
                    };
                }
                Ok(_over_the_limit) => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(self.socket);
        connections.close();
        connections.wait().await;
    }
}

struct Counted(Arc<AtomicUsize>);

impl Counted {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(Arc::clone(count))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Boxed, so that its memory is freed when the response begins, not kept with the connection.
type Answer = BoxFuture<'static, Result<Response<Body>, Infallible>>;

type AnswerFn = dyn Fn(Request<Incoming>) -> Answer + Send + Sync;

/// Answers the requests of one connection.
struct Handler {
    answer: Arc<AnswerFn>,
    client: SocketAddr,
}

impl Service<Request<Incoming>> for Handler {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Answer;

    fn call(&self, mut request: Request<Incoming>) -> Answer {
        request.extensions_mut().insert(ClientAddress(self.client));
        (self.answer)(request)
    }
}

struct Visit {
    patience: Duration,
    stop: CancellationToken,
    tls: Option<ServerTls>,
    _open: Counted,
}

async fn moved(stream: io::Result<std::net::TcpStream>, visit: Visit, handler: Handler) {
    match stream.and_then(TcpStream::from_std) {
        Ok(stream) => connection(stream, visit, handler).await,
        Err(error) => tracing::warn!(%error, "cannot accept a connection"),
    }
}

async fn connection(stream: TcpStream, visit: Visit, handler: Handler) {
    let Visit { patience, stop, tls, _open } = visit;
    if let Some(tls) = tls {
        return Box::pin(tls_connection(stream, tls, patience, stop, handler)).await;
    }
    let mut start = [0; 3];
    let Some(Ok(Ok(_))) =
        stop.run_until_cancelled(timeout(patience, stream.peek(&mut start))).await
    else {
        return;
    };
    if start == *b"PRI" {
        return Box::pin(http2_connection(stream, patience, stop, handler)).await;
    }
    http1_connection(stream, patience, stop, handler).await;
}

async fn tls_connection(
    stream: TcpStream,
    tls: ServerTls,
    patience: Duration,
    stop: CancellationToken,
    handler: Handler,
) {
    let accepted = stop.run_until_cancelled(timeout(patience, tls.accept(stream))).await;
    let Some(Ok(Ok((stream, is_admitted)))) = accepted else { return };
    let handler = if is_admitted { handler } else { health_only(handler) };
    if stream.get_ref().1.alpn_protocol() == Some(HTTP2) {
        http2_connection(stream, patience, stop, handler).await;
    } else {
        http1_connection(stream, patience, stop, handler).await;
    }
}

/// A kubelet has no client certificate, and calls these: its probes, and a shim's `preStop` hook.
const KUBELET_PATHS: [&str; 2] = ["/health", "/idle"];

fn health_only(Handler { answer, client }: Handler) -> Handler {
    let answer: Arc<AnswerFn> = Arc::new(move |request| {
        if request.method().is_safe() && KUBELET_PATHS.contains(&request.uri().path()) {
            return answer(request);
        }
        let message = "this port needs a client certificate";
        let refusal = ApiError::new(StatusCode::UNAUTHORIZED, "no_certificate", message);
        Box::pin(std::future::ready(Ok(refusal.response())))
    });
    Handler { answer, client }
}

async fn http1_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    patience: Duration,
    stop: CancellationToken,
    handler: Handler,
) {
    let mut served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(BUFFER_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), handler);
    // A connection's errors are its client's: there is nobody to tell.
    if stop.run_until_cancelled(&mut served).await.is_none() {
        Pin::new(&mut served).graceful_shutdown();
        let _ = (&mut served).await;
    }
}

async fn http2_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    patience: Duration,
    stop: CancellationToken,
    handler: Handler,
) {
    let unread = unread_timeout(patience);
    let limits = http2::Limits { idle: patience, unread, send_buffer_bytes: BUFFER_BYTES_MAX };
    http2::serve(stream, limits, stop, move |request| handler.call(request)).await;
}

/// A client that takes no data for this long is cut off, and what it held is freed.
fn unread_timeout(client_timeout: Duration) -> Duration {
    (6 * client_timeout).min(UNREAD_TIMEOUT_MAX)
}

/// Accepted sockets inherit it from the listener.
fn set_unread_timeout(socket: impl AsFd, client_timeout: Duration) -> io::Result<()> {
    let millis = unread_timeout(client_timeout).as_millis() as u32;
    Ok(rustix::net::sockopt::set_tcp_user_timeout(socket, millis)?)
}
