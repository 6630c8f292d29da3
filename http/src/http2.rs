//! Serves an HTTP/2 connection, with the bounds on time that hyper lacks.

use std::{
    cell::Cell,
    convert::Infallible,
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use hyper::{
    body::{Body as HttpBody, Frame, Incoming, SizeHint},
    rt::Executor,
    server::conn::http2::Builder,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{io::InspectReader, sync::CancellationToken};

use super::{
    Body,
    frames::FrameBoundaries,
    idle::{ConnectionTimer, Expiry},
};

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(30);
const STREAMS_MAX: u32 = 200;
/// What a client may send on one stream before any of it is read.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

tokio::task_local! {
    /// Since when this stream's response has been waiting for its client to take more.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// For a client that has been told that its idle connection is closing.
    pub(super) closing: Duration,
    /// For a stream whose client grants no window.
    pub(super) unread: Duration,
    pub(super) send_buffer_bytes: usize,
}

pub(super) async fn serve<F>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    limits: Limits,
    timer: ConnectionTimer,
    stop: &CancellationToken,
    handler: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Result<Response<Body>, Infallible>> + Send + 'static,
{
    let mut boundaries = FrameBoundaries::new();
    let socket = InspectReader::new(socket, |bytes| {
        boundaries.advance(bytes);
        timer.on_bytes(boundaries.is_unfinished());
    });
    let service = service_fn(|request| {
        handler(request).map(|response| {
            note_unread(true);
            response.map(|response| response.map(WatchedBody))
        })
    });
    let streams = Streams { timer: timer.clone(), unread_timeout: limits.unread };
    let mut served = Builder::new(streams)
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE_INTERVAL)
        .max_concurrent_streams(STREAMS_MAX)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // Bodies that wait in the queue are not read, and must not hold up other streams.
        .initial_connection_window_size(STREAMS_MAX * STREAM_WINDOW_BYTES)
        .max_send_buf_size(limits.send_buffer_bytes)
        .serve_connection(TokioIo::new(socket), service);
    let expiry = tokio::select! {
        // The connection is polled first, so that the timer knows of the bytes just read.
        biased;
        _ = &mut served => return,
        () = stop.cancelled() => None,
        expiry = poll_fn(|cx| timer.poll_expired(cx)) => Some(expiry),
    };
    // hyper would wait for ever for the rest of the preface or of the headers.
    if expiry == Some(Expiry::SlowHeaders) || (expiry.is_none() && !timer.has_had_request()) {
        return;
    }
    Pin::new(&mut served).graceful_shutdown();
    // The ends of responses may still be in the send buffers, and a request may be on its way.
    if expiry.is_some() && timeout(limits.closing, &mut served).await.is_ok() {
        return;
    }
    tokio::select! {
        _ = &mut served => {}
        () = until_lasted(limits.unread, || timer.idle_since()) => {}
    }
}

/// Waits until a state has lasted for `limit`. `since` says when it began, if it holds.
async fn until_lasted(limit: Duration, since: impl Fn() -> Option<Instant>) {
    loop {
        let since = since().unwrap_or_else(Instant::now);
        if since.elapsed() >= limit {
            return;
        }
        sleep_until(since + limit).await;
    }
}

/// Runs each stream in a task, which is dropped if the client stops reading. That resets the one
/// stream, and leaves the others of a load balancer's connection alone.
#[derive(Clone)]
struct Streams {
    timer: ConnectionTimer,
    unread_timeout: Duration,
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        self.timer.on_request_began();
        let open = scopeguard::guard(self.timer.clone(), |timer| timer.on_request_ended());
        let limit = self.unread_timeout;
        tokio::spawn(UNREAD_SINCE.scope(Cell::new(None), async move {
            let _open = open;
            tokio::select! {
                biased;
                () = stream => {}
                () = until_lasted(limit, || UNREAD_SINCE.with(Cell::get)) => {}
            }
        }));
    }
}

fn note_unread(is_unread: bool) {
    let _ = UNREAD_SINCE.try_with(|since| since.set(is_unread.then(Instant::now)));
}

/// hyper asks a body for more only when the client has room, so the time after a frame is the
/// client's.
struct WatchedBody(Body);

impl HttpBody for WatchedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = Pin::new(&mut self.0).poll_frame(cx);
        note_unread(frame.is_ready());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
