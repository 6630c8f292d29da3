//! Reads through JSON once, and lets its caller choose which values to enter.
//!
//! What stands inside a string or a number is left to the engine to judge: it cannot move a
//! member's bounds. So a string costs one search for its end, where a full parser stops at every
//! escape. On long prompts that would be most of the gateway's work.

use std::{borrow::Cow, ops::Range};

use super::skip;

/// Python's parser, which engines use, gives up not far beyond this.
pub(super) const DEPTH_MAX: usize = 128;
pub(super) const MEMBERS_MAX: usize = 1024;

/// Why bytes are not an acceptable object.
#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    /// They are not text.
    #[error("the body is not UTF-8")]
    Encoding,
    /// They are not one JSON object.
    #[error("the body is not a JSON object: expected {expected} at byte {at}")]
    Syntax {
        /// What should have come.
        expected: &'static str,
        /// Where, counted from zero.
        at: usize,
    },
    /// It would make the index large.
    #[error("the JSON object has more than {MEMBERS_MAX} keys")]
    TooWide,
    /// Two parsers could disagree on which value counts.
    #[error("the key {0:?} appears twice")]
    RepeatedKey(String),
    /// It could exhaust an engine's stack.
    #[error("the JSON is nested more than {DEPTH_MAX} levels deep")]
    TooDeep,
}

pub(crate) type Scanned<T = ()> = Result<T, JsonError>;

pub(crate) struct Key<'a> {
    /// Where it stands, with its quotes.
    pub(super) at: Range<usize>,
    /// What it means, without escapes.
    pub(crate) name: Cow<'a, [u8]>,
}

