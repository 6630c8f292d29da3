//! A request for several samples, as one request for each, and their replies as one reply.
//!
//! SGLang gives all samples of a request one room, in which they would hang or cross.

use bytes::Bytes;
use serde_json::Value;

use super::view::{ClientRequest, Route};
use crate::{
    ApiError,
    json::{self, Edit, Object},
};

/// OpenAI's own limit.
const SAMPLES_MAX: u64 = 128;
/// The counts in `usage` that add up over the samples. The prompt counts once.
const SUMMED: [&[&str]; 3] = [
    &["completion_tokens"],
    &["reasoning_tokens"],
    &["completion_tokens_details", "reasoning_tokens"],
];

/// The samples that one request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Samples {
    count: usize,
}

impl Samples {
    /// `None` for a request with one sample.
    pub fn of(request: &ClientRequest) -> Result<Option<Self>, ApiError> {
        let parsed =
            |name| request.body.get(name).and_then(|json| serde_json::from_slice(json).ok());
        let count: Option<Value> = match request.route {
            Route::Chat | Route::Completions => parsed("n"),
            Route::SglangGenerate => parsed("sampling_params").and_then(|mut params| {
                each_params(&mut params).next().map(|params| params["n"].take())
            }),
            _ => None,
        };
        // Engines take `2.0` and `"2"` as well.
        let count = match count.filter(|count| !count.is_null()) {
            None => return Ok(None),
            Some(Value::String(text)) => text.trim().parse().ok(),
            Some(number) => number.as_f64(),
        };
        match count.filter(|count| count.fract() == 0.0).map(|count| count as u64) {
            Some(1) => Ok(None),
            Some(count @ 2..=SAMPLES_MAX) => Ok(Some(Self { count: count as usize })),
            _ => {
                Err(ApiError::invalid(format!("n must be a whole number from 1 to {SAMPLES_MAX}")))
            }
        }
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// The request for one of them. Each gets a seed and an id of its own, if the client gave any.
    pub fn request(
        self,
        original: &ClientRequest,
        sample: usize,
    ) -> Result<ClientRequest, ApiError> {
        let parsed = |name| serde_json::from_slice::<Value>(original.body.get(name)?).ok();
        let set = |name, value: Value| Edit::Set(name, value.to_string().into());
        let next_seed = |seed: &Value| Some(seed.as_i64()?.wrapping_add(sample as i64).into());
        let mut edits = vec![Edit::Remove("n")];
        edits.extend(parsed("seed").as_ref().and_then(next_seed).map(|seed| set("seed", seed)));
        edits.push(match parsed("rid") {
            Some(Value::String(id)) => set("rid", format!("{id}_{sample}").into()),
            _ => Edit::Remove("rid"),
        });
        if let Some(mut all) = parsed("sampling_params") {
            for params in each_params(&mut all) {
                params["n"] = 1.into();
                if let Some(seed) = params.get("sampling_seed").and_then(next_seed) {
                    params["sampling_seed"] = seed;
                }
            }
            edits.push(set("sampling_params", all));
        }
        let body = Object::parse(original.body.splice(&edits).into_bytes())?;
        Ok(ClientRequest { route: original.route, body })
    }

    /// Joins the samples' whole replies. As in an engine's own, each prompt's samples stand together.
    pub fn merge_replies(self, route: Route, replies: &[Bytes]) -> Option<Vec<u8>> {
        let outputs_of = |reply| match route {
            Route::SglangGenerate => Some(json::items(reply).unwrap_or_else(|| vec![reply])),
            _ => json::items(json::get(reply, &["choices"])?),
        };
        let outputs: Vec<_> =
            replies.iter().map(|reply| outputs_of(reply)).collect::<Option<_>>()?;
        let mut merged = Vec::new();
        for prompt in 0..outputs.first()?.len() {
            for sample in &outputs {
                let mut output = sample.get(prompt)?.to_vec();
                json::replace(&mut output, &["index"], merged.len().to_string().as_bytes());
                merged.push(output);
            }
        }
        if route == Route::SglangGenerate {
            return Some(json::list(merged));
        }
        let mut whole = replies.first()?.to_vec();
        json::replace(&mut whole, &["choices"], &json::list(merged));
        replies[1..].iter().for_each(|reply| add_usage(&mut whole, reply));
        Some(whole)
    }
}

/// `/generate` takes one object of parameters, or a list with one for each prompt.
fn each_params(all: &mut Value) -> impl Iterator<Item = &mut Value> {
    let list = match all {
        Value::Array(list) => list.as_mut_slice(),
        one => std::slice::from_mut(one),
    };
    list.iter_mut().filter(|params| params.is_object())
}

/// Adds the tokens that `other` has generated to the `usage` of `sum`.
fn add_usage(sum: &mut Vec<u8>, other: &[u8]) {
    let count =
        |json: &[u8], path: &[&str]| serde_json::from_slice::<u64>(json::get(json, path)?).ok();
    let mut add = |to: &[&str], from: &[&str]| {
        let to = [&["usage"], to].concat();
        let added = count(other, &[&["usage"], from].concat());
        if let Some((before, added)) = count(sum, &to).zip(added) {
            json::replace(sum, &to, before.saturating_add(added).to_string().as_bytes());
        }
    };
    SUMMED.iter().for_each(|path| add(path, path));
    add(&["total_tokens"], &["completion_tokens"]);
}

/// Turns the events of the samples' streams into those of one stream.
pub struct StreamMerger {
    samples: Samples,
    route: Route,
    /// The id of the first event, which all later ones get.
    id: Option<Vec<u8>>,
    /// The event that holds only `usage`, summed so far.
    usage: Option<Vec<u8>>,
}

impl StreamMerger {
    /// For the streams of `samples`.
    pub fn new(samples: Samples, route: Route) -> Self {
        Self { samples, route, id: None, usage: None }
    }

