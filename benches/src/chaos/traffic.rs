//! Requests whose right answers are known, and the verdict on each.

use std::{cell::RefCell, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Uri, header};
use http_body_util::BodyExt;
use kvgate_http::Client;
use kvgate_protocol::{RECORD_HEADER, reply, sse};
use rand::{RngExt, distr::Alphanumeric, rngs::Xoshiro256PlusPlus};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{ChaosError, Config};

const PROMPT_BYTES_MAX: usize = 600;
const ANSWER_TOKENS: usize = 6;
const RESUMABLE_ANSWER_TOKENS: usize = 40;
const REPLY_BYTES_MAX: usize = 1 << 20;
const ABANDONED_PERCENT: u32 = 5;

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
}

/// What came back, as far as it came.
#[derive(Default)]
struct Received {
    text: String,
    is_whole: bool,
    was_transferred: bool,
}

impl Received {
    fn verdict(&self, right: &str) -> Verdict {
        match self.is_whole {
            true if self.text != right => Verdict::Wrong,
            true if self.was_transferred => Verdict::Transferred,
            true => Verdict::Recomputed,
            false if self.text.is_empty() => Verdict::Failed,
            false if right.starts_with(&self.text) => Verdict::Broken,
            false => Verdict::Wrong,
        }
    }

    fn add(&mut self, chunk: &[u8]) {
        let chunk: Value = serde_json::from_slice(chunk).unwrap_or_default();
        self.text += chunk["choices"][0]["text"].as_str().unwrap_or_default();
    }
}

pub(super) struct Traffic {
    gateway: Client,
    /// Each prompt, with its answer from one engine alone.
    known: Vec<(String, String)>,
    rng: RefCell<Xoshiro256PlusPlus>,
    limit: Duration,
    tokens: usize,
}

impl Traffic {
    /// Asks `engine` for the answers to `count` prompts, with no hand-off.
    pub(super) async fn learn(
        engine: &Client,
        gateway: Client,
        count: usize,
        mut rng: Xoshiro256PlusPlus,
        config: &Config,
    ) -> Result<Self, ChaosError> {
        let limit = config.patience * 40;
        let tokens = if config.resumes { RESUMABLE_ANSWER_TOKENS } else { ANSWER_TOKENS };
        let mut known = Vec::new();
        for _ in 0..count {
            let len = rng.random_range(1..=PROMPT_BYTES_MAX);
            let prompt: String = (0..len).map(|_| char::from(rng.sample(Alphanumeric))).collect();
            let mut received = Received::default();
            let _ = timeout(limit, ask(engine, &prompt, tokens, false, &mut received)).await;
            if !received.is_whole || received.text.is_empty() {
                return Err(ChaosError::Hung("the engine that gives the right answers".into()));
            }
            known.push((prompt, received.text));
        }
        Ok(Self { gateway, known, rng: rng.into(), limit, tokens })
    }

    /// One request, streamed or not. If it `may_leave`, now and then its client does.
    pub(super) async fn request(&self, may_leave: bool) -> Verdict {
        let (which, stream, leaves_after) = {
            let mut rng = self.rng.borrow_mut();
            let leaves = rng.random_ratio(ABANDONED_PERCENT, 100) && may_leave;
            let after = Duration::from_millis(rng.random_range(0..20));
            (rng.random_range(0..self.known.len()), rng.random(), leaves.then_some(after))
        };
        let (prompt, right) = &self.known[which];
        let mut received = Received::default();
        let asking = ask(&self.gateway, prompt, self.tokens, stream, &mut received);
        let has_ended = timeout(leaves_after.unwrap_or(self.limit), asking).await.is_ok();
        match received.verdict(right) {
            Verdict::Failed | Verdict::Broken if !has_ended && leaves_after.is_some() => {
                Verdict::Abandoned
            }
            verdict => verdict,
        }
    }
}

async fn ask(
    server: &Client,
    prompt: &str,
    tokens: usize,
    stream: bool,
    received: &mut Received,
) -> Option<()> {
    let body = json!({"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": stream});
    let mut request = Request::new(Bytes::from(body.to_string()).into());
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static("/v1/completions");
    request
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let response =
        server.send(request).await.ok().filter(|response| response.status().is_success())?;
    let record = response.headers().get(RECORD_HEADER);
    received.was_transferred = record
        .and_then(|text| kvtransfer::Record::parse(text.as_bytes()))
        .is_some_and(|record| record.is_ok());
    let mut download = response.into_body();
    if !stream {
        received.add(&kvgate_http::collect(download, REPLY_BYTES_MAX).await.ok()?);
        received.is_whole = true;
        return Some(());
    }
    let mut framer = sse::Framer::default();
    while let Some(frame) = download.frame().await {
        let events = framer.push(frame.ok()?.into_data().ok()?).ok()?;
        sse::data(&events).for_each(|chunk| received.add(chunk));
        if reply::Events::inspect(&events).failure.is_some()
            || received.text.len() > REPLY_BYTES_MAX
        {
            return None;
        }
    }
    // To a client, a stream that ends cleanly with no error is a whole answer.
    received.is_whole = true;
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_that_admits_to_failing_may_be_short() {
        let verdict = |text: &str, is_whole| {
            Received { text: text.into(), is_whole, was_transferred: true }.verdict(" a b")
        };
        assert_eq!(verdict(" a b", true), Verdict::Transferred);
        assert_eq!((verdict(" a", true), verdict(" a", false)), (Verdict::Wrong, Verdict::Broken));
        assert_eq!(verdict(" c", false), Verdict::Wrong);
    }
}
