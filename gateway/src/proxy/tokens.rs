//! A request's counts of tokens: the engines' own where they give them, and else estimates.

use kvgate_protocol::reply::Usage;

#[derive(Clone, Default)]
pub(super) struct TokenCounts {
    /// From decode's answer. A stream has it only if its client asks.
    pub(super) usage: Usage,
    pub(super) prompt_by_prefill: Option<u64>,
    pub(super) prompt_by_size: u64,
    /// A stream's events that have data. Most hold one token.
    pub(super) events: u64,
}

impl TokenCounts {
    fn counted_prompt(&self) -> Option<u64> {
        self.usage.prompt_tokens().or(self.prompt_by_prefill)
    }

    pub(super) fn prompt(&self) -> u64 {
        self.counted_prompt().unwrap_or(self.prompt_by_size)
    }

    pub(super) fn output(&self) -> u64 {
        self.usage.output_tokens().unwrap_or(self.events)
    }

    pub(super) fn are_estimated(&self) -> bool {
        self.counted_prompt().is_none() || (self.events > 0 && self.usage.output_tokens().is_none())
    }
}
