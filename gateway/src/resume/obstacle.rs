//! Why a stream is not continued.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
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
        self.into()
    }
}
