//! A client's request, as far as routing needs to understand it.

mod internal;
mod isolation;
mod namespace;
mod parts;
mod prompt;
mod route;
mod samples;
mod view;

pub use self::{
    internal::strip_internal_headers,
    isolation::Isolation,
    namespace::{Namespace, response_id, unsealed_response_id},
    prompt::PromptPart,
    route::Route,
    samples::{Samples, StreamMerger},
    view::ClientRequest,
};
