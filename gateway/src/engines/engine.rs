//! What the gateway must know of a kind of engine, whichever connector it runs.

use std::ops::Range;

use kvgate_protocol::{ApiError, ClientRequest, Route, Samples};
use serde_json::Value;

use super::{build::Build, load::EngineMetrics};

type RankNumbers = Range<u32>;

/// A kind of engine: its pages, and the ways in which it differs from others.
pub(crate) struct Engine {
    /// What it puts in `owned_by` on `/v1/models`.
    pub(crate) owner: &'static str,
    /// How it serves a request when prefill and decode are split, or why it cannot.
    pub(crate) plan: fn(&ClientRequest) -> Result<Plan, ApiError>,
    /// Its health check is the first of these that it has.
    pub(crate) health_paths: &'static [&'static str],
    pub(crate) build_pages: &'static [BuildPage],
    /// The page that shows its data-parallel ranks, and how to read their numbers in the whole
    /// deployment. A request names a rank by its index in that range.
    pub(crate) ranks: (Page, fn(&[u8]) -> RankNumbers),
    /// Reads its load and the size of its cache from its page of metrics.
    pub(crate) read_metrics: fn(&[u8]) -> EngineMetrics,
    pub(crate) admin_path: fn(AdminCall) -> &'static str,
    /// A name besides its own under which it serves an adapter of a base model.
    pub(crate) adapter_alias: fn(base: &str, adapter: &str) -> Option<String>,
    /// Whether it answers with its own model whichever is named.
    pub(crate) ignores_model_name: bool,
    /// Whether it ignores `cache_salt` on a pooling route with this path.
    pub(crate) ignores_salt: fn(&str) -> bool,
    /// The routes on which a stream can be asked for its token ids.
    pub(crate) token_id_routes: &'static [Route],
    /// Its count of aborted requests, if it calls an aborted response `completed`.
    pub(crate) hidden_aborts: Option<&'static Counter>,
    /// Whether its open requests never end once it has closed its port.
    pub(crate) hangs_when_closed: bool,
}

/// How a request is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// By a prefill and a decode worker.
    HandOff,
    /// One set of blocks cannot serve it, so decode computes the prompt itself.
    DecodeAlone,
    /// As one request for each sample, whose replies are merged.
    Split(Samples),
}

#[derive(Clone, Copy)]
pub(crate) enum Page {
    /// Its metrics, which a shim has under another path.
    Metrics,
    At(&'static str),
}

/// A JSON page with a part of the [`Build`].
pub(crate) struct BuildPage {
    /// The first of these that exists.
    pub(crate) paths: &'static [&'static str],
    /// Whether an engine that has shown this build is known to lack the page.
    pub(crate) is_missing: fn(&Build) -> bool,
    /// Fills the build in from the page, which is `null` if the engine has none of `paths`.
    pub(crate) read: fn(&Value, &[ListedModel], &mut Build),
}

/// An entry of `/v1/models`.
#[derive(Clone, PartialEq, Eq, Hash, serde::Deserialize)]
pub(crate) struct ListedModel {
    pub(crate) id: String,
    /// The base model, if this is a LoRA adapter.
    pub(crate) parent: Option<String>,
    pub(crate) owned_by: Option<String>,
    /// vLLM puts the path of the weights here.
    pub(crate) root: Option<String>,
}

/// What an operator can ask of all engines at once.
#[derive(Clone, Copy, strum::EnumIter)]
pub(crate) enum AdminCall {
    ResetCache,
    LoadAdapter,
    UnloadAdapter,
    StartProfile,
    StopProfile,
}

/// One of an engine's counters.
pub(crate) struct Counter {
    /// The name without a suffix. `_total` has the value, and `_created` tells one start of the
    /// engine from another.
    pub(crate) name: &'static str,
    /// The label and the value of the series that count, if not all do.
    pub(crate) label: Option<(&'static str, &'static str)>,
    /// The metrics that are read with it.
    pub(crate) others: &'static [&'static str],
    /// A page with only those. vLLM takes far longer to write all of `/metrics`.
    pub(crate) short_page: &'static str,
}
