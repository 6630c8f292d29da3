//! Where an answer can be cut, so that its continuation gives the text of an unbroken run.
//!
//! Token ids arrive before their text: an engine holds back an unfinished character, and text that
//! may become a stop string. Only an engine can turn ids into text, so one is asked.

use serde_json::{Value, json};

use super::{Obstacle, Transcript};
use crate::{ClientRequest, Route};

/// The most tokens that are taken back in search of a seam.
const TOKENS_BACK_MAX: usize = 32;
/// Some tokenizers drop a space at the start of a text, so the answer is decoded after a little of its prompt.
const CONTEXT_TOKENS: usize = 4;

/// A place to continue from.
pub struct Seam {
    pub(super) prompt_tokens: usize,
    /// The prompt, and then the tokens of the answer that are kept.
    pub(super) ids: Vec<u32>,
    /// The text of those tokens that the client has not been sent.
    pub(super) held_text: String,
}

impl Transcript {
    /// Finds the latest seam, and the request that continues from there. `ask` posts JSON to a path
    /// of any engine of the model.
    pub async fn find_seam<F: Future<Output = Option<Value>>>(
        &self,
        ask: impl Fn(&'static str, Value) -> F,
    ) -> Result<(ClientRequest, Seam), Obstacle> {
        self.obstacle.map_or(Ok(()), Err)?;
        let ask = |path, mut body: Value| {
            self.member("model").into_iter().for_each(|model| body["model"] = model);
            ask(path, body)
        };
        let mut ids = match (&self.prompt, self.member("input_ids"), self.member("text")) {
            (Some(prompt), ..) => prompt.clone(),
            (None, Some(ids), _) => ids_of(ids)?,
            (None, None, Some(text)) => {
                let reply =
                    ask("/tokenize", json!({"prompt": text})).await.ok_or(Obstacle::NoWorker)?;
                ids_of(reply.get("tokens").cloned().unwrap_or_default())?
            }
            (None, None, None) => return Err(Obstacle::NoTokenIds),
        };
        let prompt_tokens = ids.len();
        if Some(prompt_tokens) != self.prompt_tokens {
            return Err(Obstacle::NoTokenIds);
        }
        if self.template.route == Route::SglangGenerate && self.is_cumulative.is_none() {
            return Err(Obstacle::Seam);
        }
        ids.extend(&self.ids);

        let text_until = |end: usize| {
            let reply = ask(
                "/detokenize",
                json!({"tokens": ids[prompt_tokens.saturating_sub(CONTEXT_TOKENS)..end]}),
            );
            async {
                let reply = reply.await.ok_or(Obstacle::NoWorker)?;
                let text = reply.get("prompt").or(reply.get("text")).and_then(Value::as_str);
                text.map(str::to_owned).ok_or(Obstacle::NoWorker)
            }
        };
        let context = text_until(prompt_tokens).await?;
        let shows_tokens = self.template.shows_tokens || self.is_cumulative == Some(false);
        let tokens_back_max = if shows_tokens { 0 } else { TOKENS_BACK_MAX.min(self.ids.len()) };
        for tokens_back in 0..=tokens_back_max {
            let end = ids.len() - tokens_back;
            let text = text_until(end).await?;
            let answer = text.strip_prefix(&context).ok_or(Obstacle::Seam)?;
            if !text.ends_with(char::REPLACEMENT_CHARACTER) && !self.may_begin_stop(answer) {
                let held_text = self.held_text(answer, tokens_back)?.to_owned();
                let ids = ids[..end].to_vec();
                let request = self.template.continuation(&ids, (end - prompt_tokens) as u64)?;
                return Ok((request, Seam { prompt_tokens, ids, held_text }));
            }
        }
        Err(Obstacle::Seam)
    }

    fn member(&self, name: &str) -> Option<Value> {
        serde_json::from_slice(self.template.body.get(name)?).ok()
    }

    /// The next worker looks for stop strings only in its own text, and would miss one across the seam.
    fn may_begin_stop(&self, answer: &str) -> bool {
        self.template.stops.iter().any(|stop| {
            let mut beginnings = stop.char_indices().skip(1).map(|(end, _)| &stop[..end]);
            beginnings.any(|beginning| answer.ends_with(beginning))
        })
    }

    /// What the client lacks of the `answer` that the kept tokens spell.
    fn held_text<'a>(&self, answer: &'a str, tokens_back: usize) -> Result<&'a str, Obstacle> {
        let stops = &self.template.stops;
        let held = answer.strip_prefix(&self.text);
        if self.template.route != Route::Chat {
            // Here the texts differ only in special tokens, which a stream leaves out.
            let nothing_is_held = stops.is_empty() && tokens_back == 0;
            return if nothing_is_held { Ok("") } else { held.ok_or(Obstacle::Seam) };
        }
        // Text that a stop string does not explain has been taken by a parser.
        let held_max = stops.iter().map(|stop| stop.chars().count().saturating_sub(1)).max();
        let may_be_parsed = self.text.is_empty() || self.template.body.get("tools").is_some();
        let held_max = held_max.filter(|_| !may_be_parsed).unwrap_or(0);
        let cause = if self.text.starts_with(answer) { Obstacle::Seam } else { Obstacle::Parser };
        held.filter(|held| held.chars().count() <= held_max).ok_or(cause)
    }
}

fn ids_of(list: Value) -> Result<Vec<u32>, Obstacle> {
    serde_json::from_value(list).map_err(|_| Obstacle::NoTokenIds)
}
