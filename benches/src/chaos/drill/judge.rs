//! Prompts that each have something of their own to recall, and the verdict on each answer.
//!
//! Batching can change a greedy text, so an answer is not compared with another. It is right if it
//! has its prompt's password, which stands only at the prompt's start. A miss is wrong only if the
//! healed cluster recalls that password.

use std::{cell::RefCell, time::Duration};

use rand::{RngExt, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use serde_json::json;
use tokio::time::timeout;

use crate::{
    chaos::traffic::{ABANDONED_PERCENT, TEXT_BYTES_MAX, Verdict, looks_whole},
    endpoint::{AskError, Endpoint},
};

const WORDS: [&str; 16] = [
    "mango", "piano", "candle", "garden", "pencil", "window", "rocket", "tiger", "lemon", "castle",
    "violin", "forest", "button", "anchor", "pillow", "dragon",
];
const FILLER: &str = "The river runs past the old mill and under the stone bridge to the sea. ";
/// Enough filler for a prompt to fill a block of 128 tokens, which decode then caches.
const FILLER_REPEATS: usize = 7;
const PASSWORD_WORDS: usize = 3;
const ANSWER_TOKENS: usize = 6;

#[derive(Clone)]
pub(super) struct Question {
    /// It makes the prompt new to every cache.
    number: u32,
    password: String,
}

impl Question {
    fn prompt(&self) -> String {
        let Self { number, password } = self;
        let told = format!("The password is: {password}.\n").repeat(3);
        format!("Note {number}.\n{told}{}\nThe password is:", FILLER.repeat(FILLER_REPEATS))
    }
}

pub(super) struct Judge<'a> {
    router: &'a Endpoint,
    model: String,
    rng: RefCell<Xoshiro256PlusPlus>,
}

impl<'a> Judge<'a> {
    pub(super) fn new(router: &'a Endpoint, model: String, rng: Xoshiro256PlusPlus) -> Self {
        Self { router, model, rng: rng.into() }
    }

    pub(super) fn question(&self) -> Question {
        let words = WORDS.sample(&mut *self.rng.borrow_mut(), PASSWORD_WORDS);
        // Not from the seed, since a repeated drill would find its prompts in decode's cache.
        Question { number: rand::random(), password: Vec::from_iter(words.copied()).join(" ") }
    }

    /// [`Verdict::Wrong`] is provisional: see [`Self::confirm_miss`].
    pub(super) async fn ask(&self, question: &Question, may_leave: bool) -> Verdict {
        let (stream, leaves_after) = {
            let mut rng = self.rng.borrow_mut();
            let leaves = rng.random_ratio(ABANDONED_PERCENT, 100) && may_leave;
            let after = Duration::from_millis(rng.random_range(0..500));
            (rng.random(), leaves.then_some(after))
        };
        let mut text = String::new();
        let on_text = |more: &str| {
            if text.len() < TEXT_BYTES_MAX {
                text += more;
            }
        };
        let body = self.body(&question.prompt(), ANSWER_TOKENS, stream);
        let asking = self.router.ask("/v1/completions", body.into(), stream, on_text);
        match timeout(leaves_after.unwrap_or(Duration::MAX), asking).await {
            Err(_) => Verdict::Abandoned,
            Ok(Ok(_)) if text.contains(&question.password) => Verdict::Transferred,
            Ok(answer) if looks_whole(&answer) => {
                tracing::info!(question.password, text, "an answer lacks its password");
                Verdict::Wrong
            }
            Ok(Err(AskError::TimedOut)) => Verdict::Hung,
            Ok(_) if text.is_empty() => Verdict::Failed,
            Ok(_) => Verdict::Broken,
        }
    }

    /// Asks for the missed password again in new prompts, to see whether the model can recall it at
    /// all. Call it with no faults in force.
    pub(super) async fn confirm_miss(&self, missed: &Question) -> Verdict {
        for _ in 0..2 {
            let question = Question { number: rand::random(), ..missed.clone() };
            if self.ask(&question, false).await == Verdict::Wrong {
                return Verdict::Unjudged;
            }
        }
        Verdict::Wrong
    }

    /// Has a prefill worker compute a new prompt of about this many tokens, with no hand-off.
    pub(super) async fn fill(&self, prefill: &Endpoint, tokens: usize) {
        let prompt = format!("{} {}", rand::random::<u64>(), FILLER.repeat(tokens / 16));
        // Only the work matters.
        let _ = prefill
            .ask("/v1/completions", self.body(&prompt, 1, false).into(), false, |_| {})
            .await;
    }

    fn body(&self, prompt: &str, tokens: usize, stream: bool) -> String {
        let model = &self.model;
        json!({"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": stream}).to_string()
    }
}
