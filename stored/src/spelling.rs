//! Parses TOML as people type it: `Worker-Type = "Prefill"`, `port = 8998.0`, `version = "1"`.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::tree::{Entry, Node, Value, normal_word, whole_number};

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

/// Parses `text`, in which keys, choices and whole numbers may have any of their usual spellings.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, TomlError> {
    T::deserialize(Node { offset: 0, value: Value::Table(top_entries(text)?) })
        .map_err(|problem| TomlError::at(text, problem.offset.unwrap_or(0), problem.words))
}

pub(crate) fn top_entries(text: &str) -> Result<Vec<Entry>, TomlError> {
    let root = DeTable::parse(text).map_err(|error| {
        TomlError::at(text, error.span().map_or(0, |span| span.start), error.message().into())
    })?;
    entries(root.into_inner(), text)
}

fn entries(table: DeTable<'_>, text: &str) -> Result<Vec<Entry>, TomlError> {
    let mut entries = BTreeMap::new();
    for (spelled, value) in table {
        let (key, key_offset) = (normal_word(spelled.get_ref()), spelled.span().start);
        let entry = Entry { key: key.clone(), key_offset, node: node(value, text)? };
        if entries.insert(key.clone(), entry).is_some() {
            return Err(TomlError::at(text, key_offset, format!("{key} is set twice")));
        }
    }
    Ok(entries.into_values().collect())
}

fn node(value: Spanned<DeValue<'_>>, text: &str) -> Result<Node, TomlError> {
    let offset = value.span().start;
    let written = text.get(value.span()).unwrap_or_default();
    let whole = || whole_number(written).map(Value::Integer);
    let too_large = || TomlError::at(text, offset, "expected a smaller number".into());
    let value = match value.into_inner() {
        DeValue::Boolean(value) => Value::Bool(value),
        DeValue::Integer(_) => whole().ok_or_else(too_large)?,
        DeValue::Float(number) => {
            whole().or(number.as_str().parse().ok().map(Value::Float)).ok_or_else(too_large)?
        }
        DeValue::String(text) => Value::Typed(text.into()),
        DeValue::Datetime(time) => Value::Text(time.to_string()),
        DeValue::Array(items) => {
            Value::List(items.into_iter().map(|item| node(item, text)).collect::<Result<_, _>>()?)
        }
        DeValue::Table(table) => Value::Table(entries(table, text)?),
    };
    Ok(Node { offset, value })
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
    #[serde(rename_all = "snake_case")]
    enum Role {
        Prefill,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Worker {
        worker_type: Role,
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
            ("'prefill'", "'p'", "line 2: unknown value `p`, expected one of `prefill`"),
            ("name", "nam", "line 3: unknown key `nam`; the nearest is `name`"),
            ("name = 'A-1'", "", "line 1: `name` is missing"),
            ("name = 'A-1'", "name = 'a'\nNAME = 'b'", "name is set twice"),
        ] {
            let error = parse_toml::<File>(&CLEAN.replace(right, wrong)).unwrap_err().to_string();
            assert!(error.ends_with(message), "{error}");
        }
    }

    #[test]
    fn json_is_forgiven_nothing_and_its_mistakes_are_named_by_key() {
        let error = |json: &str| crate::parse_json::<Worker>(json.as_bytes()).unwrap_err();
        let port = "bootstrap_port: expected a whole number from 0 to 65535";
        assert_eq!(error(r#"{"bootstrap_port": "8998"}"#), port);
        assert_eq!(error(r#""secret""#), "expected a table of keys and values");
    }
}
