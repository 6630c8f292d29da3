//! A parsed text, which serde reads into any type. The type says which kind of value it expects, so
//! both the spellings that are forgiven and the words of an error follow from the type.

use serde::{
    Deserializer,
    de::{
        DeserializeSeed, Error as _, IntoDeserializer, MapAccess, SeqAccess, Visitor,
        value::MapAccessDeserializer,
    },
    forward_to_deserialize_any,
};
use toml::de::DeValue;

use crate::problem::Problem;

/// A key or a choice, whatever its letter case, and whether it has hyphens or underscores.
pub fn normal_word(word: &str) -> String {
    word.trim().to_lowercase().replace(['-', ' '], "_")
}

/// A whole number in any of TOML's spellings, or with zeros after a point.
pub fn whole_number(written: &str) -> Option<i128> {
    let (digits, fraction) = written.trim().split_once('.').unwrap_or((written.trim(), ""));
    let number = DeValue::parse(digits).ok().filter(|_| fraction.bytes().all(|b| b == b'0'))?;
    let number = number.get_ref().as_integer()?;
    i128::from_str_radix(number.as_str(), number.radix()).ok()
}

pub(crate) struct Node {
    /// Where it starts in the text, if that is known.
    pub(crate) offset: usize,
    pub(crate) value: Value,
}

pub(crate) enum Value {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    /// Text that a person or a template wrote. It may be a choice in any spelling, or a number.
    Typed(String),
    List(Vec<Node>),
    Table(Vec<Entry>),
}

pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) key_offset: usize,
    pub(crate) node: Node,
}

impl Node {
    /// Reads the node for a type of Rust's own, and names that type in plain words.
    fn read_as<'de, V: Visitor<'de>>(self, kind: &str, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_any(visitor).map_err(|problem| match problem {
            Problem { is_mismatch: true, offset: None, .. } => Problem::mismatch(kind),
            other => other,
        })
    }

    /// Templates put quotes around numbers.
    fn unquoted(mut self) -> Self {
        if let Value::Typed(text) = &self.value
            && let Some(number) = whole_number(text)
        {
            self.value = Value::Integer(number);
        }
        self
    }

    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Problem> {
        let offset = self.offset;
        seed.deserialize(self).map_err(|problem| problem.at(offset))
    }
}

macro_rules! kinds {
    ($prepare:path: $($($method:ident)+ => $kind:literal,)+) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            $prepare(self).read_as($kind, visitor)
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Node {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(value),
            Value::Integer(value) => match (u64::try_from(value), i64::try_from(value)) {
                (Ok(value), _) => visitor.visit_u64(value),
                (_, Ok(value)) => visitor.visit_i64(value),
                _ => Err(Problem::mismatch("a smaller number")),
            },
            Value::Float(value) => visitor.visit_f64(value),
            Value::Text(text) | Value::Typed(text) => visitor.visit_string(text),
            Value::List(items) => {
                let mut items = Items(items.into_iter());
                let value = visitor.visit_seq(&mut items)?;
                (items.0.len() == 0).then_some(value).ok_or(Problem::mismatch("a shorter list"))
            }
            Value::Table(entries) => visitor.visit_map(Entries::new(entries)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Problem> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        match self.value {
            Value::Text(word) => visitor.visit_enum(word.into_deserializer()),
            Value::Typed(word) => visitor.visit_enum(normal_word(&word).into_deserializer()),
            Value::Table(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries::new(entries)))
            }
            _ => Err(Problem::mismatch("a word")),
        }
    }

    kinds! { Self::unquoted:
        deserialize_u8 => "a whole number from 0 to 255",
        deserialize_u16 => "a whole number from 0 to 65535",
        deserialize_u32 => "a whole number from 0 to 4294967295",
        deserialize_u64 => "a whole number that is not negative",
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 => "a whole number",
    }

    kinds! { std::convert::identity:
        deserialize_f32 deserialize_f64 => "a number",
        deserialize_bool => "true or false",
        deserialize_string => "text in quotes",
        deserialize_seq => "a list",
        deserialize_map => "a table of keys and values",
    }

    // The types that ask for these say in their own words what they expect.
    forward_to_deserialize_any! {
        i128 u128 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items(std::vec::IntoIter<Node>);

impl<'de> SeqAccess<'de> for Items {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }
}

struct Entries {
    rest: std::vec::IntoIter<Entry>,
    /// The entry whose key has been read, and whose value has not.
    current: Option<Entry>,
}

impl Entries {
    fn new(entries: Vec<Entry>) -> Self {
        Self { rest: entries.into_iter(), current: None }
    }
}

impl<'de> MapAccess<'de> for Entries {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        self.current = self.rest.next();
        let key = |entry: &Entry| Node {
            offset: entry.key_offset,
            value: Value::Text(entry.key.clone()),
        };
        self.current.as_ref().map(|entry| key(entry).read(seed)).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Problem> {
        let Some(Entry { key, node, .. }) = self.current.take() else {
            return Err(Problem::custom("a value has no key"));
        };
        node.read(seed).map_err(|problem| Problem { key: problem.key.or(Some(key)), ..problem })
    }
}
