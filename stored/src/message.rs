//! Rewords serde's errors, which name Rust's types and quote values that may be secrets.

use std::fmt::Display;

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

/// An error of `serde_json` or `toml`, for the person who wrote the text. Other messages pass
/// unchanged.
pub fn in_plain_words(error: impl Display) -> String {
    let text = error.to_string();
    let (message, place) = text.split_at(text.rfind(" at line ").unwrap_or(text.len()));
    reworded(message).unwrap_or_else(|| message.replace("unknown variant", "unknown value")) + place
}

fn reworded(message: &str) -> Option<String> {
    if let Some(rest) = message.strip_prefix("unknown field ") {
        // The known fields follow the unknown one, each between backticks.
        let mut names = rest.split('`').skip(1).step_by(2);
        return Some(unknown_key(names.next()?, names));
    }
    if let Some(name) = message.strip_prefix("missing field ") {
        return Some(format!("{name} is missing"));
    }
    if message.starts_with("data did not match any variant") {
        return Some("a value has none of the forms that are allowed".into());
    }
    let (_, expected) = message.strip_prefix("invalid ")?.rsplit_once(", expected ")?;
    Some(format!("expected {}", kind_of_value(expected)))
}

fn kind_of_value(rust_type: &str) -> &str {
    match rust_type.split(' ').next_back().unwrap_or_default() {
        _ if rust_type.starts_with("struct ") => "a table of keys and values",
        _ if rust_type.starts_with("enum ") => "a word",
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number that is not negative",
        "i8" | "i16" | "i32" | "i64" | "isize" => "a whole number",
        "f32" | "f64" => "a number",
        "sequence" => "a list",
        "map" => "a table of keys and values",
        "boolean" => "true or false",
        "string" => "text in quotes",
        _ => rust_type,
    }
}
