//! The counts of tokens that a reply or a stream gives, in any of the APIs.

use std::sync::LazyLock;

use memchr::memmem::Finder;

/// The last value that has been seen of each count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    input: Option<u32>,
    /// Anthropic's `input_tokens` leaves out the tokens that were read from or written to the cache.
    cache_read: u32,
    cache_created: u32,
    output: Option<u32>,
}

impl Usage {
    /// Takes the counts from a whole reply, or from whole events. It does not parse them: the end
    /// of a key, with its bare quote, cannot stand inside generated text.
    pub fn read(&mut self, json: &[u8]) {
        static KEY_END: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#"_tokens":"#));
        for start in KEY_END.find_iter(json) {
            let Some(count) = leading_number(&json[start + KEY_END.needle().len()..]) else {
                continue;
            };
            match json[..start].rsplit(|&byte| byte == b'"').next().unwrap_or_default() {
                b"prompt" | b"input" => self.input = Some(count),
                b"completion" | b"output" => self.output = Some(count),
                b"cache_read_input" => self.cache_read = count,
                b"cache_creation_input" => self.cache_created = count,
                _ => {}
            }
        }
    }

    /// All tokens of the prompt, cached or not.
    pub fn prompt_tokens(&self) -> Option<u64> {
        Some([self.input?, self.cache_read, self.cache_created].map(u64::from).iter().sum())
    }

    /// The tokens that were generated.
    pub fn output_tokens(&self) -> Option<u64> {
        self.output.map(u64::from)
    }
}

fn leading_number(json: &[u8]) -> Option<u32> {
    let digits = json.trim_ascii_start().split(|byte| !byte.is_ascii_digit()).next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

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
