//! Where workers are found. The fleet is all that any source names.

mod dns;
mod file;
mod kubernetes;

use std::{path::PathBuf, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use kvgate_protocol::{Leg, http::Origin, stored::FileError};
use serde::Deserialize;
use tokio::{task::JoinSet, time::timeout};

pub use self::kubernetes::Kubernetes;
use crate::Gateway;

/// The source of the workers in the settings.
pub(crate) const NAMED: &str = "flags";
/// The source of those from `POST /workers`.
pub(crate) const ADDED: &str = "api";
/// The gateway starts without a source that takes longer, and is not ready until it has workers.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// A worker, as a source names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    /// Its HTTP server, or its shim's.
    pub url: Origin,
    /// Prefill or decode.
    #[serde(rename = "worker_type")]
    pub role: Leg,
    /// Where SGLang and Mooncake listen for their peers.
    pub bootstrap_port: Option<u16>,
    /// Where it publishes KV events.
    pub kv_events_port: Option<u16>,
    /// Where it replays them.
    pub kv_replay_port: Option<u16>,
}

impl Member {
    /// With the usual ports.
    pub fn new(role: Leg, url: Origin) -> Self {
        Self { url, role, bootstrap_port: None, kv_events_port: None, kv_replay_port: None }
    }

    pub(crate) fn is_same_server(&self, other: &Self) -> bool {
        self.role == other.role && self.url == other.url
    }
}

/// The sources that are followed.
#[derive(Clone, Debug, Default)]
pub struct Discovery {
    /// A TOML file of workers.
    pub file: Option<PathBuf>,
    /// Names, each of whose addresses is a worker like this one.
    pub dns: Vec<Member>,
    /// Pods.
    pub kubernetes: Option<Kubernetes>,
}

/// Why a source has no news.
#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    /// The file is bad.
    #[error(transparent)]
    File(#[from] FileError),
    /// The name has no answer.
    #[error("cannot resolve {0}: {1}")]
    Dns(String, String),
    /// The API server cannot be found, or refuses.
    #[error("Kubernetes: {0}")]
    Kubernetes(String),
}

trait Source: Send {
    /// All its workers: at once the first time, and after that when they may have changed.
    fn next(&mut self) -> BoxFuture<'_, Result<Vec<Member>, DiscoveryError>>;
}

/// Takes each source's first answer, and leaves a task that follows it. Only a mistake in the
/// settings is an error: a name or an API server may well come up later.
pub(crate) async fn start(
    gateway: &Gateway,
    discovery: &Discovery,
    tasks: &mut JoinSet<()>,
) -> Result<(), DiscoveryError> {
    let mut sources: Vec<(String, Box<dyn Source>)> = Vec::new();
    if let Some(path) = &discovery.file {
        sources.push(("file".into(), Box::new(file::WatchedFile::open(path)?)));
    }
    for pattern in &discovery.dns {
        let name = format!("dns {} {}", pattern.role.name(), pattern.url.authority());
        sources.push((name, Box::new(dns::Name::new(pattern.clone()))));
    }
    if let Some(kubernetes) = &discovery.kubernetes {
        for (role, pods) in kubernetes.watch().await? {
            sources.push((format!("kubernetes {}", role.name()), Box::new(pods)));
        }
    }
    let mut followers: Vec<_> = sources
        .into_iter()
        .map(|(name, source)| Follower { gateway: gateway.clone(), name, source, complaint: None })
        .collect();
    join_all(followers.iter_mut().map(|it| timeout(FIRST_ANSWER_TIMEOUT, it.step()))).await;
    for mut follower in followers {
        tasks.spawn(async move {
            loop {
                follower.step().await;
            }
        });
    }
    Ok(())
}

struct Follower {
    gateway: Gateway,
    name: String,
    source: Box<dyn Source>,
    /// The last one logged, so that a lasting fault is logged once.
    complaint: Option<String>,
}

impl Follower {
    async fn step(&mut self) {
        match self.source.next().await {
            Ok(members) => {
                if self.complaint.take().is_some() {
                    tracing::info!(source = self.name, "a source of workers answers again");
                }
                self.gateway.set_members(&self.name, members);
            }
            Err(error) => {
                metrics::counter!("kvgate_discovery_errors_total").increment(1);
                if self.complaint.replace(error.to_string()) != self.complaint {
                    tracing::warn!(source = self.name, "keeping the last known workers: {error}");
                }
            }
        }
    }
}
