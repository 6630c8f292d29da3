//! Requests whose right answers are known, and the verdict on each.

use std::{cell::RefCell, time::Duration};

use kvgate_http::Origin;
use kvgate_protocol::RECORD_HEADER;
use rand::{RngExt, distr::Alphanumeric, rngs::Xoshiro256PlusPlus};
use serde_json::json;
use tokio::time::timeout;

use super::config::{ChaosError, Config};
use crate::endpoint::{Answer, AskError, Endpoint};

const PROMPT_BYTES_MAX: usize = 600;
const ANSWER_TOKENS: usize = 6;
const RESUMABLE_ANSWER_TOKENS: usize = 40;
pub(super) const TEXT_BYTES_MAX: usize = 1 << 20;
pub(super) const ABANDONED_PERCENT: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// Right, from blocks that were transferred.
    Transferred,
    /// Right, because decode computed the prompt itself.
    Recomputed,
    /// The client was told of a failure, or lost its connection.
    Failed,
    /// The same, after some of the text.
    Broken,
    Abandoned,
    /// Some text was wrong, or an answer that was cut short passed for a whole one.
    Wrong,
    /// No answer and no error came in time.
    Hung,
    /// The model does not give the expected answer without faults either.
    Unjudged,
}

/// Whether a client would take this for a whole answer. Some failures end cleanly under status 200.
pub(super) fn looks_whole(answer: &Result<Answer, AskError>) -> bool {
    matches!(answer, Ok(_) | Err(AskError::Unfinished | AskError::InReply | AskError::NotJson))
}

/// What came back, as far as it came.
#[derive(Default)]
struct Received {
    text: String,
    is_whole: bool,
    was_transferred: bool,
    has_timed_out: bool,
}

impl Received {
    fn verdict(&self, right: &str) -> Verdict {
        match self.is_whole {
            true if self.text != right => Verdict::Wrong,
            true if self.was_transferred => Verdict::Transferred,
            true => Verdict::Recomputed,
            false if !right.starts_with(&self.text) => Verdict::Wrong,
            false if self.has_timed_out => Verdict::Hung,
            false if self.text.is_empty() => Verdict::Failed,
            false => Verdict::Broken,
        }
    }

    /// Keeps what has come so far, even if the future is dropped.
    async fn ask(&mut self, server: &Endpoint, prompt: &str, tokens: usize, stream: bool) {
        let body =
            json!({"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": stream});
        let on_text = |text: &str| {
            if self.text.len() < TEXT_BYTES_MAX {
                self.text += text;
            }
        };
        let answer = server.ask("/v1/completions", body.to_string().into(), stream, on_text).await;
        self.is_whole = looks_whole(&answer);
        self.has_timed_out = matches!(answer, Err(AskError::TimedOut));
        let record = answer.ok().and_then(|mut answer| answer.headers.remove(RECORD_HEADER));
        let record = record.and_then(|text| kvtransfer::Record::parse(text.as_bytes()));
        self.was_transferred = record.is_some_and(|record| record.is_ok());
    }
}

pub(super) struct Traffic {
    gateway: Endpoint,
    /// Each prompt, with its answer from one engine alone.
    known: Vec<(String, String)>,
    rng: RefCell<Xoshiro256PlusPlus>,
    tokens: usize,
}

impl Traffic {
    /// Asks `engine` for the answers to `count` prompts, with no hand-off.
    pub(super) async fn learn(
        engine: &Origin,
        gateway: &Origin,
        count: usize,
        mut rng: Xoshiro256PlusPlus,
        config: &Config,
    ) -> Result<Self, ChaosError> {
        // Twice the gateway's own limit on a request, plus the time for which the plan may stop it.
        let outages = config.plan.events.iter().map(|event| event.time);
        let limit = (config.patience * 40).saturating_add(outages.max().unwrap_or_default());
        let [engine, gateway] = [engine, gateway].map(|url| Endpoint::new(url, limit));
        let tokens = if config.resumes { RESUMABLE_ANSWER_TOKENS } else { ANSWER_TOKENS };
        let mut known = Vec::new();
        for _ in 0..count {
            let len = rng.random_range(1..=PROMPT_BYTES_MAX);
            let prompt: String = (0..len).map(|_| char::from(rng.sample(Alphanumeric))).collect();
            let mut received = Received::default();
            received.ask(&engine, &prompt, tokens, false).await;
            if !received.is_whole || received.text.is_empty() {
                return Err(ChaosError::Hung("the engine that gives the right answers".into()));
            }
            known.push((prompt, received.text));
        }
        Ok(Self { gateway, known, rng: rng.into(), tokens })
    }

    /// Sends one request, streamed or not. With `may_leave`, the client sometimes disconnects
    /// early.
    pub(super) async fn request(&self, may_leave: bool) -> Verdict {
        let (which, stream, leaves_after) = {
            let mut rng = self.rng.borrow_mut();
            let leaves = rng.random_ratio(ABANDONED_PERCENT, 100) && may_leave;
            let after = Duration::from_millis(rng.random_range(0..20));
            (rng.random_range(0..self.known.len()), rng.random(), leaves.then_some(after))
        };
        let (prompt, right) = &self.known[which];
        let mut received = Received::default();
        let asking = received.ask(&self.gateway, prompt, self.tokens, stream);
        let has_left = timeout(leaves_after.unwrap_or(Duration::MAX), asking).await.is_err();
        match received.verdict(right) {
            Verdict::Failed | Verdict::Broken if has_left => Verdict::Abandoned,
            verdict => verdict,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_that_admits_to_failing_may_be_short() {
        let verdict = |text: &str, is_whole| {
            Received { text: text.into(), is_whole, was_transferred: true, has_timed_out: false }
                .verdict(" a b")
        };
        assert_eq!(verdict(" a b", true), Verdict::Transferred);
        assert_eq!((verdict(" a", true), verdict(" a", false)), (Verdict::Wrong, Verdict::Broken));
        assert_eq!(verdict(" c", false), Verdict::Wrong);
    }

    #[tokio::test]
    async fn a_request_that_gets_no_reply_has_hung() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap()).parse().unwrap();
        let client = kvgate_http::Client::new(url, Duration::from_secs(60));
        let mut received = Received::default();
        received.ask(&Endpoint::of(client, None, Duration::from_millis(1)), "a", 1, false).await;
        assert_eq!(received.verdict(" a b"), Verdict::Hung);
    }
}
