//! One health check: whether a worker is up, what it serves, and whether it has a shim.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use kvgate_protocol::{
    Key,
    dialect::engine_ids,
    http::{Client, ClientError},
    shim::INCARNATION_HEADER,
};
use kvgate_scheduler::{CheckResult, Role};
use serde::Deserialize;
use tokio::time::timeout;

use crate::{
    config::Config,
    upstream::{Links, ListedModel, ShimError, ShimLink, Worker, WorkerInfo},
};

pub(super) const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(super) enum CheckError {
    #[error("it {0}")]
    Unreachable(#[from] ClientError),
    #[error("its /health answered {0}")]
    Status(StatusCode),
    #[error("it is a shim, and {0}")]
    Shim(#[from] ShimError),
    #[error("its bootstrap server, on port {0}, names no engine")]
    Bootstrap(u16),
    #[error("it refuses this gateway: see --api-key and --cluster-cert")]
    Unauthorized,
    #[error("it did not answer in time")]
    Timeout,
}

impl CheckError {
    pub(super) fn result(&self) -> CheckResult {
        match self {
            Self::Unreachable(ClientError::Connect(_)) => CheckResult::Refused,
            _ => CheckResult::Missed,
        }
    }
}

pub(super) async fn check(
    worker: &Worker,
    config: &Config,
    links: &Links,
) -> Result<WorkerInfo, CheckError> {
    timeout(CHECK_TIMEOUT, ask(worker, config, links)).await.unwrap_or(Err(CheckError::Timeout))
}

async fn ask(worker: &Worker, config: &Config, links: &Links) -> Result<WorkerInfo, CheckError> {
    let client = &worker.client;
    let health = client.get("/health").await?;
    if !health.status().is_success() {
        return Err(CheckError::Status(health.status()));
    }
    let mut info = worker.info.read().clone();
    info.shim = match (health.headers().get(INCARNATION_HEADER), info.shim) {
        (None, _) => None,
        (Some(incarnation), Some(known)) if known.incarnation == *incarnation => Some(known),
        (Some(_), _) => Some(Arc::new(ShimLink::connect(client, links).await?)),
    };
    info.models = list_models(client, config.keys.engine.as_ref()).await?.unwrap_or(info.models);

    // An engine that restarts comes back with a new id, so this too is asked at each check.
    if worker.role() == Role::Prefill && config.dialect.traits().needs_engine_id {
        let port = worker.bootstrap_port();
        let reply = Client::new(client.origin().with_port(port), CHECK_TIMEOUT).get("/query").await;
        let ids = reply.ok().and_then(|reply| engine_ids(reply.body()));
        info.engine_ids = ids.filter(|ids| !ids.is_empty()).ok_or(CheckError::Bootstrap(port))?;
    }
    Ok(info)
}

/// `None` if the worker will not tell, as when it wants a key that only clients have.
async fn list_models(
    client: &Client,
    key: Option<&Key>,
) -> Result<Option<Arc<[ListedModel]>>, CheckError> {
    #[derive(Deserialize)]
    struct List {
        data: Vec<ListedModel>,
    }
    let Ok(reply) = client.get_with("/v1/models", key).await else { return Ok(None) };
    let wants_certificate = || reply.body().windows(14).any(|word| word == b"no_certificate");
    if reply.status() == StatusCode::UNAUTHORIZED && (key.is_some() || wants_certificate()) {
        return Err(CheckError::Unauthorized);
    }
    Ok(serde_json::from_slice::<List>(reply.body()).ok().map(|list| list.data.into()))
}
