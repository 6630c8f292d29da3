//! The prefill leg.

use std::{future::poll_fn, pin::Pin, sync::Arc};

use bytes::Bytes;
use http::Request;
use kvgate_protocol::{
    ApiError, Leg,
    dialect::{Legs, Pair},
    http::{ClientError, Pieces},
    json::Object,
    reply::Correction,
};

use super::{
    detached::{Abandoned, Detached},
    failure::Failure,
    handoff::Handoff,
    inbound::{Inbound, read_whole},
};
use crate::{
    Shared,
    fleet::{Hold, Worker},
};

pub(super) struct PrefillLeg {
    shared: Arc<Shared>,
    inbound: Arc<Inbound>,
    worker: Hold,
    /// The id that both legs carry.
    id: String,
    request: Request<Pieces>,
    planned: Option<Object>,
    abort: Option<Bytes>,
}

impl PrefillLeg {
    pub(super) fn new(
        shared: &Arc<Shared>,
        inbound: &Arc<Inbound>,
        worker: Hold,
        decode_rank: Option<u32>,
    ) -> Result<Self, ApiError> {
        let (dialect, nonce) = (shared.config.dialect, rand::random::<u128>());
        let (prefill_rank, engine_id) = worker.next_rank(shared.config.ranks);
        let pair = Pair {
            nonce,
            prefill_host: worker.client.origin().host(),
            bootstrap_port: worker.bootstrap_port,
            prefill_rank,
            decode_rank,
            engine_id: engine_id.as_deref(),
        };
        let Legs { prefill, handoff: planned, abort } = dialect.legs(&inbound.request, &pair)?;
        let id = match dialect.traits().needs_unique_id {
            true => format!("{}_{:016x}", inbound.id, nonce as u64),
            false => inbound.id.clone(),
        };
        let request = inbound.upstream(prefill, &id, prefill_rank);
        Ok(Self {
            shared: Arc::clone(shared),
            inbound: Arc::clone(inbound),
            worker,
            id,
            request,
            planned,
            abort,
        })
    }

    /// Runs the leg, and returns its hand-off unless prefill kept no blocks.
    ///
    /// If the client leaves, the engine hears of it at once. A reply that was already on its way is
    /// still read, since it alone names the blocks to release.
    pub(super) fn in_turn(self, shared: &Shared) -> Detached<'_, Result<Option<Handoff>, Failure>> {
        Detached::new(shared, |abandoned| async move {
            let Self { shared, inbound, worker, id, request, planned, .. } = self;
            let reply = call(&worker, request, &abandoned).await?;
            let Some(members) = shared.config.dialect.handoff(planned, &reply) else {
                metrics::counter!("kvgate_handoffs_absent_total").increment(1);
                return Ok(None);
            };
            let correction = Correction::from_prefill(&reply);
            Ok(Some(Handoff::leased(shared, inbound, &worker, id, members, correction)))
        })
    }

    /// The hand-off, which is known beforehand, and the leg to run beside decode's.
    pub(super) fn together(
        self,
        decode: &Arc<Worker>,
    ) -> Result<(Handoff, impl Future<Output = Result<Correction, Failure>> + use<>), Failure> {
        let Self { shared, inbound, worker, id, request, planned, abort } = self;
        let members = planned.ok_or_else(|| Failure::bad_reply(Leg::Prefill, "has no hand-off"))?;
        let handoff = Handoff::concurrent(shared, inbound, [&worker, decode], id, members, abort);
        let leg = async move {
            Ok(Correction::from_prefill(&call(&worker, request, &Abandoned::default()).await?))
        };
        Ok((handoff, leg))
    }
}

async fn call(
    worker: &Worker,
    request: Request<Pieces>,
    abandoned: &Abandoned,
) -> Result<Object, Failure> {
    let failed = |error: ClientError| Failure::connection(Leg::Prefill, &error);
    let mut call = worker.client.start(request).await.map_err(failed)?;
    let head = poll_fn(|cx| {
        if abandoned.is_set() {
            call.hang_up();
        }
        Pin::new(&mut call).poll(cx)
    });
    let body = read_whole(Leg::Prefill, head.await.map_err(failed)?).await?.into_body();
    // SGLang answers a batch with a list, of which nothing is needed.
    let body = if body.starts_with(b"[") { Bytes::from_static(b"{}") } else { body };
    let reply =
        Object::parse(body).map_err(|_| Failure::bad_reply(Leg::Prefill, "sent no JSON object"))?;
    worker.on_success(None);
    Ok(reply)
}
