//! A JSON object as its own bytes and an index of its members: no tree, and no re-serialising.

mod scan;

use std::ops::Range;

use bytes::{Buf, Bytes};

use self::scan::{DEPTH_MAX, MEMBERS_MAX};
use crate::Pieces;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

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

#[derive(Clone)]
struct Member {
    /// With its quotes.
    key: Range<usize>,
    value: Range<usize>,
    /// The key's meaning, where it is written with escapes.
    unescaped: Option<Box<str>>,
}

/// A change to one member.
pub enum Edit<'a> {
    /// Leaves it out.
    Remove(&'a str),
    /// Gives it this JSON value, after the other members. The name must need no escapes.
    Set(&'a str, Bytes),
}

impl<'a> Edit<'a> {
    /// [`Edit::Set`] with a literal.
    pub fn set(name: &'a str, json: &'static str) -> Self {
        Self::Set(name, Bytes::from_static(json.as_bytes()))
    }

    fn name(&self) -> &'a str {
        match self {
            Self::Remove(name) | Self::Set(name, _) => name,
        }
    }
}

/// A well-formed JSON object in which no key is repeated.
#[derive(Clone)]
pub struct Object {
    bytes: Bytes,
    members: Vec<Member>,
}

impl Object {
    /// Checks and indexes `bytes`, in time that is linear in their length.
    pub fn parse(mut bytes: Bytes) -> Result<Self, JsonError> {
        if bytes.starts_with(BYTE_ORDER_MARK) {
            bytes = bytes.slice(BYTE_ORDER_MARK.len()..);
        }
        simdutf8::basic::from_utf8(&bytes).map_err(|_| JsonError::Encoding)?;
        let members = index(&bytes)?;
        let object = Self { bytes, members };
        let mut names: Vec<_> =
            object.members.iter().map(|member| member.name(&object.bytes)).collect();
        names.sort_unstable();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            let name = String::from_utf8_lossy(pair[0]).chars().take(64).collect();
            return Err(JsonError::RepeatedKey(name));
        }
        Ok(object)
    }

    /// An object of this one member, unless it is absent or null.
    pub fn only(&self, name: &str) -> Option<Self> {
        self.get(name)?;
        let Member { key, value, unescaped } = self.member(name)?.clone();
        let bytes = [b"{", &self.bytes[key.start..value.end], b"}"].concat().into();
        let moved = |range: &Range<usize>| range.start - key.start + 1..range.end - key.start + 1;
        Some(Self {
            bytes,
            members: vec![Member { key: moved(&key), value: moved(&value), unescaped }],
        })
    }

    /// The whole text.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Whether the member is there, even if it is null.
    pub fn has(&self, name: &str) -> bool {
        self.member(name).is_some()
    }

    /// The text of a member's value, unless it is absent or null.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        Some(&self.bytes[self.member(name)?.value.clone()]).filter(|value| *value != b"null")
    }

    /// Each member's name, with the text of its value.
    pub fn members(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.members.iter().map(|member| {
            // The whole text was checked to be UTF-8.
            let name = str::from_utf8(member.name(&self.bytes)).unwrap_or_default();
            (name, &self.bytes[member.value.clone()])
        })
    }

    /// A member that is an object itself.
    pub fn child(&self, name: &str) -> Result<Option<Self>, JsonError> {
        let value = self.get(name).filter(|value| value.starts_with(b"{"));
        value.map(|value| Self::parse(self.bytes.slice_ref(value))).transpose()
    }

    fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name(&self.bytes) == name.as_bytes())
    }

    /// The object with these edits. All else is the same bytes, which are not copied.
    pub fn splice(&self, edits: &[Edit<'_>]) -> Pieces {
        if edits.is_empty() {
            return self.bytes.clone().into();
        }
        let mut added = Vec::new();
        for edit in edits {
            if let Edit::Set(name, value) = edit {
                added.extend_from_slice(b",\"");
                added.extend_from_slice(name.as_bytes());
                added.extend_from_slice(b"\":");
                added.extend_from_slice(value);
            }
        }
        self.assemble(|name| edits.iter().any(|edit| edit.name().as_bytes() == name), added)
    }

    /// The object with all of `other`'s members, which replace those of the same name.
    pub fn merge(&self, other: &Self) -> Pieces {
        let mut added = Vec::with_capacity(other.bytes.len());
        for member in &other.members {
            added.push(b',');
            added.extend_from_slice(&other.bytes[member.key.start..member.value.end]);
        }
        self.assemble(
            |name| other.members.iter().any(|member| member.name(&other.bytes) == name),
            added,
        )
    }

    /// `added` is members, each after a comma.
    fn assemble(&self, is_dropped: impl Fn(&[u8]) -> bool, mut added: Vec<u8>) -> Pieces {
        let mut pieces = Pieces::default();
        let mut separator: &[u8] = b"{";
        for run in self.members.split(|member| is_dropped(member.name(&self.bytes))) {
            if let (Some(first), Some(last)) = (run.first(), run.last()) {
                pieces.push(Bytes::from_static(std::mem::replace(&mut separator, b",")));
                pieces.push(self.bytes.slice(first.key.start..last.value.end));
            }
        }
        match added.first_mut() {
            Some(comma) => *comma = separator[0],
            None if !pieces.has_remaining() => added.push(b'{'),
            None => {}
        }
        added.push(b'}');
        pieces.push(added.into());
        pieces
    }
}

