//! Reads a request's body within the budget, and finds out what the scheduler must know of it.

use std::{sync::Arc, time::Instant};

use http::{StatusCode, Uri, request::Parts};
use kvgate_http::{BodyReader, RequestBody};
use kvgate_protocol::{ApiError, ClientRequest, Route};
use kvgate_scheduler::{ModelKey, PrefillNeed, Role, RoutingRequest, Upload, WorkerKinds};

use super::{
    life::OpenRequest,
    locked::unlock_workers,
    plan::plan,
    routing::{add_cache_reports, needs_cache_reports, routing_request, session_name},
    stored,
};
use crate::{
    config::Config,
    dispatch::{Dispatcher, shortened},
    engines::Plan,
    handoff::{Inbound, headers_for_workers},
    observe::Phase,
};

/// A body up to this size fits into its connection's buffer, so its first piece is read before the
/// request is admitted. For most requests that is all of it.
const SMALL_BODY_BYTES: usize = 64 << 10;

/// A request whose body has been read and charged.
#[derive(Clone)]
pub(crate) struct Admitted {
    pub(crate) inbound: Inbound,
    pub(crate) plan: Plan,
    /// The kinds of worker that its model has.
    kinds: WorkerKinds,
}

impl OpenRequest {
    pub(crate) async fn admit(
        &mut self,
        config: &Arc<Config>,
        head: Parts,
        body: BodyReader<impl RequestBody>,
    ) -> Result<Admitted, ApiError> {
        let read = self.read(config, body).await;
        self.record.span(
            "queue",
            self.record.arrived,
            read.as_ref().err().map(|error| error.cause),
        );
        let (mut request, mut kinds) = read?;
        let (dispatcher, caller) = (&self.services.dispatcher, &self.record.caller);
        if let Some(isolation) = &caller.isolation {
            request = isolation.apply(request)?;
            if stored::is_follow_up(&request) {
                request = Box::pin(stored::resolve_follow_up(dispatcher, config, caller, request))
                    .await?;
            }
        }
        let inbound = Inbound {
            config: Arc::clone(config),
            request,
            id: self.record.id.clone(),
            tenant: caller.namespace(),
            headers: headers_for_workers(config, head.headers),
            path: head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default(),
            asks_for_ids: false,
            keep_alive: None,
            _budget: self.permit.body.clone(),
        };
        if kinds.locked {
            Box::pin(unlock_workers(dispatcher, &inbound)).await?;
            kinds = dispatcher.with_fleet(|fleet, _| fleet.kinds_for(inbound.model()));
        }
        Ok(Admitted { plan: plan(&inbound.request, kinds, config.dialect)?, inbound, kinds })
    }

    /// Each part of the body is charged to the budget before the next is read.
    async fn read(
        &mut self,
        config: &Config,
        mut body: BodyReader<impl RequestBody>,
    ) -> Result<(ClientRequest, WorkerKinds), ApiError> {
        while !body.is_finished() {
            let upload = Upload { received: body.received(), expected: body.expected() };
            if upload.received > 0 || upload.expected > SMALL_BODY_BYTES {
                self.record.phases.enter(Phase::Queue);
                self.permit.buffer(upload, |_| ()).await?;
                self.record.phases.enter(Phase::Read);
            }
            body.read_more().await?;
        }
        let upload = Upload { received: body.received(), expected: body.received() };
        let mut request = ClientRequest::parse(self.record.route, body.into_bytes())?;
        if let Some(model) = request.model().and_then(|name| config.aliases.get(&*name)) {
            request = request.with_text("model", model);
        }
        let model = request.model().map(|name| ModelKey::of(&name));
        self.record.phases.enter(Phase::Queue);
        let kinds = self.permit.buffer(upload, |fleet| fleet.kinds_for(model)).await?;
        self.record.phases.enter(Phase::Read);
        Ok((request, kinds))
    }

    pub(crate) async fn routing(
        &mut self,
        admitted: &Admitted,
    ) -> Result<RoutingRequest, ApiError> {
        let Admitted { inbound, plan, kinds } = admitted;
        let (dispatcher, record) = (&self.services.dispatcher, &mut self.record);
        record.model = inbound.request.model().map(|name| shortened(&name).into());
        if record.caller.needs_salt && record.route == Route::Pooling {
            check_salt_is_honoured(dispatcher, inbound)?;
        }
        let parts = inbound.request.prompt_parts();
        let mut routing = routing_request(inbound, &parts, *kinds, &record.caller);
        if let Some(id) = stored::previous_response_id(&inbound.request) {
            routing.pinned =
                Box::pin(stored::worker_for_follow_up(dispatcher, inbound, &id)).await?;
        }
        record.tokens.prompt_by_size = routing.prompt.tokens();
        self.services.observer.on_body(record, &inbound.request, &parts, || session_name(inbound));
        if needs_cache_reports(inbound, *kinds) {
            let start = Instant::now();
            Box::pin(add_cache_reports(dispatcher, inbound, &parts, &mut routing)).await;
            record.span("tokenize", start, None);
        }
        routing.prefill = match plan {
            _ if record.route == Route::Tokenizer => PrefillNeed::NoModel,
            Plan::DecodeAlone => PrefillNeed::None,
            Plan::HandOff | Plan::Split(_) => PrefillNeed::Wanted,
        };
        Ok(routing)
    }
}

/// Where an engine ignores the cache salt, it has one prefix cache for all tenants.
fn check_salt_is_honoured(dispatcher: &Arc<Dispatcher>, inbound: &Inbound) -> Result<(), ApiError> {
    let mut workers = dispatcher.workers_for(inbound.model(), Role::Decode);
    workers.retain(|worker| !worker.dialect.capabilities().runs_legs_together);
    workers.extend(dispatcher.workers_for(inbound.model(), Role::Regular));
    if !workers.iter().any(|worker| (worker.engine().ignores_salt)(inbound.path.path())) {
        return Ok(());
    }
    let message = "the engine cannot keep tenants' caches apart on this route: see --tenant-cache";
    Err(ApiError::new(StatusCode::BAD_REQUEST, "unsalted_route", message))
}
