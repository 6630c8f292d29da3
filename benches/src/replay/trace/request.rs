//! One request of a trace, and the prompt that stands in for its hashes.

use std::time::Duration;

use bytes::Bytes;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::json;

/// What one id stands for in Mooncake's own traces.
pub(super) const BLOCK_TOKENS: u64 = 512;
/// A token is a space and three letters, which matches the gateway's estimate of four bytes.
pub(in crate::replay) const TOKEN_BYTES: usize = 4;
/// Common words, each of which is one token to the usual tokenizers.
const WORDS: &[u8; 32 * TOKEN_BYTES] = b" the and for are but not you all any can had her was one our out day get has him his how man new now old see two way who did its";

#[derive(Default)]
pub(in crate::replay) struct Request {
    /// Milliseconds after the trace's first request.
    pub(super) timestamp: f64,
    pub(in crate::replay) input_length: u64,
    pub(in crate::replay) output_length: u64,
    /// Each stands for a block and all blocks before it.
    pub(in crate::replay) hash_ids: Vec<u64>,
    pub(super) block_tokens: u64,
    /// Whether an earlier request of the trace is of its session.
    pub(in crate::replay) is_later_turn: bool,
    /// The index of the session's next request, and the pause between this request's answer and
    /// that request.
    pub(in crate::replay) next_turn: Option<(usize, Duration)>,
}

impl Request {
    /// A request whose prompt no cache has.
    pub(in crate::replay) fn random(input_length: u64, output_length: u64) -> Self {
        let hash_ids = (0..input_length.div_ceil(BLOCK_TOKENS)).map(|_| rand::random()).collect();
        Self {
            input_length,
            output_length,
            hash_ids,
            block_tokens: BLOCK_TOKENS,
            ..Self::default()
        }
    }

    pub(in crate::replay) fn arrival(&self, speed: f64) -> Duration {
        Duration::from_secs_f64(self.timestamp / 1e3 / speed)
    }

    /// A streamed chat request, in which blocks with the same id have the same words.
    pub(in crate::replay) fn body(&self, model: &str) -> Bytes {
        let model = json!(model);
        let max_tokens = self.output_length;
        let mut body = format!(
            r#"{{"model":{model},"max_tokens":{max_tokens},"ignore_eos":true,"stream":true,"stream_options":{{"include_usage":true}},"messages":[{{"role":"user","content":""#
        )
        .into_bytes();
        let end = body.len() + self.input_length as usize * TOKEN_BYTES;
        let (words, _) = WORDS.as_chunks::<TOKEN_BYTES>();
        for &id in &self.hash_ids {
            let mut rng = SmallRng::seed_from_u64(id);
            for _ in 0..self.block_tokens {
                body.extend_from_slice(&words[rng.next_u32() as usize % words.len()]);
            }
        }
        body.truncate(end);
        body.extend(br#""}]}"#);
        body.into()
    }
}
