//! An engine may call a response `completed` even if it has aborted it half way, as vLLM does when it
//! shuts down. Only its count of aborted requests tells.

use std::sync::Arc;

use kvgate_protocol::Route;

use super::{failure::Failure, inbound::Inbound};
use crate::{
    config::Config,
    upstream::{Epoch, Worker},
};

pub(super) struct AbortCheck {
    worker: Arc<Worker>,
    epoch: Arc<Epoch>,
    config: Arc<Config>,
}

impl AbortCheck {
    /// Call it before the request is sent. `None` if the reply itself would show an abort, or the
    /// engine does not count them.
    pub(super) async fn begin(inbound: &Inbound, worker: &Arc<Worker>) -> Option<Box<Self>> {
        if inbound.request.route != Route::Responses {
            return None;
        }
        let epoch = worker.aborted_requests(&inbound.config)?.epoch().await?;
        Some(Box::new(Self {
            worker: Arc::clone(worker),
            epoch,
            config: Arc::clone(&inbound.config),
        }))
    }

    /// Call it when the response has ended.
    pub(super) async fn finish(self: Box<Self>) -> Result<(), Failure> {
        let Self { worker, epoch, config } = &*self;
        match worker.aborted_requests(config) {
            Some(aborts) if aborts.confirm(epoch).await => Ok(()),
            _ => Err(Failure::aborted()),
        }
    }
}
