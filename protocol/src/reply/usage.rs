//! The counts of tokens that a reply or a stream gives, in any of the APIs.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::json;

/// The last value that has been seen of each count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    input: Option<u32>,
    /// Anthropic's `input_tokens` leaves out the tokens that were read from or written to the cache.
    cache_read: Option<u32>,
    cache_created: Option<u32>,
    /// The other APIs count these among the prompt's tokens.
    cached: Option<u32>,
    /// vLLM's prefill has this in its hand-off, whether or not it shows clients its cached tokens.
    cached_at_prefill: Option<u32>,
    output: Option<u32>,
    /// Whether any count of cached tokens has been seen.
    pub(super) counts_cache: bool,
}

impl Usage {
    /// Takes the counts from any piece of a reply or a stream. It does not parse it: the end
    /// of a key, with its bare quote, cannot stand inside generated text.
    pub fn read(&mut self, json: &[u8]) {
        static KEY_END: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#"_tokens":"#));
        for start in KEY_END.find_iter(json) {
            let name = json[..start].rsplit(|&byte| byte == b'"').next().unwrap_or_default();
            self.counts_cache |= matches!(name, b"cached" | b"cache_read_input");
            let count = match name {
                b"prompt" | b"input" => &mut self.input,
                b"completion" | b"output" => &mut self.output,
                b"cached" => &mut self.cached,
                b"cache_read_input" => &mut self.cache_read,
                b"cache_creation_input" => &mut self.cache_created,
                _ => continue,
            };
            *count = leading_number(&json[start + KEY_END.needle().len()..]).or(*count);
        }
    }

    /// Takes the count of cached tokens from vLLM's `kv_transfer_params`.
    pub(super) fn read_handoff(&mut self, json: &[u8]) {
        self.cached_at_prefill =
            json::get(json, &["remote_prefill_cached_tokens"]).and_then(json::number);
    }

    /// Takes the counts that `later` has.
    pub fn update(&mut self, later: Self) {
        self.input = later.input.or(self.input);
        self.cache_read = later.cache_read.or(self.cache_read);
        self.cache_created = later.cache_created.or(self.cache_created);
        self.cached = later.cached.or(self.cached);
        self.cached_at_prefill = later.cached_at_prefill.or(self.cached_at_prefill);
        self.output = later.output.or(self.output);
        self.counts_cache |= later.counts_cache;
    }

    /// All tokens of the prompt, cached or not.
    pub fn prompt_tokens(&self) -> Option<u64> {
        let counts = [Some(self.input?), self.cache_read, self.cache_created];
        Some(counts.into_iter().flatten().map(u64::from).sum())
    }

    /// The prompt's tokens that the engine did not compute.
    pub fn cached_tokens(&self) -> Option<u64> {
        self.cached.or(self.cache_read).map(u64::from)
    }

    /// The share of the prompt that a prefill worker did not compute.
    pub fn cached_share(&self) -> Option<f64> {
        let cached = self.cached_tokens().or(self.cached_at_prefill.map(u64::from))?;
        Some(cached as f64 / self.prompt_tokens()?.max(1) as f64)
    }

    /// The tokens that were generated.
    pub fn output_tokens(&self) -> Option<u64> {
        self.output.map(u64::from)
    }
}

fn leading_number(json: &[u8]) -> Option<u32> {
    json::number(json.trim_ascii_start().split(|byte| !byte.is_ascii_digit()).next()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reply::Reply;

    #[test]
    fn a_prefill_that_hides_its_cache_from_clients_still_has_a_cached_share() {
        let reply = r#"{"usage":{"prompt_tokens":64,"prompt_tokens_details":null},
            "kv_transfer_params":{"remote_num_tokens":64,"remote_prefill_cached_tokens":48}}"#;
        let usage = Reply::read(reply.into()).usage;
        assert_eq!((usage.cached_share(), usage.cached_tokens()), (Some(0.75), None));
    }

    #[test]
    fn each_apis_counts_are_found_and_text_about_them_is_not() {
        for reply in [
            r#"{"usage":{"prompt_tokens":9,"total_tokens":11,"completion_tokens": 2}}"#,
            r#"{"usage":{"input_tokens":9,"output_tokens":2,"details":{"tool_output_tokens":0}}}"#,
            r#"{"usage":{"input_tokens":4,"cache_read_input_tokens":5,"output_tokens":2}}"#,
            r#"{"prompt_tokens":9,"completion_tokens":2,"text":"\"prompt_tokens\":7"}"#,
        ] {
            let mut usage = Usage::default();
            usage.read(reply.as_bytes());
            assert_eq!(
                (usage.prompt_tokens(), usage.output_tokens()),
                (Some(9), Some(2)),
                "{reply}"
            );
        }
    }
}
