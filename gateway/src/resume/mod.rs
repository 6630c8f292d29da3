//! Continues a broken stream at another worker, from the token ids so far. Nothing here does I/O.
//!
//! A [`Transcript`] follows a stream's events. After a break it finds a [`Seam`], where the answer can
//! be cut without changing its text, and makes the next worker's events look like the rest of the first's.

mod event;
mod seam;
mod speller;
mod template;
mod transcript;

use bytes::Bytes;

pub(crate) use self::{seam::Seam, transcript::Transcript};
use kvgate_protocol::{
    ClientRequest, Route,
    json::{Edit, Object},
};

/// Why a stream is not continued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// Its API gives no token ids.
    Route,
    /// It has several samples, beams or prompts.
    Samples,
    /// A grammar would start again.
    Grammar,
    /// A penalty would forget the tokens so far.
    Penalty,
    /// Its seeded sampler would draw other numbers.
    Seed,
    /// Its prompt is not only text.
    Media,
    /// It has a member that is not known to be safe.
    Option,
    /// A tool or reasoning parser has taken some of the text.
    Parser,
    /// An engine gave no token ids, or did not take ours.
    NoTokenIds,
    /// No cut was found that lies between characters and outside a possible stop string.
    Seam,
    /// The buffer budget had no room for its token ids.
    Budget,
    /// It has been continued as often as allowed.
    Limit,
    /// No worker could take it.
    NoWorker,
}

impl Obstacle {
    /// The name in logs and metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Route => "route",
            Self::Samples => "samples",
            Self::Grammar => "grammar",
            Self::Penalty => "penalty",
            Self::Seed => "seed",
            Self::Media => "media",
            Self::Option => "option",
            Self::Parser => "parser",
            Self::NoTokenIds => "no_token_ids",
            Self::Seam => "seam",
            Self::Budget => "budget",
            Self::Limit => "limit",
            Self::NoWorker => "no_worker",
        }
    }
}

/// The request's body, changed so that its stream has token ids. `None` if it has them anyway, or
/// if the engine would refuse: SGLang does for chat.
pub(crate) fn asking_for_ids(request: &ClientRequest, is_sglang: bool) -> Option<Bytes> {
    let can_ask =
        request.route == Route::Completions || (request.route == Route::Chat && !is_sglang);
    let ask = |body: &Object| body.splice(&[Edit::set("return_token_ids", "true")]).into_bytes();
    can_ask.then(|| ask(&request.body))
}

#[cfg(test)]
mod tests;
