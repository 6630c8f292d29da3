//! What clients and operators call: routes, keys, and the pages that the gateway writes itself.

mod admin;
mod broadcast;
mod clients;
mod cors;
mod demand;
mod pages;
mod redact;
mod routes;
mod series;
mod status;

pub(crate) use self::{
    demand::publish_demand, routes::Frontend, series::render_worker_series,
    status::describe_workers,
};
