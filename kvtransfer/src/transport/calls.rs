//! The calls of one connection that wait for their replies.

use std::collections::HashMap;

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::TransportError;

const OPEN_MAX: usize = 8192;

pub(super) type Responder<T> = oneshot::Sender<Result<T, TransportError>>;

#[derive(Default)]
pub(super) struct PendingCalls {
    open: HashMap<u64, Responder<Bytes>>,
    next_id: u64,
}

impl PendingCalls {
    /// Adds a call and returns its id. If too many are pending, it fails the call and returns
    /// `None`.
    pub(super) fn open(&mut self, responder: Responder<Bytes>) -> Option<u64> {
        if self.open.len() >= OPEN_MAX {
            self.open.retain(|_, responder| !responder.is_closed());
        }
        if self.open.len() >= OPEN_MAX {
            let _ = responder.send(Err(TransportError::Busy));
            return None;
        }
        self.next_id += 1;
        self.open.insert(self.next_id, responder);
        Some(self.next_id)
    }

    pub(super) fn answer(&mut self, call: u64, reply: Bytes) {
        if let Some(responder) = self.open.remove(&call) {
            let _ = responder.send(Ok(reply));
        }
    }

    pub(super) fn fail(self, error: &TransportError) {
        for responder in self.open.into_values() {
            let _ = responder.send(Err(error.clone()));
        }
    }
}
