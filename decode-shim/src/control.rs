//! The gRPC control plane.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use kvgate_protocol::shim::{
    self, Accounts, DescribeRequest, Description, DrainReply, DrainRequest, Phase, WatchRequest,
};
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::Shim;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The limit for gateways, and again for other clients.
const WATCHERS_MAX: usize = 1024;

/// The open streams of accounts.
pub(crate) struct Watchers {
    gateways: Arc<Semaphore>,
    others: Arc<Semaphore>,
    dismissed: CancellationToken,
}

impl Watchers {
    pub(crate) fn new() -> Self {
        Self {
            gateways: Arc::new(Semaphore::new(WATCHERS_MAX)),
            others: Arc::new(Semaphore::new(WATCHERS_MAX)),
            dismissed: CancellationToken::new(),
        }
    }

    pub(crate) fn has_gateway(&self) -> bool {
        self.gateways.available_permits() < WATCHERS_MAX
    }

    /// Ends the streams, which would otherwise hold up a shutdown.
    pub(crate) fn dismiss(&self) {
        self.dismissed.cancel();
    }
}

pub(crate) struct Control(pub(crate) Arc<Shim>);

#[tonic::async_trait]
impl shim::Shim for Control {
    type WatchStream = BoxStream<'static, Result<Accounts, Status>>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        Ok(Response::new(self.0.description.clone()))
    }

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let shim = Arc::clone(&self.0);
        let Watchers { gateways, others, dismissed } = &self.0.watchers;
        let places = if request.get_ref().grants_drains { gateways } else { others };
        let place = Arc::clone(places).try_acquire_owned();
        let place = place.map_err(|_| Status::resource_exhausted("too many are watching"))?;
        let mut phases = shim.slots.phase.subscribe();
        phases.mark_changed();
        let stream = futures_util::stream::unfold((shim, phases, place), async |mut state| {
            let (shim, phases, _) = &mut state;
            let _ = timeout(WATCH_INTERVAL, phases.changed()).await;
            let phase = *phases.borrow_and_update();
            Some((Ok(message(phase, shim)), state))
        });
        Ok(Response::new(stream.take_until(dismissed.clone().cancelled_owned()).boxed()))
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Result<Response<DrainReply>, Status> {
        let off = || Status::permission_denied("drains on request are off: set KVGATE_ADMIN_KEY");
        let key = self.0.config.admin_key.as_ref().ok_or_else(off)?;
        key.check("admin", request.metadata().as_ref())
            .map_err(|refusal| Status::unauthenticated(refusal.message))?;
        self.0.slots.advance(Phase::Serving, Phase::WantsDrain);
        Ok(Response::new(DrainReply { phase: (*self.0.slots.phase.borrow()).into() }))
    }
}

fn message(phase: Phase, shim: &Shim) -> Accounts {
    let accounts = shim.accounts();
    Accounts {
        is_drain_ending: shim.is_drain_ending.load(std::sync::atomic::Ordering::Relaxed),
        phase: phase.into(),
        verdict: accounts.trend.verdict.name().into(),
        growth_bytes_per_min: accounts.trend.growth_bytes_per_min,
        held_bytes: accounts.held_bytes,
        pss_bytes: accounts.kinds.named().map(|(kind, bytes)| (kind.into(), bytes)).into(),
        registered_bytes: accounts.registered.bytes,
        unaccounted_bytes: accounts.unaccounted_bytes,
        limit_bytes: accounts.memory_limit.map(|memory_limit| memory_limit.limit_bytes),
        seconds_left: accounts.memory_limit.and_then(|memory_limit| memory_limit.seconds_left),
    }
}
