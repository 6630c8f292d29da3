//! Parses TOML as people type it: `Worker-Type = "Prefill"`, `port = 8998.0`, `version = "1"`.

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use crate::message::in_plain_words;

/// The keys whose value is one of a few words.
const WORD_KEYS: [&str; 3] = ["worker_type", "kind", "where"];
/// The keys whose value is a whole number, besides those of ports. Templates put quotes around them.
const NUMBER_KEYS: [&str; 5] = ["version", "seed", "every", "limit", "times"];

/// What is wrong with a text, and where. It never quotes the line, which may hold a key.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct TomlError {
    /// Counted from 1.
    pub line: usize,
    /// For people.
    pub problem: String,
}

impl TomlError {
    pub(crate) fn at(text: &str, offset: usize, problem: String) -> Self {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Self { line, problem }
    }
}

/// A key or a choice, whatever its letter case, and whether it has hyphens or underscores.
pub fn normal_word(word: &str) -> String {
    word.trim().to_lowercase().replace(['-', ' '], "_")
}

/// Parses `text`, in which keys and whole numbers may have any of their usual spellings.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, TomlError> {
    let failed = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        TomlError::at(text, offset, in_plain_words(error.message()))
    };
    let mut root = DeTable::parse(text).map_err(failed)?;
    normalise_table(root.get_mut(), text)?;
    T::deserialize(Deserializer::from(root)).map_err(failed)
}

fn normalise_table<'a>(table: &mut DeTable<'a>, text: &'a str) -> Result<(), TomlError> {
    for (spelled, mut value) in std::mem::take(table) {
        let key = normal_word(spelled.get_ref());
        normalise_value(&key, &mut value, text)?;
        if table.insert(Spanned::new(spelled.span(), key.clone().into()), value).is_some() {
            return Err(TomlError::at(text, spelled.span().start, format!("{key} is set twice")));
        }
    }
    Ok(())
}

fn normalise_value<'a>(
    key: &str,
    value: &mut Spanned<DeValue<'a>>,
    text: &'a str,
) -> Result<(), TomlError> {
    let written = text.get(value.span()).unwrap_or_default();
    let number = match value.get_mut() {
        DeValue::Table(table) => return normalise_table(table, text),
        DeValue::Array(items) => {
            return items.iter_mut().try_for_each(|item| normalise_value(key, item, text));
        }
        DeValue::String(word) if WORD_KEYS.contains(&key) => {
            *word = normal_word(word).into();
            None
        }
        DeValue::String(_) if key.ends_with("_port") || NUMBER_KEYS.contains(&key) => {
            whole_number(written.trim_matches(['"', '\'', ' ']))
        }
        DeValue::Float(_) => whole_number(written),
        _ => None,
    };
    if let Some(number) = number {
        *value.get_mut() = number;
    }
    Ok(())
}

fn whole_number(written: &str) -> Option<DeValue<'_>> {
    let (digits, fraction) = written.split_once('.').unwrap_or((written, ""));
    let number = DeValue::parse(digits).ok()?.into_inner();
    (number.is_integer() && fraction.bytes().all(|digit| digit == b'0')).then_some(number)
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        workers: Vec<Worker>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Worker {
        worker_type: String,
        name: String,
        bootstrap_port: u16,
    }

    const CLEAN: &str =
        "[[workers]]\nworker_type = 'prefill'\nname = 'A-1'\nbootstrap_port = 8998\n";

    #[test]
    fn the_usual_spellings_read_as_the_clean_file() {
        let clean: File = parse_toml(CLEAN).unwrap();
        assert_eq!(clean.workers[0].name, "A-1");
        for (usual, other) in [
            ("8998", "8998.0"),
            ("8998", "\"8998\""),
            ("worker_type", "Worker-Type"),
            ("'prefill'", "' PREFILL'"),
            ("[[workers]]", "\u{feff}\n\n[[Workers]]"),
            ("\n", "\r\n"),
        ] {
            assert_eq!(parse_toml::<File>(&CLEAN.replace(usual, other)).unwrap(), clean, "{other}");
        }
    }

    #[test]
    fn a_mistake_is_named_in_plain_words_and_not_quoted() {
        for (right, wrong, message) in [
            ("8998", "8998.5", "line 4: expected a whole number from 0 to 65535"),
            ("8998", "'secret'", "line 4: expected a whole number from 0 to 65535"),
            ("8998", "70000", "line 4: expected a whole number from 0 to 65535"),
            ("'A-1'", "1", "line 3: expected text in quotes"),
            ("[[workers]]", "[workers]", "line 1: expected a list"),
            (CLEAN, "workers = ['a']", "line 1: expected a table of keys and values"),
            ("name", "nam", "line 3: unknown key `nam`; the nearest is `name`"),
            ("name = 'A-1'", "", "line 1: `name` is missing"),
            ("name = 'A-1'", "name = 'a'\nNAME = 'b'", "name is set twice"),
        ] {
            let error = parse_toml::<File>(&CLEAN.replace(right, wrong)).unwrap_err().to_string();
            assert!(error.ends_with(message), "{error}");
        }
    }
}