impl Member {
    fn name<'a>(&'a self, object: &'a [u8]) -> &'a [u8] {
        self.unescaped
            .as_deref()
            .map_or(&object[self.key.start + 1..self.key.end - 1], str::as_bytes)
    }
}

/// Where the value at `path` stands in `json`, through nested objects.
pub fn find(json: &[u8], path: &[&str]) -> Option<Range<usize>> {
    path.iter().try_fold(0..json.len(), |within, name| {
        let object = &json[within.clone()];
        let mut members = index(object).ok()?.into_iter();
        let value = members.find(|member| member.name(object) == name.as_bytes())?.value;
        Some(within.start + value.start..within.start + value.end)
    })
}

/// The text of the value at `path`, unless it is absent or null.
pub fn get<'a>(json: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    Some(&json[find(json, path)?]).filter(|value| *value != b"null")
}

/// Replaces the value at `path`, if there is one.
pub fn replace(json: &mut Vec<u8>, path: &[&str], value: &[u8]) {
    if let Some(range) = find(json, path) {
        json.splice(range, value.iter().copied());
    }
}

/// The text of each item, if `json` is a list.
pub fn items(json: &[u8]) -> Option<Vec<&[u8]>> {
    let items: Vec<&serde_json::value::RawValue> = serde_json::from_slice(json).ok()?;
    Some(items.into_iter().map(|item| item.get().as_bytes()).collect())
}

/// A list of these items, each of which is JSON text.
pub fn list(items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut list = vec![b'['];
    for item in items {
        list.extend((list.len() > 1).then_some(b','));
        list.extend_from_slice(item.as_ref());
    }
    list.push(b']');
    list
}

fn index(json: &[u8]) -> Result<Vec<Member>, JsonError> {
    let mut members = Vec::with_capacity(12);
    scan::members(json, |key, value| {
        if members.len() == MEMBERS_MAX {
            return Err(JsonError::TooWide);
        }
        let text = &json[key.clone()];
        let unescaped = text.contains(&b'\\').then(|| serde_json::from_slice(text)).transpose();
        let unescaped =
            unescaped.map_err(|_| JsonError::Syntax { expected: "a key", at: key.start })?;
        members.push(Member { key, value, unescaped });
        Ok(())
    })?;
    Ok(members)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn parse(text: &str) -> Result<Object, JsonError> {
        Object::parse(Bytes::copy_from_slice(text.as_bytes()))
    }

    #[test]
    fn what_is_not_edited_keeps_its_bytes() {
        let object =
            parse(r#"{"z": 0.70,  "big":123456789012345678901234567890,"x":1, "a":"\u00e9"}"#);
        let spliced =
            object.unwrap().splice(&[Edit::Remove("x"), Edit::set("n", "1")]).into_bytes();
        assert_eq!(
            spliced,
            r#"{"z": 0.70,  "big":123456789012345678901234567890,"a":"\u00e9","n":1}"#
        );
    }

    #[test]
    fn any_edits_give_the_object_that_a_tree_would() {
        const NAMES: [&str; 4] = ["a", "b", "c", "d"];
        for seed in 0..500 {
            let mut rng = StdRng::seed_from_u64(seed);
            let present = NAMES.iter().filter(|_| rng.random_bool(0.6));
            let members: Vec<_> =
                present.map(|name| format!(r#" "{name}" : ["}},\""] "#)).collect();
            let text = format!(" {{{}}}\n", members.join(","));
            let mut expected: serde_json::Map<_, _> = serde_json::from_str(&text).unwrap();
            let mut edits = Vec::new();
            for name in NAMES {
                match rng.random_range(0..3) {
                    0 => drop((edits.push(Edit::Remove(name)), expected.remove(name))),
                    1 => drop((
                        edits.push(Edit::set(name, "7")),
                        expected.insert(name.into(), 7.into()),
                    )),
                    _ => {}
                }
            }
            let spliced = Object::parse(parse(&text).unwrap().splice(&edits).into_bytes()).unwrap();
            let spliced: serde_json::Map<_, _> = serde_json::from_slice(spliced.bytes()).unwrap();
            assert_eq!(spliced, expected, "seed {seed}");
        }
    }

    #[test]
    fn keys_are_compared_unescaped() {
        assert_eq!(parse(r#"{"\u0061b":5}"#).unwrap().get("ab"), Some(&b"5"[..]));
        assert!(matches!(parse(r#"{"ab":1,"\u0061b":2}"#), Err(JsonError::RepeatedKey(_))));
    }

    #[test]
    fn depth_counts_brackets_outside_strings_only() {
        let nested = |depth| format!(r#"{{"a":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(parse(&nested(DEPTH_MAX - 1)).is_ok());
        assert!(matches!(parse(&nested(DEPTH_MAX)), Err(JsonError::TooDeep)));
        assert!(matches!(parse(&nested(1_000_000)), Err(JsonError::TooDeep)));
        assert!(parse(&format!(r#"{{"a":"\\","b":"\"{}"}}"#, "[".repeat(500))).is_ok());
    }

    #[test]
    fn only_one_whole_object_passes() {
        for text in ["", "[]", "null", "{", r#"{"a":1}{}"#, r#"{"a":NaN}"#, r#"{"a":1,}"#] {
            assert!(matches!(parse(text), Err(JsonError::Syntax { .. })), "{text}");
        }
        assert!(matches!(
            Object::parse(Bytes::from_static(b"{\"a\":\"\xff\"}")),
            Err(JsonError::Encoding)
        ));
        assert!(parse("\u{feff}{}\r\n").is_ok());
    }
}
