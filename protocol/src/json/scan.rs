//! Finds an object's members, and checks its structure, in one pass.
//!
//! What stands inside a string or a number is left to the engine to judge: it cannot move a
//! member's bounds. So a string costs one search for its end, where a full parser stops at every
//! escape. On long prompts that would be most of the gateway's work.

use std::ops::Range;

use super::JsonError;

/// Python's parser, which engines use, gives up not far beyond this.
pub(super) const DEPTH_MAX: usize = 128;
pub(super) const MEMBERS_MAX: usize = 1024;
/// How many bytes of a string are judged at once.
const STRIDE: usize = 64;

/// Calls `on_member` with where each key stands, with its quotes, and each value.
pub(super) fn members(
    json: &[u8],
    mut on_member: impl FnMut(Range<usize>, Range<usize>) -> Result<(), JsonError>,
) -> Result<(), JsonError> {
    let mut scanner = Scanner { json, at: 0 };
    scanner.expect(b'{', "`{`")?;
    scanner.sequence(b'}', |scanner| {
        let key = scanner.key()?;
        on_member(key, scanner.value(1)?)
    })?;
    scanner.peek().map_or(Ok(()), |_| Err(scanner.expected("the end")))
}

struct Scanner<'a> {
    json: &'a [u8],
    at: usize,
}

impl Scanner<'_> {
    fn expected(&self, what: &'static str) -> JsonError {
        JsonError::Syntax { expected: what, at: self.at }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.json.get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    fn take(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, byte: u8, name: &'static str) -> Result<(), JsonError> {
        if self.take(byte) { Ok(()) } else { Err(self.expected(name)) }
    }

    /// Items between commas, after the opening bracket and through the closing one.
    fn sequence(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        if self.take(close) {
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.take(b',') {
                return self.expect(close, "a comma or a closing bracket");
            }
        }
    }

    /// A key, through its colon.
    fn key(&mut self) -> Result<Range<usize>, JsonError> {
        self.expect(b'"', "a key")?;
        let start = self.at - 1;
        self.rest_of_string()?;
        let key = start..self.at;
        self.expect(b':', "a colon").map(|()| key)
    }

    fn rest_of_string(&mut self) -> Result<(), JsonError> {
        let end = closing_quote(&self.json[self.at..]);
        self.at += end.ok_or_else(|| self.expected("a string that ends"))? + 1;
        Ok(())
    }

    /// A value inside `depth` brackets.
    #[inline]
    fn value(&mut self, depth: usize) -> Result<Range<usize>, JsonError> {
        let first = self.peek();
        let start = self.at;
        if let Some(b'-' | b'0'..=b'9') = first {
            let in_number =
                |byte: &&u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
            self.at += self.json[start..].iter().take_while(in_number).count();
        } else {
            self.other_value(first, depth)?;
        }
        Ok(start..self.at)
    }

    fn other_value(&mut self, first: Option<u8>, depth: usize) -> Result<(), JsonError> {
        let Some(opening @ (b'"' | b'{' | b'[')) = first else {
            let word = ["true", "false", "null"]
                .into_iter()
                .find(|word| self.json[self.at..].starts_with(word.as_bytes()));
            self.at += word.ok_or_else(|| self.expected("a value"))?.len();
            return Ok(());
        };
        self.at += 1;
        match opening {
            b'"' => self.rest_of_string(),
            _ if depth == DEPTH_MAX => Err(JsonError::TooDeep),
            b'[' => self.sequence(b']', |scanner| scanner.value(depth + 1).map(drop)),
            _ => self.sequence(b'}', |scanner| {
                scanner.key().and_then(|_| scanner.value(depth + 1)).map(drop)
            }),
        }
    }
}

/// The first quote of `text` that is not escaped.
fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut from = 0;
    loop {
        let quote = from + memchr::memchr(b'"', &text[from..])?;
        if text[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
            return Some(quote);
        }
        // Prompts that hold code or JSON are thick with quotes: a search for each would be slow.
        from = quote + 1;
        while text[from - 2..].first_chunk().is_some_and(|window| !may_close(window)) {
            from += STRIDE;
        }
    }
}

/// Whether a quote after the first two bytes follows anything but a lone backslash.
fn may_close(window: &[u8; 2 + STRIDE]) -> bool {
    // With no branch, so that it compiles to vector instructions.
    (0..STRIDE).fold(false, |found, at| {
        found | ((window[at + 2] == b'"') & ((window[at + 1] != b'\\') | (window[at] == b'\\')))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
    use serde_json::value::RawValue;

    use super::*;

    #[test]
    fn a_string_ends_where_a_full_parser_ends_it_at_any_offset_in_a_stride() {
        for seed in 0..3_000 {
            let mut rng = StdRng::seed_from_u64(seed);
            // Without backslashes whole strides are skipped; with them, few are.
            let pieces = &["a", "é", "\n", "\"", "\\"][..rng.random_range(4..=5)];
            let mut text: String = (0..rng.random_range(0..3 * STRIDE))
                .map(|_| *pieces.choose(&mut rng).unwrap())
                .collect();
            text += &"\\".repeat(rng.random_range(0..3));
            let string = serde_json::to_string(&text).unwrap();
            let rest = &string[1..];
            let end = string.len() - 2;
            let followed = format!("{rest}{}", " ".repeat(rng.random_range(0..2 * STRIDE)));
            assert_eq!(closing_quote(followed.as_bytes()), Some(end), "seed {seed}");
            assert_eq!(closing_quote(&rest.as_bytes()[..end]), None, "seed {seed}");
        }
    }

    /// If the two disagreed on a member, a client could hide one from us.
    #[test]
    fn whatever_a_full_parser_accepts_has_the_same_members_here() {
        const SOUND: &str =
            r#"{"a":"x\\","b\"":[1,-2.5e+3,{"c":"\\\"}"},[]], "d" : {"e":null},"f":true}"#;
        let mut accepted = 0;
        for seed in 0..30_000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut json = SOUND.as_bytes().to_vec();
            for _ in 0..rng.random_range(0..4) {
                let at = rng.random_range(0..json.len());
                let byte = br#""\{}[],: 1eu"#.choose(&mut rng);
                let removed = rng.random_range(0..2);
                json.splice(at..at + removed, byte.copied().filter(|_| rng.random()));
            }
            let mut ours = Vec::new();
            let scanned = members(&json, |key, value| {
                ours.push((&json[key], &json[value]));
                Ok(())
            });
            if let Ok(theirs) = serde_json::from_slice::<BTreeMap<String, &RawValue>>(&json) {
                assert!(scanned.is_ok(), "seed {seed}");
                let ours: BTreeMap<String, _> = ours
                    .into_iter()
                    .map(|(key, value)| (serde_json::from_slice(key).unwrap(), value))
                    .collect();
                assert!(
                    ours.into_iter()
                        .eq(theirs.into_iter().map(|(key, value)| (key, value.get().as_bytes()))),
                    "seed {seed}"
                );
                accepted += 1;
            }
        }
        assert!((10_000..25_000).contains(&accepted), "{accepted}");
    }
}
