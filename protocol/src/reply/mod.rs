//! What an engine's reply says beyond its status: that it failed, or what only prefill knows.

mod correction;
mod ending;
mod events;
mod failure;
mod outline;
mod prompt_data;
mod usage;
mod whole;

pub use self::{
    correction::Correction,
    ending::Ending,
    events::{Events, FailedEvent},
    failure::{Failure, disguised_status, failure},
    usage::Usage,
    whole::Reply,
};
