//! Traces in Mooncake's format, and the prompts that stand in for their hashes.

use std::{collections::HashSet, fs::File, io::Read, path::Path, time::Duration};

use bytes::Bytes;
use kvgate_protocol::stored::decode;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde::Deserialize;
use serde_json::json;

pub(super) const BLOCK_TOKENS: u64 = 512;
/// A space and three letters, which is also what the gateway takes a token to be.
pub(super) const TOKEN_BYTES: usize = 4;
const FILE_BYTES_MAX: u64 = 1 << 30;
const TOKENS_MAX: u64 = 1 << 22;
const TIMESTAMP_MAX: f64 = 1e13;

/// Why a file is no trace.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// It cannot be opened or read.
    #[error("cannot read it: {0}")]
    Read(#[from] std::io::Error),
    /// Something is wrong with the whole.
    #[error("{0}")]
    File(&'static str),
    /// One line is no request.
    #[error("line {0}: {1}")]
    Line(usize, String),
}

#[derive(Deserialize)]
pub(super) struct Request {
    timestamp: f64,
    pub(super) input_length: u64,
    pub(super) output_length: u64,
    pub(super) hash_ids: Vec<u64>,
}

/// Requests, by their time of arrival, of which the first is zero.
pub struct Trace(pub(super) Vec<Request>);

impl Trace {
    /// Reads JSON lines.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        let mut bytes = Vec::new();
        File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(TraceError::File("it is larger than 1 GiB"));
        }
        Self::parse(&decode(&bytes).ok_or(TraceError::File("it is not text: unpack it first"))?)
    }

    pub(super) fn parse(text: &str) -> Result<Self, TraceError> {
        let lines = text
            .lines()
            .zip(1..)
            .flat_map(|(line, at)| line.split('\r').map(move |part| (part, at)));
        let requests = lines.filter(|(line, _)| !line.trim().is_empty()).map(|(line, number)| {
            Request::parse(line).map_err(|problem| TraceError::Line(number, problem))
        });
        let mut requests = requests.collect::<Result<Vec<_>, _>>()?;
        requests.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        let start = requests.first().ok_or(TraceError::File("it has no requests"))?.timestamp;
        requests.iter_mut().for_each(|request| request.timestamp -= start);
        Ok(Self(requests))
    }

    /// How many requests it has.
    pub fn requests(&self) -> usize {
        self.0.len()
    }

    /// Keeps the first `count`.
    pub fn truncate(&mut self, count: usize) {
        self.0.truncate(count.max(1));
    }

    pub(super) fn ideal_hit_rate(&self) -> f64 {
        let blocks = self.0.iter().flat_map(|request| &request.hash_ids);
        1.0 - blocks.clone().collect::<HashSet<_>>().len() as f64 / blocks.count() as f64
    }
}

impl Request {
    fn parse(line: &str) -> Result<Self, String> {
        let mut request: Self =
            serde_json::from_str(line).map_err(|error| error.to_string().replace("line 1 ", ""))?;
        let Self { timestamp, input_length, output_length, .. } = request;
        if !(0.0..TIMESTAMP_MAX).contains(&timestamp) {
            return Err("timestamp must be a time in milliseconds".into());
        }
        if input_length == 0 || input_length.max(output_length) > TOKENS_MAX {
            return Err(format!("input_length and output_length must be from 1 to {TOKENS_MAX}"));
        }
        let blocks = input_length.div_ceil(BLOCK_TOKENS);
        let ids = request.hash_ids.len();
        if ids as u64 != blocks {
            return Err(format!(
                "{input_length} tokens are {blocks} blocks of {BLOCK_TOKENS}, but hash_ids has {ids}"
            ));
        }
        request.output_length = output_length.max(1);
        // An id stands for all before it too, also in a trace that numbers blocks by themselves.
        let mut chain = 0;
        for id in &mut request.hash_ids {
            chain = twox_hash::XxHash3_64::oneshot_with_seed(chain, &id.to_le_bytes());
            *id = chain;
        }
        Ok(request)
    }

    pub(super) fn arrival(&self, speed: f64) -> Duration {
        Duration::from_secs_f64(self.timestamp / 1e3 / speed)
    }

    /// A streamed chat request, in which blocks with the same id have the same words.
    pub(super) fn body(&self, model: &str) -> Bytes {
        let model = json!(model);
        let max_tokens = self.output_length;
        let mut body = format!(
            r#"{{"model":{model},"max_tokens":{max_tokens},"ignore_eos":true,"stream":true,"stream_options":{{"include_usage":true}},"messages":[{{"role":"user","content":""#
        )
        .into_bytes();
        let end = body.len() + self.input_length as usize * TOKEN_BYTES;
        for &id in &self.hash_ids {
            let mut rng = SmallRng::seed_from_u64(id);
            for _ in 0..BLOCK_TOKENS {
                // Three letters from `a` to `p`.
                body.extend(((rng.next_u32() & 0x000f_0f0f) + 0x2061_6161).to_be_bytes());
            }
        }
        body.truncate(end);
        body.extend(br#""}]}"#);
        body.into()
    }
}
