//! The prefill leg.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::Request;
use kvgate_http::ClientError;
use kvgate_protocol::{ApiError, Leg, Pieces, json::Object, reply::Correction};

use super::{
    detached::{Abandoned, Detached},
    evidence::Evidence,
    failure::Failure,
    guard::Handoff,
    inbound::Inbound,
    lease::{Lease, less_margin},
    release::Releaser,
    reply::read_whole,
};
use crate::{
    dispatch::{DecodeSlot, LoadGuard},
    engines::{Legs, Pair, handoff_for},
    upstream::Worker,
};

pub(crate) struct PrefillLeg {
    inbound: Arc<Inbound>,
    load: LoadGuard,
    rank: Option<u32>,
    /// The id that both legs carry.
    request_id: String,
    request: Request<Pieces>,
    /// The hand-off's members, in dialects where the gateway writes them.
    planned: Option<Object>,
    abort: Option<Bytes>,
}

impl PrefillLeg {
    pub(crate) fn new(
        inbound: &Arc<Inbound>,
        load: LoadGuard,
        decode: &DecodeSlot,
    ) -> Result<Self, ApiError> {
        let worker = load.worker();
        let dialect = worker.dialect;
        let rank = worker.rank(load.rank());
        let pair = Pair {
            nonce: decode.worker().nonce(),
            tenant: inbound.tenant.as_ref(),
            prefill_host: worker.spec.url.host(),
            bootstrap_port: worker.bootstrap_port(),
            prefill_rank: rank.number,
            decode_rank: decode.rank(),
            engine_id: rank.engine_id.as_deref(),
        };
        let Legs { prefill, handoff: planned, abort } = dialect.legs(&inbound.request, &pair)?;
        let request_id = match dialect.traits().needs_unique_id {
            true => format!("{}_{:016x}", inbound.id, pair.nonce as u64),
            false => inbound.id.clone(),
        };
        let request = inbound.upstream(prefill, &request_id, rank.number);
        Ok(Self {
            inbound: Arc::clone(inbound),
            load,
            rank: rank.number,
            request_id,
            request,
            planned,
            abort,
        })
    }

    /// Runs the leg before decode's, and returns its hand-off unless prefill kept no blocks.
    ///
    /// If the client leaves, the engine is told at once. A reply that was already on its way is
    /// still read, since only that reply names the blocks to release.
    pub(crate) fn in_turn(
        self,
        releaser: &Arc<Releaser>,
    ) -> impl Future<Output = Result<Option<Handoff>, Failure>> {
        let Self { inbound, load, rank, request_id, request, planned, .. } = self;
        let owner = Arc::clone(releaser);
        Detached::new(releaser, |abandoned| async move {
            let began = Instant::now();
            let worker = load.worker();
            let epoch = match worker.dialect.traits().may_read_late {
                true => worker.expired_leases.epoch(&worker.metrics(&inbound.config)).await,
                false => None,
            };
            let (bytes, reply) = call(&load, request, &abandoned).await?;
            let reply = reply.ok_or_else(not_an_object)?;
            let Some(members) = worker.dialect.handoff(planned, &reply) else {
                metrics::counter!("kvgate_handoffs_absent_total").increment(1);
                return Ok(None);
            };
            let members = handoff_for(&inbound.request, members)?;
            let (evidence, salt) = Evidence::of(worker, epoch, &inbound, &members);
            let correction = Correction::from_prefill(&inbound.request, &bytes, Some(&reply));
            let kv_lease = inbound.config.kv_lease;
            let lease = Lease {
                inbound,
                guard: load.begin_lease(),
                prefill_rank: rank,
                prefill_time: began.elapsed(),
                request_id,
                members,
                salt,
                abort: None,
                sent_to: None,
                is_untouched: true,
                deadline: Instant::now() + less_margin(kv_lease),
            };
            Ok(Some(Handoff::new(lease, owner, correction, evidence)))
        })
    }

    /// For legs that run together. Returns the hand-off, which is known beforehand, and the leg to
    /// run beside decode's. Prefill holds its blocks for as long as its request lasts.
    pub(crate) fn together(
        self,
        releaser: &Arc<Releaser>,
        decode: &Arc<Worker>,
    ) -> Result<(Handoff, impl Future<Output = Result<Correction, Failure>> + use<>), Failure> {
        let Self { inbound, load, rank, request_id, request, planned, abort } = self;
        let lease = Lease {
            members: planned.ok_or_else(|| Failure::bad_reply(Leg::Prefill, "has no hand-off"))?,
            deadline: Instant::now() + inbound.config.timeouts.request,
            inbound: Arc::clone(&inbound),
            guard: load.begin_lease(),
            prefill_rank: rank,
            prefill_time: Duration::ZERO,
            request_id,
            salt: None,
            abort,
            sent_to: Some(Arc::clone(decode)),
            is_untouched: false,
        };
        let leg = async move {
            let (bytes, reply) = call(&load, request, &Abandoned::default()).await?;
            Ok(Correction::from_prefill(&inbound.request, &bytes, reply.as_ref()))
        };
        let releaser = Arc::clone(releaser);
        Ok((Handoff::new(lease, releaser, Correction::default(), Evidence::NotNeeded), leg))
    }
}

fn not_an_object() -> Failure {
    Failure::bad_reply(Leg::Prefill, "sent no JSON object")
}

/// The reply, and its members unless it is a list, as SGLang's reply to a batch is.
async fn call(
    load: &LoadGuard,
    request: Request<Pieces>,
    abandoned: &Abandoned,
) -> Result<(Bytes, Option<Object>), Failure> {
    let failed = |error: ClientError| Failure::connection(Leg::Prefill, &error);
    let mut call = load.worker().client.start(request).await.map_err(failed)?;
    let head = poll_fn(|cx| {
        if abandoned.is_set() {
            call.hang_up();
        }
        Pin::new(&mut call).poll(cx)
    });
    let body = read_whole(Leg::Prefill, head.await.map_err(failed)?).await?.into_body();
    let object = (!body.starts_with(b"[")).then(|| Object::parse(body.clone()));
    let object = object.transpose().map_err(|_| not_an_object())?;
    load.on_success();
    Ok((body, object))
}