    /// Takes the data of one event of a sample. Returns the data to send now, if any.
    pub fn push(&mut self, sample: usize, data: &[u8]) -> Option<Vec<u8>> {
        if data == b"[DONE]" {
            return None;
        }
        let merged_index = |output: &[u8]| {
            let prompt =
                json::get(output, &["index"]).and_then(|index| serde_json::from_slice(index).ok());
            (prompt.unwrap_or(0_usize).saturating_mul(self.samples.count).saturating_add(sample))
                .to_string()
        };
        if self.route == Route::SglangGenerate {
            let edit = Edit::Set("index", merged_index(data).into());
            return Some(
                Object::parse(data.to_vec().into()).ok()?.splice(&[edit]).into_bytes().into(),
            );
        }
        let mut event = data.to_vec();
        if let Some(id) = json::get(data, &["id"]) {
            json::replace(&mut event, &["id"], self.id.get_or_insert_with(|| id.into()));
        }
        let choices = json::get(data, &["choices"]).and_then(json::items).unwrap_or_default();
        if choices.is_empty() && json::get(data, &["usage"]).is_some() {
            match &mut self.usage {
                Some(usage) => add_usage(usage, data),
                None => self.usage = Some(event),
            }
            return None;
        }
        // Other events without choices describe the whole request, and an engine sends them once.
        if choices.is_empty() && sample > 0 {
            return None;
        }
        let choices = choices.into_iter().map(|choice| {
            let mut moved = choice.to_vec();
            json::replace(&mut moved, &["index"], merged_index(choice).as_bytes());
            moved
        });
        json::replace(&mut event, &["choices"], &json::list(choices));
        Some(event)
    }

    /// The data of the last events, once every sample's stream is complete.
    pub fn finish(&mut self) -> impl Iterator<Item = Vec<u8>> + use<> {
        self.usage.take().into_iter().chain([b"[DONE]".to_vec()])
    }
}
