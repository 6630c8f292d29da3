//! Keeps an answer that may rest on a late read from the client of another proxy. That proxy has
//! the request, so there is no retry.

use std::{mem::replace, sync::Arc};

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, Route,
    reply::{Ending, Events},
};

use crate::{config::Config, handoff::Evidence};

pub(super) struct ReadCheck {
    /// `NotNeeded` once it has been asked.
    evidence: Evidence,
    config: Arc<Config>,
    ending: Ending,
}

impl ReadCheck {
    pub(super) fn new(evidence: Evidence, config: &Arc<Config>, route: Route) -> Option<Self> {
        let is_needed = !matches!(evidence, Evidence::NotNeeded);
        is_needed.then(|| Self { evidence, config: Arc::clone(config), ending: Ending::new(route) })
    }

    pub(super) async fn confirm(&mut self) -> Result<(), ApiError> {
        let evidence = replace(&mut self.evidence, Evidence::NotNeeded);
        evidence.confirm(&self.config).await.map_err(|failure| failure.to_error())
    }

    /// Fails if these events must not be sent, and gives the event to send instead.
    pub(super) async fn on_events(&mut self, events: &Bytes) -> Result<(), (ApiError, Bytes)> {
        if matches!(self.evidence, Evidence::NotNeeded) {
            return Ok(());
        }
        if !Events::have_token(events) {
            self.ending.on_sent(events, Events::inspect(events).count);
            return Ok(());
        }
        self.confirm().await.map_err(|error| {
            let last_event = self.ending.finish(Bytes::new(), &error);
            (error, last_event)
        })
    }
}
