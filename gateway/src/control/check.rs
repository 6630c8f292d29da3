//! One health check: whether a worker is up, what it serves, and whether it has a shim.

use std::{collections::HashSet, io::ErrorKind, sync::Arc};

use bytes::Bytes;
use http::{Response, StatusCode};
use kvgate_http::{Client, ClientError};
use kvgate_protocol::{prometheus::Scrape, shim::INCARNATION_HEADER};
use kvgate_scheduler::{CheckResult, Role};
use serde::{Deserialize, de::IgnoredAny};
use tokio::time::{Instant, timeout_at};

use crate::{
    config::Config,
    engines::{Engine, engine_ids},
    upstream::{
        Build, Credentials, Links, ListedModel, ShimError, ShimLink, Worker, WorkerInfo, is_refusal,
    },
};

/// vLLM has a series of this gauge for each data-parallel rank.
const VLLM_RANK_METRIC: &str = "vllm:num_requests_running";
const RANKS_MAX: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub(super) enum CheckError {
    #[error("it {0}")]
    Unreachable(#[from] ClientError),
    #[error("its {0} answered {1}")]
    Status(&'static str, StatusCode),
    #[error("it is a shim, and {0}")]
    Shim(#[from] ShimError),
    #[error("its bootstrap server, on port {0}, names no engine")]
    Bootstrap(u16),
    #[error("it refuses this gateway: see --api-key and --cluster-cert")]
    Unauthorized,
    #[error("it did not answer within --health-check-timeout-secs")]
    Timeout,
}

impl CheckError {
    /// `None` if the fault is the gateway's own. With `has_served`, the worker has answered requests
    /// during the check.
    pub(super) fn result(&self, has_served: bool) -> Option<CheckResult> {
        use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let silent = if has_served { CheckResult::Busy } else { CheckResult::Missed };
        Some(match self {
            Self::Unreachable(error) if error.is_local() => return None,
            Self::Unreachable(ClientError::Connect(error)) => match error.kind() {
                TimedOut | HostUnreachable | NetworkUnreachable => silent,
                _ => CheckResult::Refused,
            },
            Self::Timeout => silent,
            // An engine that is shutting down in order answers 503, and its shim 502.
            Self::Status(_, status) if matches!(status.as_u16(), 500 | 504) => CheckResult::Missed,
            Self::Unreachable(_) => CheckResult::Missed,
            _ => CheckResult::Declined,
        })
    }
}

pub(super) struct Check<'a> {
    pub(super) worker: &'a Worker,
    pub(super) config: &'a Config,
    pub(super) links: &'a Links,
    /// Whether another engine may have come up at this address since the last good check.
    pub(super) may_be_new: bool,
    /// Whether that is likely, because it has been down.
    pub(super) was_gone: bool,
    /// A client's key that the worker has accepted.
    pub(super) borrowed_key: Option<Credentials>,
}

/// What a worker has said about its models.
enum Listing {
    /// Empty if it has no such page.
    Models(Arc<[ListedModel]>),
    /// It wants a key that only clients have.
    Locked,
    Failed,
}

/// Whether a later request may well get another answer.
pub(super) fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

impl Check<'_> {
    pub(super) async fn get(&self, path: &'static str) -> Result<Response<Bytes>, ClientError> {
        match (&self.config.keys.engine, &self.borrowed_key) {
            (None, Some(borrowed)) => borrowed.get(&self.worker.client, path).await,
            (key, _) => self.worker.client.get_with(path, key.as_ref()).await,
        }
    }

    pub(super) async fn run(&self) -> Result<WorkerInfo, CheckError> {
        let client = &self.worker.client;
        let mut info = self.worker.info.read().clone();
        let health = self.health().await?;
        info.shim = match (health.headers().get(INCARNATION_HEADER), info.shim) {
            (None, _) => None,
            (Some(incarnation), Some(known)) if known.incarnation == *incarnation => Some(known),
            (Some(_), _) => Some(Arc::new(ShimLink::connect(client, self.links).await?)),
        };
        self.identify(&mut info).await?;

        // An engine that restarts comes back with a new id, so this is asked at each check.
        if self.worker.role() == Role::Prefill && self.worker.dialect.traits().needs_engine_id {
            let port = self.worker.bootstrap_port();
            let bootstrap =
                Client::new(client.origin().with_port(port), self.config.health_timeout);
            let ids = match bootstrap.get("/query").await {
                Err(error) if error.is_local() => return Err(error.into()),
                reply => reply.ok().and_then(|reply| engine_ids(reply.body())),
            };
            info.engine_ids =
                ids.filter(|ids| !ids.is_empty()).ok_or(CheckError::Bootstrap(port))?;
            info.ranks = Some(info.engine_ids.len().min(RANKS_MAX) as u32);
        } else if self.config.scheduler.ranks == 1 {
            info.ranks = None;
        } else if self.may_be_new || info.ranks.is_none() {
            info.ranks = self.ranks(info.shim.is_some()).await;
        }
        Ok(info)
    }

    /// SGLang's `/health` generates a token, and takes a second or more. Its `/ready` does not.
    async fn health(&self) -> Result<Response<Bytes>, CheckError> {
        let is_sglang = self.worker.dialect.traits().engine == Engine::Sglang;
        let mut path = if is_sglang { "/ready" } else { "/health" };
        let mut reply = self.get(path).await?;
        // Older releases of SGLang have no `/ready`.
        if is_sglang && reply.status() == StatusCode::NOT_FOUND {
            path = "/health";
            reply = self.get(path).await?;
        }
        match reply.status() {
            status if status.is_success() => Ok(reply),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(CheckError::Unauthorized),
            status => Err(CheckError::Status(path, status)),
        }
    }

    /// Finds out what the worker serves, and with which release and weights.
    async fn identify(&self, info: &mut WorkerInfo) -> Result<(), CheckError> {
        let deadline = Instant::now() + self.config.health_timeout / 2;
        let listing = self.models(deadline).await?;
        let is_locked = matches!(listing, Listing::Locked);
        if self.was_gone || is_locked {
            info.models = Arc::default();
            info.build = Build::default();
        }
        info.is_locked = is_locked;
        info.awaits_models = matches!(listing, Listing::Failed) && info.models.is_empty();
        if let Listing::Models(models) = listing
            && !models.is_empty()
        {
            info.models = models;
        }
        if is_locked || info.awaits_models || self.worker.given_revision().is_some() {
            return Ok(());
        }
        match self.worker.is_sglang_by(&info.models) {
            true => self.read_sglang_build(&mut info.build, deadline).await,
            false => self.read_vllm_build(&mut info.build, &info.models, deadline).await,
        }
        // A regular worker has no partner that its build could differ from.
        info.awaits_models = !info.build.is_known() && self.worker.role() != Role::Regular;
        Ok(())
    }

    async fn models(&self, deadline: Instant) -> Result<Listing, CheckError> {
        #[derive(Deserialize)]
        struct List {
            data: Vec<ListedModel>,
        }
        let Ok(Ok(reply)) = timeout_at(deadline, self.get("/v1/models")).await else {
            return Ok(Listing::Failed);
        };
        if is_transient(reply.status()) {
            return Ok(Listing::Failed);
        }
        let has_key = self.config.keys.engine.is_some();
        let wants_certificate = || reply.body().windows(14).any(|word| word == b"no_certificate");
        if reply.status() == StatusCode::UNAUTHORIZED && (has_key || wants_certificate()) {
            return Err(CheckError::Unauthorized);
        }
        if is_refusal(reply.status()) && !has_key {
            self.worker.borrowed_key.on_check_refused(self.borrowed_key.is_some());
            return Ok(Listing::Locked);
        }
        let list = serde_json::from_slice::<List>(reply.body());
        Ok(Listing::Models(list.map(|list| list.data.into()).unwrap_or_default()))
    }

    /// An engine refuses a rank that it lacks, and prefill and decode often have different numbers.
    async fn ranks(&self, has_shim: bool) -> Option<u32> {
        #[derive(Deserialize)]
        struct ServerInfo {
            #[serde(default)]
            internal_states: Vec<IgnoredAny>,
            #[serde(default)]
            dp_size: usize,
        }
        let ranks = match self.worker.dialect.traits().engine {
            Engine::Sglang => {
                let info: ServerInfo =
                    serde_json::from_slice(self.get("/server_info").await.ok()?.body()).ok()?;
                info.internal_states.len().max(info.dp_size)
            }
            Engine::Vllm => {
                let page =
                    self.get(if has_shim { "/engine/metrics" } else { "/metrics" }).await.ok()?;
                let scrape = Scrape::of(page.body(), &[VLLM_RANK_METRIC]);
                let engines = scrape.samples(VLLM_RANK_METRIC).map(|sample| sample.label("engine"));
                engines.collect::<HashSet<_>>().len()
            }
        };
        (ranks > 0).then_some(ranks.min(RANKS_MAX) as u32)
    }
}
