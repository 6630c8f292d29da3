//! Moves what a request names at an engine into its tenant's namespace. The engines know no tenants:
//! to them, whoever gives a cache salt or an id is its owner.

use std::{collections::BTreeMap, sync::LazyLock};

use bytes::Bytes;
use memchr::memmem::Finder;

use super::{
    namespace::Namespace,
    view::{ClientRequest, Route},
};
use crate::{
    ApiError,
    json::{self, Edit, Object},
};

/// A short name becomes a longer one, so this bounds how much a body can grow.
const NAMES_MAX: usize = 16_384;
/// The members in which vLLM looks for content parts: those of chats, responses, tokens and scores.
const MEDIA_HOLDERS: [&str; 11] = [
    "messages",
    "input",
    "content_parts",
    "query",
    "queries",
    "documents",
    "items",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
];
/// The members whose items are content parts.
const PART_LISTS: [&str; 3] = ["content", "output", "content_parts"];
/// A batch holds chats, a chat holds messages, and a message may hold a tool's result that has parts.
const MEDIA_DEPTH_MAX: usize = 8;

/// The namespaces of one tenant.
#[derive(Clone, Copy)]
pub struct Isolation {
    /// For the ids of its responses, requests and media.
    pub ids: Namespace,
    /// For its cache salts. `None` if all tenants share the prefix cache.
    pub cache: Option<Namespace>,
}

impl Isolation {
    /// The request as the engines are to get it.
    pub fn apply(&self, request: ClientRequest) -> Result<ClientRequest, ApiError> {
        let ClientRequest { route, body } = &request;
        let mut renamer = Renamer { body, ids: &self.ids, names_left: NAMES_MAX };
        let mut edits = Vec::new();
        if let Some(cache) = self.cache.filter(|_| *route != Route::Tokenizer) {
            edits.push(renamer.cache_salt(&cache)?);
        }
        edits.extend(renamer.rid()?);
        if *route == Route::Responses {
            edits.extend(renamer.response_id()?);
        }
        if *route == Route::VllmGenerate {
            edits.extend(renamer.media_hashes()?);
        }
        if may_have_uuid(body.bytes()) {
            edits.extend(renamer.media_in_members(body, &MEDIA_HOLDERS, MEDIA_DEPTH_MAX)?);
        }
        if edits.is_empty() {
            return Ok(request);
        }
        Ok(ClientRequest { route: *route, body: Object::parse(body.splice(&edits).into_bytes())? })
    }
}

struct Renamer<'a> {
    body: &'a Object,
    ids: &'a Namespace,
    names_left: usize,
}

