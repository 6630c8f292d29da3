//! One request, from its arrival to the last byte of its answer.

mod attempt;
mod caller;
mod phases;
mod record;
mod recorder;
mod relay;
mod routing;
mod samples;
mod serve;
mod stall;
mod tokens;
mod traces;
mod transfers;
mod whole;

pub(crate) use self::{caller::Caller, serve::Proxy};
