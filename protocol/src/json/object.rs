//! A JSON object as its own bytes, an index of its members, and the edits made to it.

use std::{borrow::Cow, iter::once, ops::Range};

use bytes::Bytes;

use super::scan::{JsonError, MEMBERS_MAX, Scanned, Scanner};
use crate::pieces::{Pieces, PiecesBuilder};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone)]
struct Member {
    /// With its quotes.
    key: Range<usize>,
    value: Range<usize>,
    /// The key's meaning, where it is written with escapes.
    unescaped: Option<Box<[u8]>>,
    is_marked: bool,
    is_removed: bool,
}

/// A change to one member.
pub enum Edit<'a> {
    /// Leaves it out.
    Remove(&'a str),
    /// Gives it this JSON value, after the other members.
    Set(&'a str, Bytes),
    /// Sends it as these pieces, which spares a copy of a long value. It still reads as before.
    Send(&'a str, Pieces),
}

impl<'a> Edit<'a> {
    /// [`Edit::Set`] with a literal.
    pub fn set(name: &'a str, json: &'static str) -> Self {
        Self::Set(name, Bytes::from_static(json.as_bytes()))
    }

    fn name(&self) -> &'a str {
        match self {
            Self::Remove(name) | Self::Set(name, _) | Self::Send(name, _) => name,
        }
    }
}

/// A well-formed JSON object in which no key is repeated.
#[derive(Clone, Default)]
pub struct Object {
    bytes: Bytes,
    members: Vec<Member>,
    added: Vec<(Box<str>, Bytes)>,
    sent: Vec<(Box<str>, Pieces)>,
}

impl Object {
    /// Checks and indexes `bytes`, in time that is linear in their length.
    pub fn parse(bytes: Bytes) -> Result<Self, JsonError> {
        Self::parse_marking(bytes, |_| true)
    }

    /// Also marks each member whose value has, at any depth, a key for which `marks` holds.
    pub(crate) fn parse_marking(mut bytes: Bytes, marks: impl Fn(&[u8]) -> bool) -> Scanned<Self> {
        if bytes.starts_with(BYTE_ORDER_MARK) {
            bytes = bytes.slice(BYTE_ORDER_MARK.len()..);
        }
        simdutf8::basic::from_utf8(&bytes).map_err(|_| JsonError::Encoding)?;
        let object = Self::index(&bytes, |scanner, _| {
            let mut is_marked = false;
            scanner.check(1, &mut |key| is_marked = is_marked || marks(key)).map(|()| is_marked)
        })?;
        let mut names = Vec::from_iter(object.members.iter().map(|member| member.name(&bytes)));
        names.sort_unstable();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            let name = String::from_utf8_lossy(pair[0]).chars().take(64).collect();
            return Err(JsonError::RepeatedKey(name));
        }
        Ok(object)
    }

    /// Indexes `bytes` while `read` reads the value of each member, and says whether to mark it.
    pub(crate) fn index<'a>(
        bytes: &'a Bytes,
        mut read: impl FnMut(&mut Scanner<'a>, &[u8]) -> Scanned<bool>,
    ) -> Scanned<Self> {
        let mut members = Vec::with_capacity(12);
        let mut scanner = Scanner::new(bytes);
        scanner.object(|scanner, key| {
            if members.len() == MEMBERS_MAX {
                return Err(JsonError::TooWide);
            }
            scanner.peek();
            let start = scanner.at;
            let is_marked = read(scanner, &key.name)?;
            let unescaped = if let Cow::Owned(name) = key.name { Some(name.into()) } else { None };
            let value = start..scanner.at;
            members.push(Member { key: key.at, value, unescaped, is_marked, is_removed: false });
            Ok(())
        })?;
        match scanner.peek() {
            None => Ok(Self { bytes: bytes.clone(), members, ..Self::default() }),
            Some(_) => Err(scanner.expected("the end")),
        }
    }

    /// An object of a copy of this one member, unless it is absent or null.
    pub fn only(&self, name: &str) -> Option<Self> {
        let added = vec![(name.into(), Bytes::copy_from_slice(self.get(name)?))];
        Some(Self { added, ..Self::default() })
    }

    /// The whole text. It is copied only if the object has been edited.
    pub fn to_bytes(&self) -> Bytes {
        self.splice(&[]).into_bytes()
    }

    /// Whether the member is there, even if it is null.
    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// The text of a member's value, unless it is absent or null.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.value(name).filter(|value| *value != b"null")
    }

    /// The same, unless parsing has shown that the member has none of the keys that mark one.
    pub(crate) fn get_marked(&self, name: &str) -> Option<&[u8]> {
        self.get(name).filter(|_| self.member(name).is_none_or(|member| member.is_marked))
    }

    /// Each member's name, with the text of its value.
    pub fn members(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let own = self.members.iter().filter(|member| !member.is_removed).map(|member| {
            let name = str::from_utf8(member.name(&self.bytes)).unwrap_or_default();
            (name, &self.bytes[member.value.clone()])
        });
        own.chain(self.added.iter().map(|(name, value)| (&**name, &**value)))
    }

    /// A value of this object as bytes of its own, without a copy.
    pub(crate) fn share(&self, value: &[u8]) -> Bytes {
        let mut buffers = self.added.iter().map(|(_, value)| value).chain([&self.bytes]);
        let owner = buffers.find(|bytes| bytes.as_ptr_range().contains(&value.as_ptr()));
        owner.map_or_else(|| Bytes::copy_from_slice(value), |bytes| bytes.slice_ref(value))
    }

    /// A member that is an object itself.
    pub fn child(&self, name: &str) -> Result<Option<Self>, JsonError> {
        let value = self.get(name).filter(|value| value.starts_with(b"{"));
        value.map(|value| Self::parse(self.share(value))).transpose()
    }

    fn member(&self, name: &str) -> Option<&Member> {
        let is_it = |member: &&Member| member.name(&self.bytes) == name.as_bytes();
        self.members.iter().find(is_it).filter(|member| !member.is_removed)
    }

    fn value(&self, name: &str) -> Option<&[u8]> {
        match self.member(name) {
            Some(member) => Some(&self.bytes[member.value.clone()]),
            None => self.added.iter().find(|added| *added.0 == *name).map(|added| &*added.1),
        }
    }

    /// The object with these edits. It shares its bytes with this one, and nothing is parsed again.
    #[must_use]
    pub fn edited(&self, edits: &[Edit<'_>]) -> Self {
        let mut edited = self.clone();
        for edit in edits {
            let is_other = |name: &str| name != edit.name();
            edited.sent.retain(|(name, _)| is_other(name));
            if let Edit::Send(name, value) = edit {
                edited.sent.push(((*name).into(), value.clone()));
                continue;
            }
            for member in &mut edited.members {
                member.is_removed |= member.name(&self.bytes) == edit.name().as_bytes();
            }
            edited.added.retain(|(name, _)| is_other(name));
            if let Edit::Set(name, value) = edit {
                edited.added.push(((*name).into(), value.clone()));
            }
        }
        edited
    }

    /// The text of the object with these edits. All else is the same bytes, and long runs are not copied.
    pub fn splice(&self, edits: &[Edit<'_>]) -> Pieces {
        let is_edited = |name: &[u8]| edits.iter().any(|edit| edit.name().as_bytes() == name);
        let is_replaced =
            |name: &[u8]| is_edited(name) || self.sent.iter().any(|sent| sent.0.as_bytes() == name);
        let is_gone = |member: &Member| member.is_removed || is_replaced(member.name(&self.bytes));
        let has_new = !(edits.is_empty() && self.added.is_empty() && self.sent.is_empty());
        if !has_new && !self.bytes.is_empty() && !self.members.iter().any(is_gone) {
            return self.bytes.clone().into();
        }
        let mut out = PiecesBuilder::for_about(self.bytes.len());
        let mut separator: &[u8] = b"{";
        for run in self.members.split(is_gone) {
            if let (Some(first), Some(last)) = (run.first(), run.last()) {
                out.copy(std::mem::replace(&mut separator, b","));
                out.share(&self.bytes, first.key.start..last.value.end);
            }
        }
        let mut add = |name: &str, value: &mut dyn Iterator<Item = &Bytes>| {
            out.copy(std::mem::replace(&mut separator, b","));
            out.copy_key(name);
            value.for_each(|piece| out.share(piece, 0..piece.len()));
        };
        for (name, value) in self.added.iter().filter(|(name, _)| !is_replaced(name.as_bytes())) {
            add(name, &mut once(value));
        }
        for (name, value) in self.sent.iter().filter(|(name, _)| !is_edited(name.as_bytes())) {
            add(name, &mut value.iter());
        }
        for edit in edits {
            match edit {
                Edit::Remove(_) => {}
                Edit::Set(name, value) => add(name, &mut once(value)),
                Edit::Send(name, value) => add(name, &mut value.iter()),
            }
        }
        out.copy(if separator == b"{" { b"{}" } else { b"}" });
        out.finish()
    }

    /// The edits that give another object all of this one's members, in place of those of the same name.
    pub fn as_edits(&self) -> Vec<Edit<'_>> {
        self.members().map(|(name, value)| Edit::Set(name, self.share(value))).collect()
    }
}

impl Member {
    fn name<'a>(&'a self, object: &'a [u8]) -> &'a [u8] {
        self.unescaped.as_deref().unwrap_or(&object[self.key.start + 1..self.key.end - 1])
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::{super::scan::DEPTH_MAX, *};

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
            let (first, then) = edits.split_at(rng.random_range(0..=edits.len()));
            let edited = parse(&text).unwrap().edited(&edits[..first.len() / 2]).edited(first);
            let spliced = Object::parse(edited.splice(then).into_bytes()).unwrap();
            assert!(spliced.members().eq(edited.edited(then).members()), "seed {seed}");
            let spliced: serde_json::Map<_, _> =
                serde_json::from_slice(&spliced.to_bytes()).unwrap();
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
