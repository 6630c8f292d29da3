//! Parses JSON exactly as `serde_json` does, and says in plain words what is wrong with it.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::tree::{Entry, Node, Value};

/// Parses a text. An error names the wrong key, or the place of a mistake in the syntax.
pub fn parse_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, String> {
    serde_json::from_slice(text).map_err(|error| match serde_json::from_slice(text) {
        Ok(json) => explain::<T>(json, &error),
        Err(syntax) => syntax.to_string(),
    })
}

/// The same for JSON that is parsed already.
pub fn from_json<T: DeserializeOwned>(json: Json) -> Result<T, String> {
    T::deserialize(&json).map_err(|error| explain::<T>(json, &error))
}

fn explain<T: DeserializeOwned>(json: Json, error: &serde_json::Error) -> String {
    // A tree does not show a repeated key, for which serde's own words are plain.
    let Err(problem) = T::deserialize(node(json)) else { return error.to_string() };
    match &problem.key {
        Some(key) => format!("{}: {problem}", key.escape_debug()),
        None => problem.words,
    }
}

fn node(json: Json) -> Node {
    let entry = |(key, json)| Entry { key, key_offset: 0, node: node(json) };
    let value = match json {
        Json::Null => Value::Null,
        Json::Bool(value) => Value::Bool(value),
        Json::Number(number) => match number.as_i128() {
            Some(whole) => Value::Integer(whole),
            None => Value::Float(number.as_f64().unwrap_or_default()),
        },
        Json::String(text) => Value::Text(text),
        Json::Array(items) => Value::List(items.into_iter().map(node).collect()),
        Json::Object(members) => Value::Table(members.into_iter().map(entry).collect()),
    };
    Node { offset: 0, value }
}
