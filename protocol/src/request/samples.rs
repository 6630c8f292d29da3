//! A request for several samples, as one request for each, and their replies as one reply.
//!
//! SGLang gives all samples of a request one room, in which they would hang or cross.

use bytes::Bytes;

use super::{route::Route, view::ClientRequest};
use crate::{
    ApiError,
    json::{self, Edit, Object},
};

/// OpenAI's own limit.
const SAMPLES_MAX: u64 = 128;
/// The samples share their request's bytes, except that each has its own list of `sampling_params`.
const LISTED_BYTES_MAX: u64 = 16 << 20;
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
        let count = match request.route {
            Route::Chat | Route::Completions => request.body.get("n"),
            Route::SglangGenerate => {
                request.sampling_params().next().and_then(|params| json::get(params, &["n"]))
            }
            _ => None,
        };
        let Some(count) = count else { return Ok(None) };
        // Engines take `2.0` and `"2"` as well.
        let count: Option<f64> =
            json::string(count).map_or(json::number(count), |text| text.trim().parse().ok());
        let listed = request
            .body
            .get("sampling_params")
            .filter(|all| all.starts_with(b"["))
            .map_or(0, <[u8]>::len);
        match count.filter(|count| count.fract() == 0.0).map(|count| count as u64) {
            Some(1) => Ok(None),
            Some(count @ 2..=SAMPLES_MAX) if listed as u64 * count > LISTED_BYTES_MAX => {
                Err(ApiError::invalid(
                    "the list of sampling_params is too long for this n: split the batch",
                ))
            }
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
    pub fn request(self, original: &ClientRequest, sample: usize) -> ClientRequest {
        let body = &original.body;
        let next_seed =
            |seed| Some(json::number::<i64>(seed)?.wrapping_add(sample as i64).to_string());
        let mut edits = vec![Edit::Remove("n")];
        edits.extend(
            body.get("seed").and_then(next_seed).map(|seed| Edit::Set("seed", seed.into())),
        );
        edits.push(match body.get("rid").and_then(|id| id.strip_suffix(b"\"")) {
            Some(id) => Edit::Set("rid", [id, format!("_{sample}\"").as_bytes()].concat().into()),
            None => Edit::Remove("rid"),
        });
        if let Some(all) =
            body.get("sampling_params").filter(|_| original.route == Route::SglangGenerate)
        {
            let members = original.sampling_params().flat_map(json::members);
            let patches = members.filter_map(|(key, value)| match &*key {
                b"n" => Some((value, "1".into())),
                b"sampling_seed" => Some((value, next_seed(value)?)),
                _ => None,
            });
            edits.push(Edit::Send("sampling_params", json::patch(&body.share(all), patches)));
        }
        original.edited(&edits)
    }

    /// Joins the samples' whole replies. As in an engine's own, each prompt's samples stand together.
    pub fn merge_replies(self, route: Route, replies: &[Bytes]) -> Option<Vec<u8>> {
        let is_bare = route == Route::SglangGenerate;
        let path: &[_] = if is_bare { &[] } else { &["choices"] };
        let outputs =
            replies.iter().map(|reply| json::get(reply, path).filter(|list| !list.is_empty()));
        let mut outputs = outputs.map(|list| list.map(json::each)).collect::<Option<Vec<_>>>()?;
        // The first reply goes around the outputs, with the counts of all.
        let mut frame = json::patch(replies.first()?, [(json::get(&replies[0], path)?, "[]")])
            .into_bytes()
            .to_vec();
        replies[1..].iter().for_each(|reply| add_usage(&mut frame, reply));
        let (before, after) = frame.split_at(json::find(&frame, path)?.start + 1);
        let mut merged = Vec::with_capacity(replies.iter().map(Bytes::len).sum());
        merged.extend(before);
        for index in 0.. {
            let sample = index % outputs.len();
            let Some(output) = outputs[sample].next() else {
                merged.extend(after);
                return (sample == 0).then_some(merged);
            };
            merged.extend((index > 0).then_some(b','));
            push_with_index(&mut merged, output, index);
        }
        None
    }
}

/// Appends `output`, with `index` in place of its own, if it has one.
fn push_with_index(out: &mut Vec<u8>, output: &[u8], index: usize) {
    let Some(at) = json::find(output, &["index"]) else { return out.extend(output) };
    for piece in [&output[..at.start], index.to_string().as_bytes(), &output[at.end..]] {
        out.extend(piece);
    }
}

/// Adds the tokens that `other` has generated to the `usage` of `sum`.
fn add_usage(sum: &mut Vec<u8>, other: &[u8]) {
    let Some(other) = json::get(other, &["usage"]) else { return };
    let count = |json: &[u8], path: &[&str]| json::number::<u64>(json::get(json, path)?);
    let mut add = |to: &[&str], from: &[&str]| {
        let to = [&["usage"], to].concat();
        if let Some((before, added)) = count(sum, &to).zip(count(other, from)) {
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
            let prompt = json::get(output, &["index"]).and_then(json::number).unwrap_or(0_usize);
            prompt.saturating_mul(self.samples.count).saturating_add(sample)
        };
        if self.route == Route::SglangGenerate {
            let edit = Edit::Set("index", merged_index(data).to_string().into());
            return Some(
                Object::parse(data.to_vec().into()).ok()?.splice(&[edit]).into_bytes().into(),
            );
        }
        let [id, choices, usage] = json::pick(data, ["id", "choices", "usage"]);
        let mut choices = choices.and_then(json::items).into_iter().flatten().peekable();
        let mut event = data.to_vec();
        if let Some(id) = id {
            json::replace(&mut event, &["id"], self.id.get_or_insert_with(|| id.into()));
        }
        if choices.peek().is_some() {
            let moved = choices.map(|choice| {
                let mut moved = Vec::new();
                push_with_index(&mut moved, choice, merged_index(choice));
                moved
            });
            json::replace(&mut event, &["choices"], &json::list(moved));
            return Some(event);
        }
        match (usage, &mut self.usage) {
            // Other events without choices describe the whole request, and an engine sends them once.
            (None, _) => return (sample == 0).then_some(event),
            (Some(_), Some(sum)) => add_usage(sum, data),
            (Some(_), None) => self.usage = Some(event),
        }
        None
    }

    /// The data of the last events, once every sample's stream is complete.
    pub fn finish(&mut self) -> impl Iterator<Item = Vec<u8>> + use<> {
        self.usage.take().into_iter().chain([b"[DONE]".to_vec()])
    }
}
