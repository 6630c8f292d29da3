//! One request, from its arrival to the last byte of its answer.

mod attempt;
mod record;
mod relay;
mod routing;
mod serve;
mod traces;
mod transfers;

pub(crate) use self::serve::Proxy;
