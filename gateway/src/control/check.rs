//! One health check: whether a worker is up, what it serves, and whether it has a shim.

use std::{io::ErrorKind, ops::Range, sync::Arc};

use bytes::Bytes;
use http::{Response, StatusCode};
use kvgate_http::{Client, ClientError};
use kvgate_protocol::shim::INCARNATION_HEADER;
use kvgate_scheduler::{CheckResult, PolicyKind, Role};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::{
    config::Config,
    engines::{Build, COLLECTOR_PATH, ListedModel, Page, collector_in},
    upstream::{Links, ShimError, ShimLink, Worker, WorkerInfo, is_refusal},
};

const RANKS_MAX: usize = 1024;
const MODELS_PATH: &str = "/v1/models";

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
    /// Whether it has been down since then, which makes a new engine likely.
    pub(super) was_gone: bool,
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
fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

impl Check<'_> {
    async fn get(&self, path: &'static str) -> Result<Response<Bytes>, ClientError> {
        self.worker.pages(self.config).get(Page::At(path)).await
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
        let given = self.worker.given_revision();
        info.revision = given.map_or_else(|| info.build.to_string().into(), Arc::from);
        if self.worker.role() == Role::Prefill && self.worker.dialect.capabilities().has_collector {
            self.find_collector(&mut info).await;
        }

        self.find_ranks(&mut info).await;

        // An engine that restarts comes back with a new id, so this is asked at each check.
        if self.worker.role() == Role::Prefill
            && let Some((path, engine_ids)) = self.worker.dialect.capabilities().engine_ids
        {
            let port = self.worker.bootstrap_port();
            let ids = match self.bootstrap().get(path).await {
                Err(error) if error.is_local() => return Err(error.into()),
                reply => reply.ok().and_then(|reply| engine_ids(reply.body())),
            };
            info.engine_ids =
                ids.filter(|ids| !ids.is_empty()).ok_or(CheckError::Bootstrap(port))?;
            info.ranks = Some(info.engine_ids.len().min(RANKS_MAX) as u32);
        }
        Ok(info)
    }

    fn bootstrap(&self) -> Client {
        let origin = self.worker.client.origin().with_port(self.worker.bootstrap_port());
        Client::new(origin, self.config.health_timeout)
    }

    /// A tap has a new port after each start, and a restart can fall between two checks. Serving
    /// needs no tap, so a bootstrap server that does not answer fails no check.
    async fn find_collector(&self, info: &mut WorkerInfo) {
        let deadline = Instant::now() + self.config.health_timeout / 4;
        if let Ok(Ok(page)) = timeout_at(deadline, self.bootstrap().get(COLLECTOR_PATH)).await {
            info.collector = collector_in(page.body());
        }
    }

    async fn health(&self) -> Result<Response<Bytes>, CheckError> {
        let mut error = CheckError::Timeout;
        for &path in self.worker.engine().health_paths {
            let reply = self.get(path).await?;
            match reply.status() {
                status if status.is_success() => return Ok(reply),
                status if is_refusal(status) => return Err(CheckError::Unauthorized),
                status @ StatusCode::NOT_FOUND => error = CheckError::Status(path, status),
                status => return Err(CheckError::Status(path, status)),
            }
        }
        Err(error)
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
        // Weights can change while an engine runs. A page that fails leaves what is known as it is.
        for page in self.worker.engine_by(&info.models).build_pages {
            if (self.may_be_new || !(page.is_missing)(&info.build))
                && let Some(json) = self.first_page(page.paths, deadline).await
            {
                (page.read)(&json, &info.models, &mut info.build);
            }
        }
        // A regular worker has no partner that its build could differ from.
        info.awaits_models = !info.build.is_known() && self.worker.role() != Role::Regular;
        Ok(())
    }

    /// The first of these pages that exists, or `null` if none does. `None` if the worker has failed.
    async fn first_page(&self, paths: &[&'static str], deadline: Instant) -> Option<Value> {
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

    async fn models(&self, deadline: Instant) -> Result<Listing, CheckError> {
        #[derive(Deserialize)]
        struct List {
            data: Vec<ListedModel>,
        }
        let had_borrowed_key = self.worker.borrowed_key.get().is_some();
        let Ok(Ok(reply)) = timeout_at(deadline, self.get(MODELS_PATH)).await else {
            return Ok(Listing::Failed);
        };
        // llm-d's sidecar answers `/health` itself, so only this shows that its engine is gone.
        if matches!(reply.status(), StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE) {
            return Err(CheckError::Status(MODELS_PATH, reply.status()));
        }
        if is_transient(reply.status()) {
            return Ok(Listing::Failed);
        }
        let has_key = self.config.keys.engine.is_some();
        let wants_certificate = || memchr::memmem::find(reply.body(), b"no_certificate").is_some();
        if reply.status() == StatusCode::UNAUTHORIZED && (has_key || wants_certificate()) {
            return Err(CheckError::Unauthorized);
        }
        if is_refusal(reply.status()) && !has_key {
            self.worker.borrowed_key.on_check_refused(had_borrowed_key);
            return Ok(Listing::Locked);
        }
        let list = serde_json::from_slice::<List>(reply.body());
        let mut models = list.map(|list| list.data).unwrap_or_default();
        models.sort_by_cached_key(|model| model.parent.is_some().then(|| model.id.clone()));
        Ok(Listing::Models(models.into()))
    }

    /// An engine refuses a rank that it lacks, and prefill and decode often have different numbers.
    async fn find_ranks(&self, info: &mut WorkerInfo) {
        let scheduler = &self.config.scheduler;
        let picks_ranks = scheduler.ranks > 1;
        let follows_events = scheduler.routing.policy(self.worker.role()) == PolicyKind::KvAware;
        if !picks_ranks {
            info.ranks = None;
        }
        let is_known = if picks_ranks { info.ranks.is_some() } else { info.first_rank.is_some() };
        if !picks_ranks && !follows_events {
            info.first_rank = None;
        } else if self.may_be_new || !is_known {
            let ranks = self.ranks(info).await;
            info.first_rank = ranks.as_ref().map(|ranks| ranks.start);
            info.ranks = ranks.filter(|_| picks_ranks).map(|it| it.len().min(RANKS_MAX) as u32);
        }
    }

    async fn ranks(&self, info: &WorkerInfo) -> Option<Range<u32>> {
        let (page, read) = self.worker.engine_by(&info.models).ranks;
        let mut pages = self.worker.pages(self.config);
        pages.has_shim = info.shim.is_some();
        Some(read(pages.get(page).await.ok()?.body())).filter(|ranks| !ranks.is_empty())
    }
}
