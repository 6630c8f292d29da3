//! A request whose legs the gateway runs itself.

use std::{future::ready, pin::pin, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Response, request::Parts};
use kvgate_http::{Body, BodyReader};
use kvgate_protocol::{Route, Samples};

use super::{
    answer::{Served, before, respond},
    attempt::{Answer, Attempts},
    intake::Admitted,
    keep_alive::KeepAlive,
    life::{OpenRequest, Services},
    resuming::Resumption,
    samples::merge_samples,
};
use crate::{
    config::Config,
    dispatch::{Caller, KeptGuard},
    engines::Plan,
    handoff::Failure,
    resume::Obstacle,
};

/// A response that is yet to come.
pub(crate) type Pending = BoxFuture<'static, Response<Body>>;

/// Admission is a future of its own, so that its memory is free while the request waits for a token.
#[expect(clippy::async_yields_async, reason = "the two futures run one after the other")]
pub(crate) fn serve(
    services: &Arc<Services>,
    config: Arc<Config>,
    route: Route,
    caller: Caller,
    mut head: Parts,
    body: BodyReader,
) -> Pending {
    let mut open = OpenRequest::new(services, route, caller, &mut head.headers);
    let admission = Box::pin(async move {
        let deadline = open.record.arrived + config.timeouts.request;
        let admitted = before(deadline, pin!(open.admit(&config, head, body))).await;
        match admitted.map(Box::new) {
            Err(error) => {
                ready(respond(&config, open, Err(error.into()), None).into_response()).boxed()
            }
            Ok(admitted) if let Plan::Split(samples) = admitted.plan => {
                serve_samples(open, admitted, samples).boxed()
            }
            Ok(mut admitted) => KeepAlive::attach(&mut admitted.inbound).run(run(open, admitted)),
        }
    });
    admission.flatten().boxed()
}

fn serve_samples(
    open: Box<OpenRequest>,
    original: Box<Admitted>,
    samples: Samples,
) -> impl Future<Output = Response<Body>> {
    let (route, budget) = (open.record.route, KeptGuard::new(&open.services.dispatcher));
    let responses = open.split(samples.count()).enumerate().map(|(number, open)| {
        let mut sample = original.clone();
        sample.inbound.id = open.record.id.clone();
        sample.inbound.request = samples.request(&sample.inbound.request, number);
        run(open, sample).map(Served::into_response)
    });
    merge_samples(samples, route, responses.map(FutureExt::boxed).collect(), budget)
}

/// The attempts may outlive the response's head, so this future owns all that they need.
async fn run(mut open: Box<OpenRequest>, admitted: Box<Admitted>) -> Served {
    let config = Arc::clone(&admitted.inbound.config);
    let deadline = open.record.arrived + config.timeouts.request;
    let mut resumption = None;
    let answer = before(deadline, pin!(attempt(&mut open, admitted, &mut resumption))).await;
    respond(&config, open, answer, resumption)
}

async fn attempt(
    open: &mut OpenRequest,
    mut admitted: Box<Admitted>,
    resumption: &mut Option<Result<Box<Resumption>, Obstacle>>,
) -> Result<Answer, Failure> {
    let routing = open.routing(&admitted).await?;
    let Admitted { inbound, plan, .. } = &mut *admitted;
    if inbound.config.resume_max > 0 && inbound.request.is_streamed() {
        let resumption = resumption.insert(match plan {
            Plan::Split(_) => Err(Obstacle::Samples),
            _ => Resumption::new(&open.services.dispatcher, inbound, &routing),
        });
        inbound.asks_for_ids = resumption.is_ok();
    }
    Attempts::new(open, { admitted }.inbound, routing).run().await
}
