//! The part of a health check that reads an engine's [`Build`]. Weights can change while an engine
//! runs, so it is read at every check. A page that fails leaves what is known as it is.

use http::StatusCode;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::check::{Check, is_transient};
use crate::upstream::{Build, ListedModel};

/// Keeps what a worker can make the gateway store and log small.
const FIELD_CHARS_MAX: usize = 1024;

impl Check<'_> {
    /// vLLM has `/weight_info` only in its development mode.
    pub(super) async fn read_vllm_build(
        &self,
        build: &mut Build,
        models: &[ListedModel],
        deadline: Instant,
    ) {
        let base = models.iter().find(|model| model.parent.is_none());
        build.model_path = base.and_then(|model| model.root.clone());
        if let Some(page) = self.page(&["/version"], deadline).await {
            build.version = Some(field(&page, "version"));
        }
        // An engine without the page would log a 404 at every check.
        if (self.may_be_new || build.weight_version.as_deref() != Some(""))
            && let Some(page) = self.page(&["/weight_info"], deadline).await
        {
            build.weight_version = Some(field(&page, "weight_version"));
        }
    }

    /// Only `/model_info` follows an update of the weights. Older releases have the second paths.
    pub(super) async fn read_sglang_build(&self, build: &mut Build, deadline: Instant) {
        if let Some(page) = self.page(&["/model_info", "/get_model_info"], deadline).await {
            build.weight_version = Some(field(&page, "weight_version"));
            build.model_path = Some(field(&page, "model_path"));
        }
        if let Some(page) = self.page(&["/server_info", "/get_server_info"], deadline).await {
            build.version = Some(field(&page, "version"));
            build.model_revision = Some(field(&page, "revision"));
        }
    }

    /// The first of these pages that exists, or `null` if none does. `None` if the worker has failed.
    async fn page(&self, paths: &[&'static str], deadline: Instant) -> Option<Value> {
        for path in paths {
            let reply = timeout_at(deadline, self.get(path)).await.ok()?.ok()?;
            match reply.status() {
                StatusCode::NOT_IMPLEMENTED => {}
                status if is_transient(status) => return None,
                status if status.is_success() => {
                    return Some(serde_json::from_slice(reply.body()).unwrap_or_default());
                }
                _ => {}
            }
        }
        Some(Value::Null)
    }
}

fn field(page: &Value, name: &str) -> String {
    match &page[name] {
        Value::String(text) => text.chars().take(FIELD_CHARS_MAX).collect(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}
