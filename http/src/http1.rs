//! Serves an HTTP/1.1 connection.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    rt::{Sleep, Timer},
    server::conn::http1::Builder,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::{io::InspectReader, sync::CancellationToken};

use super::{Body, idle::ConnectionTimer};

pub(super) async fn serve<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    buffer_bytes: usize,
    timer: ConnectionTimer,
    stop: &CancellationToken,
    handler: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Result<Response<Body>, Infallible>>,
{
    let stream = InspectReader::new(stream, |bytes| {
        if !bytes.is_empty() {
            timer.on_bytes(true);
        }
    });
    let service = service_fn(|request| {
        timer.on_request_began();
        handler(request)
    });
    let mut served = Builder::new()
        .timer(HeaderTimer(timer.clone()))
        // Any value turns the timer on.
        .header_read_timeout(Duration::ZERO)
        .max_buf_size(buffer_bytes)
        .serve_connection(TokioIo::new(stream), service);
    // A connection's errors are its client's: there is nobody to tell.
    if stop.run_until_cancelled(&mut served).await.is_none() {
        Pin::new(&mut served).graceful_shutdown();
        let _ = (&mut served).await;
    }
}

/// hyper has one timeout for idle time and headers together. It starts that timeout's timer exactly
/// when it has finished with a request, and polls it while it waits for the next one's headers. So
/// this timer ignores hyper's deadline, and ends when the [`ConnectionTimer`] does.
#[derive(Clone)]
struct HeaderTimer(ConnectionTimer);

impl HeaderTimer {
    fn start(&self) {
        if self.0.has_had_request() {
            self.0.on_request_ended();
            // What has been read so far belonged to that request.
            self.0.on_bytes(false);
        }
    }
}

impl Timer for HeaderTimer {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn Sleep>> {
        self.start();
        Box::pin(self.clone())
    }

    fn sleep_until(&self, _: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(Duration::ZERO)
    }

    fn reset(&self, _: &mut Pin<Box<dyn Sleep>>, _: Instant) {
        self.start();
    }
}

impl Future for HeaderTimer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_expired(cx).map(drop)
    }
}

impl Sleep for HeaderTimer {}
