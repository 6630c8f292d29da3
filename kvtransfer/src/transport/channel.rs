//! The calls and replies of one connection over a stream of bytes, on verbs and TCP.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    calls::PendingCalls,
    frame::{Frame, FrameDecoder, SendQueue},
};
use crate::{PeerId, Reply, Service, TransportError};

/// On a listener's side, what answers the peer's calls.
pub(super) type Answerer<'a> = Option<(&'a dyn Service, PeerId)>;

/// Any thread may call or reply. The connection's own task moves the bytes.
pub(super) struct Channel {
    /// `None` once the connection has ended.
    calls: Mutex<Option<PendingCalls>>,
    pub(super) send_queue: Mutex<SendQueue>,
    pub(super) has_frames: Notify,
    pub(super) closed: CancellationToken,
}

impl Channel {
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

    pub(super) fn send(&self, frame: Frame, payload: Bytes) -> Result<(), TransportError> {
        self.send_queue.lock().push(frame, payload)?;
        self.has_frames.notify_one();
        Ok(())
    }

    /// Handles the whole frames that have arrived.
    pub(super) fn receive(
        self: &Arc<Self>,
        decoder: &mut FrameDecoder,
        answerer: Answerer<'_>,
    ) -> Result<(), TransportError> {
        while let Some((frame, payload)) = decoder.next_frame()? {
            match frame {
                Frame::Ping => {}
                Frame::Reply(id) => {
                    if let Some(calls) = &mut *self.calls.lock() {
                        calls.answer(id, payload);
                    }
                }
                Frame::Call(id) => {
                    let (service, peer) = answerer.ok_or(TransportError::Malformed)?;
                    let channel = Arc::clone(self);
                    // If the send queue is full, the reply is dropped and the caller times out.
                    let reply = move |reply| drop(channel.send(Frame::Reply(id), reply));
                    service.call(peer, payload, Reply(Box::new(reply)));
                }
            }
        }
        Ok(())
    }

    /// Fails the calls that wait, and all later ones.
    pub(super) fn fail_calls(&self, error: &TransportError) {
        if let Some(calls) = self.calls.lock().take() {
            calls.fail(error);
        }
    }
}
