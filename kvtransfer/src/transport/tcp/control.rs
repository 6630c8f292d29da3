//! The control socket of a session: calls, replies and pings.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{Notify, oneshot},
    time::{Instant, MissedTickBehavior, interval_at},
};
use tokio_util::sync::CancellationToken;

use super::stream::Stream;
use crate::{
    PeerId, Reply, Service, TransportError,
    transport::{
        calls::PendingCalls,
        frame::{Frame, FrameDecoder, SendQueue},
        heartbeat::{HEARTBEAT_INTERVAL, Heartbeat},
    },
};

const BUFFER_BYTES: usize = 16 << 10;

/// One end of a control socket. The session ends with it.
pub(super) struct Control {
    /// `None` once the socket has closed.
    calls: Mutex<Option<PendingCalls>>,
    send_queue: Mutex<SendQueue>,
    has_frames: Notify,
    pub(super) closed: CancellationToken,
}

impl Control {
    pub(super) fn new(closed: CancellationToken) -> Arc<Self> {
        let calls = Mutex::new(Some(PendingCalls::default()));
        Arc::new(Self { calls, send_queue: Mutex::default(), has_frames: Notify::new(), closed })
    }

    pub(super) async fn call(&self, request: Bytes) -> Result<Bytes, TransportError> {
        let (responder, reply) = oneshot::channel();
        let id = self.calls.lock().as_mut().ok_or_else(TransportError::closed)?.open(responder);
        if let Some(id) = id {
            self.send(Frame::Call(id), request)?;
        }
        reply.await.map_err(|_| TransportError::closed())?
    }

    fn send(&self, frame: Frame, payload: Bytes) -> Result<(), TransportError> {
        self.send_queue.lock().push(frame, payload)?;
        self.has_frames.notify_one();
        Ok(())
    }

    /// Runs the socket until it closes. `service` answers the peer's calls, on a listener's side.
    pub(super) async fn run(
        self: &Arc<Self>,
        stream: Stream,
        service: Option<(&dyn Service, PeerId)>,
    ) {
        let (input, output) = tokio::io::split(stream);
        let Err(error) = tokio::select! {
            () = self.closed.cancelled() => Err(TransportError::closed()),
            result = self.receive_frames(input, service) => result,
            result = self.send_frames(output) => result,
        };
        tracing::debug!(%error, "a TCP session has ended");
        self.closed.cancel();
        if let Some(calls) = self.calls.lock().take() {
            calls.fail(&error);
        }
    }

    async fn send_frames(
        &self,
        mut output: impl AsyncWrite + Unpin,
    ) -> Result<Infallible, TransportError> {
        loop {
            self.has_frames.notified().await;
            let queued = std::mem::take(&mut *self.send_queue.lock());
            let bytes = queued.parts().collect::<Vec<_>>().concat();
            output.write_all(&bytes).await.map_err(TransportError::connection)?;
            output.flush().await.map_err(TransportError::connection)?;
        }
    }

    async fn receive_frames(
        self: &Arc<Self>,
        mut input: impl AsyncRead + Unpin,
        service: Option<(&dyn Service, PeerId)>,
    ) -> Result<Infallible, TransportError> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut decoder = FrameDecoder::default();
        let mut heartbeat = Heartbeat::default();
        let mut ticks = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                read = input.read(&mut buffer) => match read.map_err(TransportError::connection)? {
                    0 => return Err(TransportError::connection("the peer left")),
                    len => {
                        heartbeat.on_message();
                        decoder.push(&buffer[..len]);
                    }
                },
                _ = ticks.tick() => {
                    heartbeat.on_tick()?;
                    self.send(Frame::Ping, Bytes::new())?;
                }
            }
            while let Some((frame, payload)) = decoder.next_frame()? {
                self.on_frame(frame, payload, service)?;
            }
        }
    }

    fn on_frame(
        self: &Arc<Self>,
        frame: Frame,
        payload: Bytes,
        service: Option<(&dyn Service, PeerId)>,
    ) -> Result<(), TransportError> {
        match frame {
            Frame::Ping => {}
            Frame::Reply(id) => {
                if let Some(calls) = &mut *self.calls.lock() {
                    calls.answer(id, Ok(payload));
                }
            }
            Frame::Call(id) => {
                let (service, peer) = service.ok_or(TransportError::Malformed)?;
                let control = Arc::clone(self);
                // If the send queue is full, the reply is dropped and the caller times out.
                let reply = move |reply| drop(control.send(Frame::Reply(id), reply));
                service.call(peer, payload, Reply(Box::new(reply)));
            }
        }
        Ok(())
    }
}
