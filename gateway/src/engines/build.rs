//! What an engine reports of its release and its weights.

use std::fmt;

use serde_json::Value;

/// Bounds what a worker can make the gateway store and log.
const FIELD_CHARS_MAX: usize = 1024;

/// Workers that were given no revision are paired only if this is equal. A field is `None` until its
/// page has been read, and empty if the engine does not report it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Build {
    pub(crate) version: Option<String>,
    pub(crate) weight_version: Option<String>,
    /// The directory or the repository of its weights.
    pub(crate) model_path: Option<String>,
    /// The branch or the commit in that repository.
    pub(crate) model_revision: Option<String>,
}

impl Build {
    pub(crate) fn is_known(&self) -> bool {
        self.version.is_some() && self.weight_version.is_some()
    }
}

/// This text stands in for a revision, so builds that may be paired must give the same text.
impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // vLLM has this version too until it is given one, but shows that only in its development mode.
        let weight_version = self.weight_version.as_deref().filter(|&version| version != "default");
        let fields = [
            ("version", self.version.as_deref()),
            ("weight_version", weight_version),
            ("model_path", self.model_path.as_deref().map(|path| path.trim_end_matches('/'))),
            ("model_revision", self.model_revision.as_deref()),
        ];
        let reported = fields.into_iter().filter_map(|(name, value)| {
            value.filter(|value| !value.is_empty()).map(|value| format!("{name}={value}"))
        });
        f.write_str(&Vec::from_iter(reported).join(" "))
    }
}

/// Reads the member `name` of a page as a field of a [`Build`].
pub(super) fn field(page: &Value, name: &str) -> Option<String> {
    Some(match &page[name] {
        Value::String(text) => text.chars().take(FIELD_CHARS_MAX).collect(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    })
}
