//! Plain error messages. serde's own messages name Rust's types, and quote values that may be secrets.

use std::fmt::Display;

use serde::de::{self, Expected, Unexpected};

/// The message for an unknown key, with the known one that is most like it.
pub fn unknown_key<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let likeness = |other: &str| strsim::jaro_winkler(key, other);
    match known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => {
            format!("unknown key `{}`; the nearest is `{nearest}`", key.escape_debug())
        }
        None => format!("unknown key `{}`", key.escape_debug()),
    }
}

#[derive(Debug, Default, thiserror::Error)]
#[error("{words}")]
pub(crate) struct Problem {
    pub(crate) words: String,
    /// Whether the value is of the wrong kind or size.
    pub(crate) is_mismatch: bool,
    /// Where the innermost wrong value or key starts in the text.
    pub(crate) offset: Option<usize>,
    /// The innermost key whose value is wrong.
    pub(crate) key: Option<String>,
}

impl Problem {
    pub(crate) fn at(mut self, offset: usize) -> Self {
        self.offset.get_or_insert(offset);
        self
    }

    pub(crate) fn mismatch(expected: impl Display) -> Self {
        Self { words: format!("expected {expected}"), is_mismatch: true, ..Self::default() }
    }
}

impl de::Error for Problem {
    fn custom<T: Display>(words: T) -> Self {
        Self { words: words.to_string(), ..Self::default() }
    }

    fn invalid_type(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::mismatch(expected)
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::mismatch(expected)
    }

    fn invalid_length(_: usize, expected: &dyn Expected) -> Self {
        Self::mismatch(expected)
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        let (word, known) = (word.escape_debug(), known.join("`, `"));
        Self::custom(format_args!("unknown value `{word}`, expected one of `{known}`"))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::custom(unknown_key(key, known.iter().copied()))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format_args!("`{key}` is missing"))
    }
}
