//! Workers as the settings name them, and the sources in which more are found.

use std::path::PathBuf;

use kvgate_protocol::http::Origin;
use kvgate_scheduler::Role;
use serde::Deserialize;

/// A worker, as a source names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkerSpec {
    /// Its HTTP server, or its shim's.
    pub url: Origin,
    /// Prefill or decode.
    #[serde(rename = "worker_type")]
    pub role: Role,
    /// Where SGLang and Mooncake listen for their peers.
    pub bootstrap_port: Option<u16>,
    /// Where it publishes KV events.
    pub kv_events_port: Option<u16>,
    /// Where it replays them.
    pub kv_replay_port: Option<u16>,
    /// Whether it is to get no new requests.
    #[serde(default, alias = "drain", alias = "draining")]
    pub drained: bool,
}

impl WorkerSpec {
    /// With the usual ports.
    pub fn new(role: Role, url: Origin) -> Self {
        Self {
            url,
            role,
            bootstrap_port: None,
            kv_events_port: None,
            kv_replay_port: None,
            drained: false,
        }
    }

    /// A worker stays the same worker when it is drained or resumed.
    pub(crate) fn without_drain(&self) -> Self {
        Self { drained: false, ..self.clone() }
    }

    pub(crate) fn is_same_server(&self, other: &Self) -> bool {
        self.role == other.role && self.url == other.url
    }
}

/// The sources of workers that the gateway follows.
#[derive(Clone, Debug, Default)]
pub struct Discovery {
    /// A TOML file of workers.
    pub file: Option<PathBuf>,
    /// DNS names. Each address of a name is a worker with the name's role and ports.
    pub dns: Vec<WorkerSpec>,
    /// Pods.
    pub kubernetes: Option<Kubernetes>,
}

/// Which pods are workers.
#[derive(Clone, Debug)]
pub struct Kubernetes {
    /// By default, all namespaces.
    pub namespace: Option<String>,
    /// The label selector of the prefill pods.
    pub prefill: String,
    /// The label selector of the decode pods.
    pub decode: String,
    /// The port of a pod that has no `kvgate/port` annotation.
    pub port: u16,
    /// Whether pods speak TLS, if they have no `kvgate/scheme` annotation.
    pub is_tls: bool,
}
