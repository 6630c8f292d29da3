//! A client's request, as far as routing needs to understand it.

mod internal;
mod prompt;
mod samples;
mod view;

pub use self::{
    internal::strip_internal_headers,
    prompt::PromptPart,
    samples::{Samples, StreamMerger},
    view::{ClientRequest, Route},
};
