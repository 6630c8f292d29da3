//! A reply that is not streamed.

use bytes::Bytes;

use super::{failure::Failure, outline::Outline, usage::Usage};
use crate::json::Object;

/// An engine's whole reply, and all that one pass over it has shown.
pub struct Reply {
    /// Its text.
    pub bytes: Bytes,
    /// Its members, if it is an object. SGLang's reply to a batch is a list.
    pub object: Option<Object>,
    /// The failure that it reports, whatever its status was.
    pub failure: Option<Failure>,
    /// Its counts of tokens.
    pub usage: Usage,
    pub(super) has_handoff: bool,
}

impl Reply {
    /// Reads it once, without a copy.
    pub fn read(bytes: Bytes) -> Self {
        let mut outline = Outline::default();
        let object =
            Object::index(&bytes, |scanner, key| outline.read(scanner, key).map(|()| true)).ok();
        if object.is_none() {
            outline = Outline::default();
            outline.usage.read(&bytes);
        }
        let Outline { usage, has_handoff, .. } = outline;
        Self { failure: Failure::of(&outline), usage, has_handoff, object, bytes }
    }
}
