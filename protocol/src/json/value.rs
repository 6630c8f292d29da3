//! Looks into JSON that an engine wrote, or that is part of an [`Object`](super::Object). Reading
//! keeps nothing for each item or member. Of a repeated key the last counts, as it does in Python.

use std::{borrow::Cow, iter, ops::Range, str::FromStr};

use bytes::Bytes;

use super::scan::Scanner;
use crate::pieces::{Pieces, PiecesBuilder};

/// The text of each item, if `json` is a list.
pub fn items(json: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    let mut scanner = Scanner::new(json);
    scanner.take(b'[').then_some(iter::from_fn(move || {
        scanner.take(b',');
        scanner.skip().ok()
    }))
}

/// The items of a list, or else the value itself.
pub fn each(json: &[u8]) -> impl Iterator<Item = &[u8]> {
    let items = items(json);
    items.is_none().then_some(json).into_iter().chain(items.into_iter().flatten())
}

/// The name of each member and the text of its value, if `json` is an object.
pub fn members(json: &[u8]) -> impl Iterator<Item = (Cow<'_, [u8]>, &[u8])> {
    let mut scanner = Scanner::new(json);
    let mut separator = b'{';
    iter::from_fn(move || {
        scanner.take(std::mem::replace(&mut separator, b',')).then_some(())?;
        Some((scanner.key().ok()?.name, scanner.skip().ok()?))
    })
}

/// The values of some members, in one pass. Those that are absent or null are `None`.
pub fn pick<'a, const N: usize>(json: &'a [u8], names: [&str; N]) -> [Option<&'a [u8]>; N] {
    let mut values = [None; N];
    for (key, value) in members(json) {
        if let Some(index) = names.iter().position(|name| name.as_bytes() == &*key) {
            values[index] = Some(value).filter(|value| *value != b"null");
        }
    }
    values
}

/// Where the value at `path` stands in `json`, even if it is null. `0` names a list's first item.
pub fn find(json: &[u8], path: &[&str]) -> Option<Range<usize>> {
    let value = path.iter().try_fold(json, |within, name| match items(within) {
        Some(mut items) => items.next().filter(|_| *name == "0"),
        None => Some(members(within).filter(|(key, _)| **key == *name.as_bytes()).last()?.1),
    })?;
    Some(range_of(json, value))
}

/// The text of the value at `path`, unless it is absent or null.
pub fn get<'a>(json: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    Some(&json[find(json, path)?]).filter(|value| *value != b"null")
}

/// Whether it is null, or an empty string or list.
pub fn is_blank(json: &[u8]) -> bool {
    matches!(json, b"null" | b"\"\"" | b"[]")
}

/// The number that `json` is, if it fits.
pub fn number<T: FromStr>(json: &[u8]) -> Option<T> {
    str::from_utf8(json).ok()?.parse().ok()
}

/// The string that `json` is. It is copied only if it has escapes.
pub fn string(json: &[u8]) -> Option<Cow<'_, str>> {
    let text = json.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    match text.contains(&b'\\') {
        true => serde_json::from_slice(json).ok().map(Cow::Owned),
        false => str::from_utf8(text).ok().map(Cow::Borrowed),
    }
}

/// The JSON of a string.
pub fn quoted(text: &str) -> Bytes {
    serde_json::to_vec(text).unwrap_or_default().into()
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

/// Replaces the value at `path`, if there is one.
pub fn replace(json: &mut Vec<u8>, path: &[&str], value: &[u8]) {
    if let Some(range) = find(json, path) {
        json.splice(range, value.iter().copied());
    }
}

/// `json` with some slices of it replaced. They must come in order, and not overlap.
pub(crate) fn patch<'a>(
    json: &'a Bytes,
    patches: impl IntoIterator<Item = (&'a [u8], impl AsRef<[u8]>)>,
) -> Pieces {
    let mut out = PiecesBuilder::for_about(json.len());
    let mut done = 0;
    for (old, new) in patches {
        let at = range_of(json, old);
        out.share(json, done..at.start);
        out.copy(new.as_ref());
        done = at.end;
    }
    out.share(json, done..json.len());
    out.finish()
}

fn range_of(json: &[u8], slice: &[u8]) -> Range<usize> {
    let start = slice.as_ptr().addr() - json.as_ptr().addr();
    start..start + slice.len()
}
