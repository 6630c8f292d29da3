//! One request, from its arrival to the last byte of its answer.

mod attempt;
mod record;
mod relay;
mod routing;
mod samples;
mod serve;
mod stall;
mod traces;
mod transfers;

pub(crate) use self::serve::Proxy;
