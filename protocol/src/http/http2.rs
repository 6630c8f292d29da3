//! Serves an HTTP/2 connection, with the bounds on time that hyper has only for HTTP/1.

use std::{
    cell::Cell,
    convert::Infallible,
    io,
    pin::{Pin, pin},
    sync::Arc,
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
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Body;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(30);

tokio::task_local! {
    /// Since when this stream's response has been waiting for its client to take more.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// For a connection with no open stream.
    pub(super) idle: Duration,
    /// For a stream whose client grants no window.
    pub(super) unread: Duration,
    pub(super) send_buffer_bytes: usize,
}

pub(super) async fn serve<F>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    limits: Limits,
    stop: CancellationToken,
    handler: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Result<Response<Body>, Infallible>> + Send + 'static,
{
    let activity = Arc::new(Mutex::new(Activity { open_streams: 0, last_ended: None }));
    let service = service_fn(|request| {
        handler(request).map(|response| {
            note_unread(true);
            response.map(|response| response.map(WatchedBody))
        })
    });
    let streams = Streams { activity: Arc::clone(&activity), unread_timeout: limits.unread };
    let mut served = Builder::new(streams)
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE_INTERVAL)
        .max_send_buf_size(limits.send_buffer_bytes)
        .serve_connection(TokioIo::new(socket), service);
    let mut idle = pin!(until_idle(&activity, limits.idle));
    let is_idle = tokio::select! {
        _ = &mut served => return,
        () = stop.cancelled() => false,
        () = &mut idle => true,
    };
    // hyper would wait for ever for the rest of the preface.
    if activity.lock().is_unused() {
        return;
    }
    Pin::new(&mut served).graceful_shutdown();
    // The ends of responses may still be in the send buffers, and a request may be on its way.
    if is_idle && timeout(limits.idle, &mut served).await.is_ok() {
        return;
    }
    tokio::select! {
        _ = &mut served => {}
        () = until_idle(&activity, limits.unread) => {}
    }
}

struct Activity {
    open_streams: usize,
    last_ended: Option<Instant>,
}

impl Activity {
    fn is_unused(&self) -> bool {
        self.open_streams == 0 && self.last_ended.is_none()
    }
}

async fn until_idle(activity: &Mutex<Activity>, limit: Duration) {
    let start = Instant::now();
    loop {
        let idle_since = match *activity.lock() {
            Activity { open_streams: 0, last_ended } => last_ended.unwrap_or(start),
            _ => Instant::now(),
        };
        if idle_since.elapsed() >= limit {
            return;
        }
        sleep_until(idle_since + limit).await;
    }
}

/// Runs each stream in a task, which is dropped if the client stops reading. That resets the one
/// stream, and leaves the others of a load balancer's connection alone.
#[derive(Clone)]
struct Streams {
    activity: Arc<Mutex<Activity>>,
    unread_timeout: Duration,
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        self.activity.lock().open_streams += 1;
        let open = OpenStream(Arc::clone(&self.activity));
        let limit = self.unread_timeout;
        tokio::spawn(UNREAD_SINCE.scope(Cell::new(None), async move {
            let _open = open;
            tokio::select! {
                biased;
                () = stream => {}
                () = until_unread(limit) => {}
            }
        }));
    }
}

struct OpenStream(Arc<Mutex<Activity>>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        let mut activity = self.0.lock();
        activity.open_streams -= 1;
        activity.last_ended = Some(Instant::now());
    }
}

async fn until_unread(limit: Duration) {
    loop {
        let since = UNREAD_SINCE.with(Cell::get).unwrap_or_else(Instant::now);
        if since.elapsed() >= limit {
            return;
        }
        sleep_until(since + limit).await;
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
