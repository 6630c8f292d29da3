//! The gauges by which an autoscaler sizes each model's workers.

use std::sync::Arc;

use kvgate_scheduler::{Class, Demand};
use metrics::gauge;

use crate::dispatch::Dispatcher;

type Gauge = (&'static str, fn(&Demand) -> f64);

const GAUGES: [Gauge; 5] = [
    ("kvgate_pool_workers", |demand| demand.workers as f64),
    ("kvgate_pool_requests_waiting", |demand| demand.requests_waiting as f64),
    ("kvgate_pool_tokens_waiting", |demand| demand.tokens_waiting as f64),
    ("kvgate_pool_saturation", |demand| demand.saturation),
    ("kvgate_pool_workers_wanted", |demand| demand.workers_wanted as f64),
];

/// The scheduler bounds the number of models, and forgets none, so the recorder may keep these.
pub(crate) fn publish_demand(dispatcher: &Arc<Dispatcher>) {
    for (class, queued) in Class::ALL.into_iter().zip(dispatcher.totals().queued_by_class) {
        gauge!("kvgate_class_requests_queued", "class" => class.name()).set(queued as f64);
    }
    for (model, demand) in dispatcher.demand() {
        for (name, value_of) in GAUGES {
            gauge!(name, "model" => model.clone(), "role" => demand.role.name())
                .set(value_of(&demand));
        }
    }
}
