//! Where an answer can be cut, so that its continuation gives the text of an unbroken run.
//!
//! Token ids arrive before their text: an engine holds back an unfinished character, and text that
//! may become a stop string. Only an engine can turn ids into text, so one is asked.

use kvgate_protocol::{ClientRequest, Route};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    detokenizer::Detokenizer,
    obstacle::Obstacle,
    transcript::{Seam, TOKENS_BACK_MAX, Transcript},
};

impl Transcript {
    /// Finds the latest seam, and the request that continues from there. `ask` posts JSON to a path
    /// of any engine of the model.
    pub(crate) async fn find_seam<F: Future<Output = Option<Value>>>(
        &self,
        ask: impl Fn(&'static str, Value) -> F,
    ) -> Result<(ClientRequest, Seam), Obstacle> {
        self.obstacle.map_or(Ok(()), Err)?;
        let ask = |path, mut body: Value| {
            self.member("model").into_iter().for_each(|model| body["model"] = model);
            ask(path, body)
        };
        let mut ids = match (&self.prompt, self.template.body.get("input_ids"), self.member("text"))
        {
            (Some(prompt), ..) => prompt.clone(),
            (None, Some(ids), _) => {
                serde_json::from_slice(ids).map_err(|_| Obstacle::NoTokenIds)?
            }
            (None, None, Some(text)) => {
                let reply =
                    ask("/tokenize", json!({"prompt": text})).await.ok_or(Obstacle::NoWorker)?;
                Vec::deserialize(&reply["tokens"]).map_err(|_| Obstacle::NoTokenIds)?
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
        let mut detokenizer =
            Detokenizer::new(ask, &ids, self.template.skips_special_tokens).await?;
        let (kept, held_text) = self.find_cut(&mut detokenizer).await?;
        ids.extend(&self.ids[..kept]);
        let request = self.template.continuation(&ids, kept as u64)?;
        Ok((request, Seam { prompt_tokens, ids, held_text }))
    }

    /// How many of the answer's tokens are kept, and what the client lacks of their text.
    async fn find_cut<F: Future<Output = Option<Value>>>(
        &self,
        detokenizer: &mut Detokenizer<'_, impl Fn(&'static str, Value) -> F>,
    ) -> Result<(usize, String), Obstacle> {
        let shows_tokens = self.template.shows_tokens || self.is_cumulative == Some(false);
        let fewest = self.ids.len().saturating_sub(if shows_tokens { 0 } else { TOKENS_BACK_MAX });
        let mut latest = self.ids.len();
        let mut text = detokenizer.text(&self.ids).await?;
        while is_unfinished(&text) && latest > fewest {
            latest -= 1;
            text = detokenizer.text(&self.ids[..latest]).await?;
        }
        if is_unfinished(&text) {
            return Err(Obstacle::Seam);
        }
        if self.template.route == Route::Chat {
            self.check_for_parser(&text)?;
        } else if self.template.stops.is_empty()
            && latest == self.ids.len()
            && replacements(&text) == replacements(&self.text)
        {
            // Nothing is held back, so the texts differ only in special tokens.
            return Ok((latest, String::new()));
        } else if !text.starts_with(&self.text) {
            text = detokenizer.align(&self.ids[..latest], &self.text).await?;
        }
        if !detokenizer.is_exact() && !self.is_all_held(&text) {
            match self.without_silent_tokens(detokenizer, latest).await? {
                Some(shown) => text = shown,
                None => return self.earliest_cut(detokenizer, fewest, latest, text).await,
            }
        }
        for kept in (fewest..=latest).rev() {
            if kept < latest {
                text = detokenizer.text(&self.ids[..kept]).await?;
            }
            if !is_unfinished(&text) && !self.may_begin_stop(&text) {
                return Ok((kept, text.strip_prefix(&self.text).ok_or(Obstacle::Seam)?.to_owned()));
            }
        }
        Err(Obstacle::Seam)
    }

    /// Whether all that `answer` has beyond the client's text is what vLLM holds back for the stop
    /// strings. That has a fixed length, so a special token in it would make it too long.
    fn is_all_held(&self, answer: &str) -> bool {
        answer.strip_prefix(&self.text).is_some_and(|held| {
            held.is_empty()
                || (self.has_text_from_worker() && held.chars().count() == self.template.held_chars)
        })
    }

    /// The answer's text, if the tokens that have lately added none are special ones. In a chat, a
    /// parser may have taken them.
    async fn without_silent_tokens<F: Future<Output = Option<Value>>>(
        &self,
        detokenizer: &mut Detokenizer<'_, impl Fn(&'static str, Value) -> F>,
        kept: usize,
    ) -> Result<Option<String>, Obstacle> {
        if self.template.route == Route::Chat {
            return Ok(None);
        }
        let known = detokenizer.hidden.len();
        for &id in &self.silent_ids {
            // A part of a character adds no text either.
            if replacements(&detokenizer.text(&[id]).await?) == 0 {
                detokenizer.hidden.push(id);
            }
        }
        let text = detokenizer.text(&self.ids[..kept]).await?;
        let held = text.strip_prefix(&self.text).map(|held| held.chars().count());
        if held == Some(self.template.held_chars) && self.has_text_from_worker() {
            return Ok(Some(text));
        }
        detokenizer.hidden.truncate(known);
        Ok(None)
    }

    /// Takes back every token of which the client has no text, since any of them may be special.
    /// `text` is that of the first `kept` tokens.
    async fn earliest_cut<F: Future<Output = Option<Value>>>(
        &self,
        detokenizer: &Detokenizer<'_, impl Fn(&'static str, Value) -> F>,
        fewest: usize,
        mut kept: usize,
        mut text: String,
    ) -> Result<(usize, String), Obstacle> {
        let mut before = kept;
        while !text.is_empty() {
            before =
                before.checked_sub(1).filter(|&before| before >= fewest).ok_or(Obstacle::Seam)?;
            let shorter = detokenizer.text(&self.ids[..before]).await?;
            if is_unfinished(&shorter) {
                continue;
            }
            if !shorter.starts_with(&self.text) {
                // The client has text of this token, unless that only looks like a special token's spelling.
                let token = text.strip_prefix(&shorter).ok_or(Obstacle::Seam)?;
                if token.trim_start().starts_with(['<', '[']) {
                    return Err(Obstacle::Seam);
                }
                break;
            }
            (kept, text) = (before, shorter);
        }
        let held = text.strip_prefix(&self.text).filter(|_| !self.may_begin_stop(&text));
        Ok((kept, held.ok_or(Obstacle::Seam)?.to_owned()))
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

    /// Text that a chat lacks, and that no stop string explains, has been taken by a parser.
    fn check_for_parser(&self, answer: &str) -> Result<(), Obstacle> {
        let may_hold_text = !self.template.stops.is_empty()
            && !self.text.is_empty()
            && self.template.body.get("tools").is_none();
        match answer.strip_prefix(&self.text) {
            Some(held) if held.is_empty() || may_hold_text => Ok(()),
            None if self.text.starts_with(answer) => Err(Obstacle::Seam),
            _ => Err(Obstacle::Parser),
        }
    }
}

fn is_unfinished(text: &str) -> bool {
    text.ends_with(char::REPLACEMENT_CHARACTER)
}

fn replacements(text: &str) -> usize {
    text.matches(char::REPLACEMENT_CHARACTER).count()
}
