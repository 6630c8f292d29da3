//! What a client has been sent of its answer.

use std::collections::VecDeque;

use bytes::Bytes;
use kvgate_protocol::{ClientRequest, Route, json, sse};
use serde_json::{Value, json};

use super::{
    event::{Event, Splice},
    obstacle::Obstacle,
    template::Template,
};

/// The most tokens that are taken back in search of a seam.
pub(super) const TOKENS_BACK_MAX: usize = 32;

/// A place to continue from.
pub(crate) struct Seam {
    pub(super) prompt_tokens: usize,
    /// The prompt, and then the tokens of the answer that are kept.
    pub(super) ids: Vec<u32>,
    /// The text of those tokens that the client has not been sent.
    pub(super) held_text: String,
}

/// The members of the first event that later ones must repeat.
const IDENTITY_MEMBERS: [&str; 4] = ["id", "object", "created", "model"];

/// Follows one stream, over all the workers that serve it.
pub(crate) struct Transcript {
    pub(super) template: Template,
    pub(super) prompt: Option<Vec<u32>>,
    pub(super) prompt_tokens: Option<usize>,
    pub(super) ids: Vec<u32>,
    pub(super) text: String,
    /// The length of `text` at which the present worker's own text begins.
    text_before_worker: usize,
    /// The latest tokens whose events had no text, although their worker had sent some before.
    pub(super) silent_ids: VecDeque<u32>,
    /// Whether each event of `/generate` repeats the whole answer. The second event shows that.
    pub(super) is_cumulative: Option<bool>,
    pub(super) obstacle: Option<Obstacle>,
    identity: Value,
    has_last_token: bool,
    has_usage: bool,
    splice: Option<Splice>,
}

impl Transcript {
    /// A transcript for the stream that answers `request`, if that could be continued.
    pub(crate) fn new(request: &ClientRequest) -> Result<Self, Obstacle> {
        Ok(Self {
            template: Template::of(request)?,
            prompt: None,
            prompt_tokens: None,
            ids: Vec::new(),
            text: String::new(),
            text_before_worker: 0,
            silent_ids: VecDeque::new(),
            is_cumulative: None,
            obstacle: None,
            identity: Value::Null,
            has_last_token: false,
            has_usage: false,
            splice: None,
        })
    }

    /// Takes a worker's next whole events, and returns them as the client is to see them. After an
    /// error, nothing more of this worker may be sent.
    pub(crate) fn pass(&mut self, mut events: Bytes) -> Result<Bytes, Obstacle> {
        if let Some(splice) = &mut self.splice {
            let mut outcome = Ok(());
            events = sse::map_data(&events, |data| {
                splice
                    .apply(data, &self.identity)
                    .map_err(|obstacle| outcome = Err(obstacle))
                    .ok()?
            });
            outcome?;
        }
        Ok(sse::map_data(&events, |data| {
            if data == b"[DONE]" {
                return None;
            }
            let event = Event::parse(data);
            let taken = event
                .as_ref()
                .ok_or(Obstacle::NoTokenIds)
                .and_then(|event| self.take_in(event, data));
            taken.unwrap_or_else(|obstacle| self.give_up(obstacle));
            event.filter(|_| !self.template.wants_ids)?.without_ids(data)
        }))
    }

    fn take_in(&mut self, event: &Event<'_>, data: &[u8]) -> Result<(), Obstacle> {
        self.obstacle.map_or(Ok(()), Err)?;
        if event.is_parsed {
            return Err(Obstacle::Parser);
        }
        if self.identity.is_null() {
            let member =
                |name| json::get(data, &[name]).or_else(|| json::get(data, &["meta_info", name]));
            let value =
                |name| member(name).and_then(|text| serde_json::from_slice::<Value>(text).ok());
            self.identity = IDENTITY_MEMBERS.into_iter().map(|name| (name, value(name))).collect();
        }
        let parse =
            |list| serde_json::from_slice::<Vec<u32>>(list).map_err(|_| Obstacle::NoTokenIds);
        if let Some(prompt) = event.prompt_ids.filter(|_| self.prompt_tokens.is_none()) {
            self.prompt_tokens = Some(self.prompt.insert(parse(prompt)?).len());
        }
        let ids = match event.ids {
            Some(ids) => parse(ids)?,
            None if event.text.is_empty() => Vec::new(),
            None => return Err(Obstacle::NoTokenIds),
        };
        if let Some(meta) = &event.meta_info {
            self.prompt_tokens.get_or_insert(meta.prompt_tokens);
            if !self.ids.is_empty()
                && *self.is_cumulative.get_or_insert(ids.len() >= meta.completion_tokens)
            {
                self.ids.clear();
                self.text.clear();
            }
        }
        if event.text.is_empty() && self.has_text_from_worker() {
            for &id in &ids {
                self.silent_ids.retain(|&known| known != id);
                self.silent_ids.truncate(TOKENS_BACK_MAX - 1);
                self.silent_ids.push_front(id);
            }
        }
        self.ids.extend(ids);
        self.text += &event.text;
        self.has_last_token |= event.is_last_token;
        self.has_usage |= event.is_final_usage;
        Ok(())
    }

    pub(super) fn has_text_from_worker(&self) -> bool {
        self.text.len() > self.text_before_worker
    }

    /// Frees what was kept. The stream goes on, but cannot be continued any more.
    pub(crate) fn give_up(&mut self, obstacle: Obstacle) {
        self.obstacle.get_or_insert(obstacle);
        self.prompt = None;
        self.ids = Vec::new();
        self.text = String::new();
        self.has_last_token = false;
    }

    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        let ids = self.prompt.as_ref().map_or(0, Vec::capacity) + self.ids.capacity();
        // A cumulative stream's splice has a second copy of the answer so far.
        let copies = if self.splice.is_some() && self.is_cumulative == Some(true) { 2 } else { 1 };
        size_of::<Self>() + self.template.bytes + copies * (4 * ids + self.text.capacity())
    }

    /// The events that a stream lacks if it broke after its last token.
    pub(crate) fn ending(&self) -> Option<Bytes> {
        let prompt_tokens = self.prompt_tokens.filter(|_| self.has_last_token)?;
        if !self.template.wants_usage
            || self.has_usage
            || self.template.route == Route::SglangGenerate
        {
            return Some(Bytes::from_static(sse::DONE));
        }
        let mut event = self.identity.clone();
        event["choices"] = json!([]);
        event["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.ids.len(),
            "total_tokens": prompt_tokens + self.ids.len(),
        });
        Some([format!("data: {event}\n\n").as_bytes(), sse::DONE].concat().into())
    }

    /// The next events are those that answer the seam's request.
    pub(crate) fn continue_from(&mut self, seam: Seam) {
        let Seam { prompt_tokens, ids, held_text } = seam;
        self.ids.truncate(ids.len() - prompt_tokens);
        self.text_before_worker = self.text.len() + held_text.len();
        let is_cumulative = self.is_cumulative == Some(true);
        self.splice = Some(Splice {
            prompt_tokens,
            generated: self.ids.len(),
            unconfirmed_prompt: Some(ids),
            text_before: if is_cumulative { self.text.clone() + &held_text } else { held_text },
            ids_before: is_cumulative.then(|| self.ids.clone()),
        });
    }
}
