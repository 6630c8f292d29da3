//! Workers from the pods that have some labels.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use kvgate_http::Origin;
use kvgate_scheduler::Role;
use tokio::time::sleep;

use super::source::{DiscoveryError, Source};
use crate::config::{Kubernetes, WorkerSpec};

/// The first is ours. The others are what vllm-router and SGLang's router read.
const BOOTSTRAP_PORT: [&str; 3] =
    ["kvgate/bootstrap-port", "vllm.ai/bootstrap-port", "sglang.ai/bootstrap-port"];
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);
/// A watch whose server has vanished without a word is given up after about this long.
const WATCH_SECONDS: u32 = 60;

impl Kubernetes {
    /// Finds the API server as `kubectl` does, or from inside a pod.
    pub(super) async fn watch(&self) -> Result<Vec<(Role, Pods)>, DiscoveryError> {
        let client = kube::Client::try_default().await.map_err(|error| {
            DiscoveryError::Kubernetes(format!("set KUBECONFIG, or run in a pod: {error}"))
        })?;
        let api: Api<Pod> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        let watches = self.selectors.iter().map(|&(role, ref labels)| {
            let config = watcher::Config::default().labels(labels).timeout(WATCH_SECONDS);
            let pods = Pods {
                events: watcher(api.clone(), config).boxed(),
                role,
                settings: self.clone(),
                workers: BTreeMap::new(),
                listed: BTreeMap::new(),
                has_failed: false,
            };
            (role, pods)
        });
        Ok(watches.collect())
    }
}

pub(super) struct Pods {
    events: BoxStream<'static, watcher::Result<Event<Pod>>>,
    role: Role,
    settings: Kubernetes,
    /// By namespace and name.
    workers: BTreeMap<String, WorkerSpec>,
    /// A new list, which counts only once it is complete.
    listed: BTreeMap<String, WorkerSpec>,
    has_failed: bool,
}

impl Pods {
    /// A pod that is terminating is left out, so it drains, though it may still be ready.
    fn worker_of(&self, pod: &Pod) -> Option<WorkerSpec> {
        let status = pod.status.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        status
            .conditions
            .iter()
            .flatten()
            .find(|condition| condition.type_ == "Ready" && condition.status == "True")?;
        let port = |name: &str| {
            let text = pod.annotations().get(name)?;
            let warn = |_: &_| tracing::warn!(pod = pod.name_any(), "its {name} is no port");
            text.trim().parse::<u16>().inspect_err(warn).ok()
        };
        let address = SocketAddr::new(
            status.pod_ip.as_ref()?.parse().ok()?,
            port("kvgate/port").unwrap_or(self.settings.port),
        );
        let is_tls = pod.annotations().get("kvgate/scheme").map(|scheme| scheme == "https");
        // With a guess at its dialect, a pod could be paired with one that cannot read its blocks.
        let dialect = pod.annotations().get("kvgate/kv-connector").cloned().map(TryInto::try_into);
        let warn = |problem: &_| {
            tracing::warn!(pod = pod.name_any(), "it is left out: kvgate/kv-connector: {problem}")
        };
        Some(WorkerSpec {
            url: Origin::from(address).with_tls(is_tls.unwrap_or(self.settings.is_tls)),
            role: self.role,
            revision: pod.labels().get(&self.settings.revision_label).cloned(),
            kv_connector: dialect.transpose().inspect_err(warn).ok()?,
            bootstrap_port: BOOTSTRAP_PORT.into_iter().find_map(port),
            kv_events_port: port("kvgate/kv-events-port"),
            kv_replay_port: port("kvgate/kv-replay-port"),
            drained: false,
        })
    }

    /// Returns false while a new list of all pods is still arriving.
    fn apply(&mut self, event: Event<Pod>) -> bool {
        let name =
            |pod: &Pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        let is_complete = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => self.listed.clear(),
            Event::InitApply(pod) => {
                self.listed.extend(self.worker_of(&pod).map(|spec| (name(&pod), spec)))
            }
            Event::InitDone => self.workers = std::mem::take(&mut self.listed),
            Event::Apply(pod) => {
                self.workers.remove(&name(&pod));
                self.workers.extend(self.worker_of(&pod).map(|spec| (name(&pod), spec)));
            }
            Event::Delete(pod) => drop(self.workers.remove(&name(&pod))),
        }
        is_complete
    }
}

impl Source for Pods {
    fn next(&mut self) -> BoxFuture<'_, Result<Vec<WorkerSpec>, DiscoveryError>> {
        Box::pin(async {
            if std::mem::take(&mut self.has_failed) {
                sleep(PAUSE_AFTER_ERROR).await;
            }
            let problem = loop {
                match self.events.next().await {
                    Some(Ok(event)) => {
                        if self.apply(event) {
                            return Ok(self.workers.values().cloned().collect());
                        }
                    }
                    Some(Err(error)) => break error.to_string(),
                    None => break "the watch has ended".to_owned(),
                }
            };
            self.has_failed = true;
            Err(DiscoveryError::Kubernetes(problem))
        })
    }
}
