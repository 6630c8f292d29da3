//! One request, from its arrival to the last byte of its answer.

mod attempt;
mod caller;
mod keep_alive;
mod locked;
mod phases;
mod pick;
mod placement;
mod plan;
mod read_check;
mod record;
mod recorder;
mod relay;
mod report;
mod resume;
mod retries;
mod roll_call;
mod routing;
mod salt;
mod samples;
mod serve;
mod stall;
mod stored;
mod tokens;
mod traces;
mod transfers;
mod whole;

pub(crate) use self::{
    caller::{Caller, Tenant},
    pick::{Arrival, Outbound, Picked},
    serve::Proxy,
    stored::stored_response_id,
};
