//! What an engine's reply says beyond its status: that it failed, or what only prefill knows.

mod correction;
mod ending;
mod events;
mod failure;
mod prompt_data;
mod usage;

pub use self::failure::Choice;
pub use self::{
    correction::Correction,
    ending::Ending,
    events::{Events, FailedEvent},
    failure::{Failure, disguised_status, failure},
    usage::Usage,
};
