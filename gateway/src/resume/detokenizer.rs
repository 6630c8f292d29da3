//! The text that a stream has for some of its answer's tokens.
//!
//! A stream leaves special tokens out. SGLang's `/detokenize` does so too, but vLLM's spells them
//! out, and does not say which they are. They are recognised by what the stream has shown.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};

use super::obstacle::Obstacle;

/// Some tokenizers drop a space at the start of a text, so the answer is decoded after a little of its prompt.
const CONTEXT_TOKENS: usize = 4;
/// The most special tokens that are looked for in the text that has been sent. Repeats count once.
const HIDDEN_TOKENS_MAX: usize = 8;

pub(super) struct Detokenizer<'a, A> {
    ask: A,
    context_ids: &'a [u32],
    context: String,
    skips_special_tokens: bool,
    engine_obeys_skip: AtomicBool,
    /// The ids that the stream is known to leave out.
    pub(super) hidden: Vec<u32>,
}

impl<'a, A: Fn(&'static str, Value) -> F, F: Future<Output = Option<Value>>> Detokenizer<'a, A> {
    pub(super) async fn new(
        ask: A,
        prompt: &'a [u32],
        skips_special_tokens: bool,
    ) -> Result<Self, Obstacle> {
        let mut detokenizer = Self {
            ask,
            context_ids: &prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..],
            context: String::new(),
            skips_special_tokens,
            engine_obeys_skip: AtomicBool::new(false),
            hidden: Vec::new(),
        };
        detokenizer.context = detokenizer.text(&[]).await?;
        Ok(detokenizer)
    }

    /// Whether [`Self::text`] is known to leave out the same special tokens as the stream.
    pub(super) fn is_exact(&self) -> bool {
        !self.skips_special_tokens || self.engine_obeys_skip.load(Relaxed)
    }

    /// The text of these tokens, as the beginning of the answer.
    pub(super) async fn text(&self, answer: &[u32]) -> Result<String, Obstacle> {
        let shown = answer.iter().filter(|id| !self.hidden.contains(id));
        let tokens = Vec::from_iter(self.context_ids.iter().chain(shown));
        let body = json!({"tokens": tokens, "skip_special_tokens": self.skips_special_tokens});
        let reply = (self.ask)("/detokenize", body).await.ok_or(Obstacle::NoWorker)?;
        // vLLM's member is `prompt`, and SGLang's is `text`.
        self.engine_obeys_skip.store(reply.get("prompt").is_none(), Relaxed);
        let text = reply.get("prompt").or(reply.get("text")).and_then(Value::as_str);
        let text = text.ok_or(Obstacle::NoWorker)?.strip_prefix(&self.context);
        text.map(str::to_owned).ok_or(Obstacle::Seam)
    }

    /// Finds the tokens that the text `sent` has left out. Returns the answer's text without them.
    pub(super) async fn align(&mut self, answer: &[u32], sent: &str) -> Result<String, Obstacle> {
        loop {
            let text = self.text(answer).await?;
            if text.starts_with(sent) {
                return Ok(text);
            }
            if self.is_exact() || sent.starts_with(&text) || self.hidden.len() >= HIDDEN_TOKENS_MAX
            {
                return Err(Obstacle::Seam);
            }
            // The first token that departs from `sent` lies between these numbers of tokens.
            let (mut agrees, mut departs) = (0, answer.len());
            while departs - agrees > 1 {
                let middle = agrees.midpoint(departs);
                let text = self.text(&answer[..middle]).await?;
                match sent.starts_with(text.trim_end_matches(char::REPLACEMENT_CHARACTER)) {
                    true => agrees = middle,
                    false => departs = middle,
                }
            }
            // Ordinary text that spells a special token could put the blame on a part of that spelling.
            let id = *answer.get(agrees).ok_or(Obstacle::Seam)?;
            let spelling = self.text(&[id]).await?;
            if !spelling.trim_start().starts_with(['<', '[']) || !spelling.ends_with(['>', ']']) {
                return Err(Obstacle::Seam);
            }
            self.hidden.push(id);
        }
    }
}