impl Renamer<'_> {
    /// The client's own salt divides its tenant's cache further.
    fn cache_salt(&mut self, cache: &Namespace) -> Result<Edit<'static>, ApiError> {
        let salt = |own: &str| format!("{:032x}", cache.hash("salt", own.as_bytes()));
        let own = self.body.get("cache_salt").unwrap_or(br#""""#);
        Ok(Edit::Set("cache_salt", self.each_string("cache_salt", own, salt)?))
    }

    /// When a client leaves, SGLang aborts every request whose id begins with that client's `rid`.
    fn rid(&mut self) -> Result<Option<Edit<'static>>, ApiError> {
        let Some(own) = self.body.get("rid") else { return Ok(None) };
        let prefix = self.ids.hash("rid", b"");
        let rid = self.each_string("rid", own, |own| format!("{prefix:032x}-{own}"))?;
        Ok(Some(Edit::Set("rid", rid)))
    }

    /// An engine stores a response under its `request_id`, in place of any that had that id.
    fn response_id(&self) -> Result<Option<Edit<'static>>, ApiError> {
        let Some(json) = self.body.get("request_id") else { return Ok(None) };
        let id = self.ids.chosen_response_id(&string("request_id", json)?);
        Ok(Some(Edit::Set("request_id", quoted(&id))))
    }

    /// vLLM caches an image, a sound or a video under the id that its client gives, whatever the
    /// salt. A later request with that id gets the cached one, and need not even send its own.
    fn media_id(&mut self, own: &[u8]) -> Result<String, ApiError> {
        self.count(1)?;
        Ok(format!("{:032x}", self.ids.hash("media", own)))
    }

    /// On `/inference/v1/generate`, the ids of media may be in `features`, by modality.
    fn media_hashes(&mut self) -> Result<Option<Edit<'static>>, ApiError> {
        let Some(features) = self.body.child("features")? else { return Ok(None) };
        let Some(hashes) = features.get("mm_hashes") else { return Ok(None) };
        let mut hashes: BTreeMap<String, Vec<String>> = serde_json::from_slice(hashes)
            .map_err(|_| ApiError::invalid("mm_hashes: expected lists of strings"))?;
        for hash in hashes.values_mut().flatten() {
            *hash = self.media_id(hash.as_bytes())?;
        }
        let hashes = Edit::Set("mm_hashes", serde_json::json!(hashes).to_string().into());
        Ok(Some(Edit::Set("features", features.splice(&[hashes]).into_bytes())))
    }

    fn media_in_members(
        &mut self,
        object: &Object,
        names: &[&'static str],
        depth: usize,
    ) -> Result<Vec<Edit<'static>>, ApiError> {
        let mut edits = Vec::new();
        for &name in names {
            let Some(value) = object.get(name) else { continue };
            let renamed = self.media_in(value, PART_LISTS.contains(&name), depth)?;
            edits.extend(renamed.map(|value| Edit::Set(name, value)));
        }
        Ok(edits)
    }

    /// `json` with a new `uuid` in each content part that has one. `None` if none has.
    fn media_in(
        &mut self,
        json: &[u8],
        is_part: bool,
        depth: usize,
    ) -> Result<Option<Bytes>, ApiError> {
        let whole = self.body.bytes();
        match json.first() {
            _ if depth == 0 || !may_have_uuid(json) => Ok(None),
            Some(b'[') => {
                let malformed = || ApiError::invalid("a list of messages or parts is not JSON");
                let mut items = Vec::new();
                let mut has_changed = false;
                for item in json::items(json).ok_or_else(malformed)? {
                    let renamed = self.media_in(item, is_part, depth - 1)?;
                    has_changed |= renamed.is_some();
                    items.push(renamed.unwrap_or_else(|| whole.slice_ref(item)));
                }
                Ok(has_changed.then(|| json::list(items).into()))
            }
            Some(b'{') => {
                let object = Object::parse(whole.slice_ref(json))?;
                let mut edits = self.media_in_members(&object, &PART_LISTS, depth - 1)?;
                if let Some(own) = object.get("uuid").filter(|_| is_part) {
                    edits.push(Edit::Set("uuid", quoted(&self.media_id(own)?)));
                }
                Ok((!edits.is_empty()).then(|| object.splice(&edits).into_bytes()))
            }
            _ => Ok(None),
        }
    }

    /// Renames a string, or each of a list of them, which SGLang takes for a batch.
    fn each_string(
        &mut self,
        member: &str,
        json: &[u8],
        rename: impl Fn(&str) -> String,
    ) -> Result<Bytes, ApiError> {
        let renamed = |json| Ok(quoted(&rename(&string(member, json)?)));
        let items = json.starts_with(b"[").then(|| json::items(json)).flatten();
        let Some(items) = items.filter(|items| !items.is_empty()) else { return renamed(json) };
        self.count(items.len())?;
        let items = items.into_iter().map(renamed).collect::<Result<Vec<_>, ApiError>>()?;
        Ok(json::list(items).into())
    }

    fn count(&mut self, names: usize) -> Result<(), ApiError> {
        let too_many = || ApiError::invalid(format!("there are over {NAMES_MAX} salts and ids"));
        self.names_left = self.names_left.checked_sub(names).ok_or_else(too_many)?;
        Ok(())
    }
}

/// A quick search, so that most prompts are not parsed again. The key's letters may be escaped.
fn may_have_uuid(json: &[u8]) -> bool {
    static FINDERS: LazyLock<[Finder<'_>; 3]> =
        LazyLock::new(|| [r#""uuid""#, r"\u006", r"\u007"].map(Finder::new));
    FINDERS.iter().any(|finder| finder.find(json).is_some())
}

fn string(member: &str, json: &[u8]) -> Result<String, ApiError> {
    serde_json::from_slice(json)
        .map_err(|_| ApiError::invalid(format!("{member}: expected a string")))
}

fn quoted(text: &str) -> Bytes {
    serde_json::Value::from(text).to_string().into()
}