pub(crate) struct Scanner<'a> {
    json: &'a [u8],
    pub(super) at: usize,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(json: &'a [u8]) -> Self {
        Self { json, at: 0 }
    }

    /// The next byte that is not white space.
    #[inline]
    pub(crate) fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.json.get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    /// Enters an object. `member` must read each key's value.
    pub(crate) fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, Key<'a>) -> Scanned,
    ) -> Scanned {
        self.expect(b'{', "`{`")?;
        self.sequence(b'}', |scanner| {
            let key = scanner.key()?;
            member(scanner, key)
        })
    }

    /// Enters a list. `item` must read each item.
    pub(crate) fn list(&mut self, item: impl FnMut(&mut Self) -> Scanned) -> Scanned {
        self.expect(b'[', "`[`")?;
        self.sequence(b']', item)
    }

    /// The text of the value that `read` reads.
    pub(crate) fn text_of(&mut self, read: impl FnOnce(&mut Self) -> Scanned) -> Scanned<&'a [u8]> {
        self.peek();
        let start = self.at;
        read(self).map(|()| &self.json[start..self.at])
    }

    /// Passes over a value that an engine wrote, or that has been checked before.
    #[inline]
    pub(crate) fn skip(&mut self) -> Scanned<&'a [u8]> {
        self.text_of(|scanner| {
            let rest = &scanner.json[scanner.at..];
            let length = match rest.first() {
                Some(b'"') => return scanner.string().map(drop),
                Some(b'[' | b'{') => skip::closing_bracket(rest).map(|end| end + 1),
                // This takes Python's `NaN` and `-Infinity` too.
                _ => Some(rest.iter().take_while(|&&byte| in_word(byte)).count()),
            };
            scanner.at +=
                length.filter(|&length| length > 0).ok_or_else(|| scanner.expected("a value"))?;
            Ok(())
        })
    }

    /// Checks the structure of a value inside `depth` brackets, and shows `on_key` every key in it.
    pub(crate) fn check(&mut self, depth: usize, on_key: &mut impl FnMut(&[u8])) -> Scanned {
        match self.peek() {
            Some(b'"') => self.string().map(drop),
            Some(b'{' | b'[') if depth >= DEPTH_MAX => Err(JsonError::TooDeep),
            Some(b'{') => self.object(|scanner, key| {
                on_key(&key.name);
                scanner.check(depth + 1, on_key)
            }),
            Some(b'[') => {
                self.at += 1;
                if self.take(b']') {
                    return Ok(());
                }
                if self.peek().is_some_and(|byte| byte.is_ascii_digit()) {
                    self.at += skip::token_ids(&self.json[self.at..]);
                }
                self.rest_of_sequence(b']', |scanner| scanner.check(depth + 1, on_key))
            }
            _ => match self.skip()? {
                [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..] | b"true" | b"false" | b"null" => {
                    Ok(())
                }
                _ => Err(self.expected("a value")),
            },
        }
    }

    pub(super) fn expected(&self, what: &'static str) -> JsonError {
        JsonError::Syntax { expected: what, at: self.at }
    }

    #[inline]
    pub(super) fn take(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    #[inline]
    fn expect(&mut self, byte: u8, name: &'static str) -> Scanned {
        if self.take(byte) { Ok(()) } else { Err(self.expected(name)) }
    }

    /// Items between commas, after the opening bracket and through the closing one.
    fn sequence(&mut self, close: u8, item: impl FnMut(&mut Self) -> Scanned) -> Scanned {
        if self.take(close) { Ok(()) } else { self.rest_of_sequence(close, item) }
    }

    fn rest_of_sequence(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Scanned,
    ) -> Scanned {
        loop {
            item(self)?;
            if !self.take(b',') {
                return self.expect(close, "a comma or a closing bracket");
            }
        }
    }

    /// A key, through its colon.
    #[inline(always)]
    pub(super) fn key(&mut self) -> Scanned<Key<'a>> {
        if self.peek() != Some(b'"') {
            return Err(self.expected("a key"));
        }
        let start = self.at;
        let may_have_escapes = self.string()?;
        let at = start..self.at;
        let mut name = Cow::Borrowed(&self.json[start + 1..self.at - 1]);
        // A key that is not Unicode stays as it is. It equals none that we look for.
        if may_have_escapes
            && name.contains(&b'\\')
            && let Ok(unescaped) = serde_json::from_slice::<String>(&self.json[at.clone()])
        {
            name = unescaped.into_bytes().into();
        }
        self.expect(b':', "a colon").map(|()| Key { at, name })
    }

    /// Passes over the string that begins here. Returns false if it is known to have no escapes.
    #[inline(always)]
    fn string(&mut self) -> Scanned<bool> {
        let rest = &self.json[self.at + 1..];
        let near = skip::near_quote(rest);
        let end = near.or_else(|| skip::closing_quote(rest));
        self.at += end.ok_or_else(|| self.expected("a string that ends"))? + 2;
        Ok(near.is_none())
    }
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
    use serde_json::value::RawValue;

    use super::*;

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
            if let Ok(theirs) = serde_json::from_slice::<BTreeMap<String, &RawValue>>(&json) {
                let mut ours = BTreeMap::new();
                let scanned = Scanner::new(&json).object(|scanner, key| {
                    let skipped = Scanner::new(&json[scanner.at..]).skip()?;
                    assert_eq!(scanner.text_of(|scanner| scanner.check(1, &mut |_| {}))?, skipped);
                    ours.insert(key.name.to_vec(), skipped);
                    Ok(())
                });
                let theirs =
                    theirs.into_iter().map(|(key, value)| (key.into(), value.get().as_bytes()));
                assert!(scanned.is_ok() && ours.into_iter().eq(theirs), "seed {seed}");
                accepted += 1;
            }
        }
        assert!((10_000..25_000).contains(&accepted), "{accepted}");
    }

    #[test]
    fn a_fault_in_a_long_list_of_ids_is_found_at_any_offset() {
        let ids = format!("[{}1]", "12345, 6,78,".repeat(20));
        for (at, fault) in
            (1..ids.len()).flat_map(|at| [",", " ", "]", ":"].map(|fault| (at, fault)))
        {
            let list = format!("{}{fault}{}", &ids[..at], &ids[at..]);
            let mut scanner = Scanner::new(list.as_bytes());
            let is_sound = scanner.check(1, &mut |_| {}).is_ok() && scanner.peek().is_none();
            assert_eq!(is_sound, serde_json::from_str::<Vec<u32>>(&list).is_ok(), "{list}");
        }
    }
}
