//! The calls of one connection that wait for their replies.

use std::collections::HashMap;

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::TransportError;

const OPEN_MAX: usize = 8192;

pub(super) type Done<T> = oneshot::Sender<Result<T, TransportError>>;

#[derive(Default)]
pub(super) struct Calls {
    open: HashMap<u64, Done<Bytes>>,
    next_id: u64,
}

impl Calls {
    /// The new call's id, or `None` if it was refused.
    pub(super) fn open(&mut self, done: Done<Bytes>) -> Option<u64> {
        if self.open.len() >= OPEN_MAX {
            self.open.retain(|_, done| !done.is_closed());
        }
        if self.open.len() >= OPEN_MAX {
            let _ = done.send(Err(TransportError::Busy));
            return None;
        }
        self.next_id += 1;
        self.open.insert(self.next_id, done);
        Some(self.next_id)
    }

    pub(super) fn answer(&mut self, call: u64, reply: Result<Bytes, TransportError>) {
        if let Some(done) = self.open.remove(&call) {
            let _ = done.send(reply);
        }
    }

    pub(super) fn fail(self, why: &TransportError) {
        for done in self.open.into_values() {
            let _ = done.send(Err(why.clone()));
        }
    }
}
