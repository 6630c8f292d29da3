//! A request whose legs the gateway runs itself.

use std::{pin::pin, sync::Arc};

use futures_util::FutureExt;
use http::{Request, Response};
use kvgate_http::{Body, BodyReader};
use kvgate_protocol::{Route, Samples};

use super::{
    answer::{before, respond},
    attempt::{Answer, Attempts},
    intake::Admitted,
    keep_alive::{KeepAlive, Served},
    life::{OpenRequest, Services},
    resuming::Resumption,
    samples::merge_samples,
};
use crate::{config::Config, dispatch::Caller, engines::Plan, handoff::Failure, resume::Obstacle};

pub(crate) async fn serve(
    services: &Arc<Services>,
    config: &Arc<Config>,
    route: Route,
    caller: Caller,
    request: Request<BodyReader>,
) -> Response<Body> {
    let (mut head, body) = request.into_parts();
    let mut open = OpenRequest::new(services, route, caller, &mut head.headers);
    let deadline = open.record.arrived + config.timeouts.request;
    let admitted = before(deadline, pin!(open.admit(config, head, body))).await;
    let mut admitted = match admitted {
        Ok(admitted) => Box::new(admitted),
        Err(error) => return respond(config, open, Err(error.into()), None).0,
    };
    if let Plan::Split(samples) = admitted.plan {
        return Box::pin(serve_samples(open, admitted, samples)).await;
    }
    KeepAlive::attach(&mut admitted.inbound).run(Box::pin(run(open, admitted))).await
}

fn serve_samples(
    open: Box<OpenRequest>,
    original: Box<Admitted>,
    samples: Samples,
) -> impl Future<Output = Response<Body>> {
    let route = open.record.route;
    let responses = open.split(samples.count()).enumerate().map(|(number, open)| {
        let mut sample = original.clone();
        sample.inbound.id = open.record.id.clone();
        sample.inbound.request = samples.request(&sample.inbound.request, number);
        run(open, sample).map(|(response, _)| response)
    });
    merge_samples(samples, route, responses.map(FutureExt::boxed).collect())
}

/// Its attempts may outlive the response's head, so it owns all that they need.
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
    if inbound.config.resumes > 0 && inbound.request.is_streamed() {
        let resumption = resumption.insert(match plan {
            Plan::Split(_) => Err(Obstacle::Samples),
            _ => Resumption::new(&open.services.dispatcher, inbound, &routing),
        });
        inbound.asks_for_ids = resumption.is_ok();
    }
    Attempts::new(open, { admitted }.inbound, routing).run().await
}
