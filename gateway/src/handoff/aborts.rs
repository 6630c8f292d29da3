//! vLLM calls a response `completed` even if it has aborted it half way, as it does when it shuts
//! down. Only its count of aborted requests tells.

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
    /// Call it before the request is sent. `None` if the reply will tell, or the engine cannot.
    pub(super) async fn begin(inbound: &Inbound, worker: &Arc<Worker>) -> Option<Box<Self>> {
        if inbound.request.route != Route::Responses || worker.is_sglang() {
            return None;
        }
        let epoch = worker.aborted_requests.epoch(&worker.metrics(&inbound.config)).await?;
        Some(Box::new(Self {
            worker: Arc::clone(worker),
            epoch,
            config: Arc::clone(&inbound.config),
        }))
    }

    /// Call it when the response has ended.
    pub(super) async fn finish(self: Box<Self>) -> Result<(), Failure> {
        let Self { worker, epoch, config } = &*self;
        let is_whole = worker.aborted_requests.confirm(epoch, &worker.metrics(config)).await;
        if is_whole { Ok(()) } else { Err(Failure::aborted()) }
    }
}
