//! From flags to the gateway's settings.

use anyhow::{Context, ensure};
use http::Uri;
use kvgate_gateway::{
    ClientKey, Config, Discovery, Keys, Kubernetes, KvEventPorts, RecordingConfig, Timeouts,
    TraceConfig, WorkerSpec,
};
use kvgate_protocol::{
    Key,
    dialect::{self, Dialect, Engine},
    http::{ClientTls, ServerTls},
};
use kvgate_scheduler::{Limits, PolicyKind, Role, Routing};
use kvtransfer::LinkConfig;

use super::Args;
use crate::{flags, tls};

/// All that a reload may change.
pub(super) struct Settings {
    pub(super) gateway: Config,
    pub(super) tls: Option<ServerTls>,
    pub(super) metrics_key: Option<Key>,
}

impl Args {
    pub(super) fn settings(
        &self,
        link: LinkConfig,
        worker_tls: Option<ClientTls>,
    ) -> anyhow::Result<Settings> {
        let gateway = self.gateway(link, worker_tls)?;
        let security = &self.security;
        let identity = tls::identity(security.tls_cert.as_deref(), security.tls_key.as_deref())?;
        let tls = identity.map(|identity| ServerTls::new(&identity, None)).transpose();
        let metrics_key = flags::key("--metrics-key", security.metrics_key.as_deref())?;
        Ok(Settings { gateway, tls: tls.context("--tls-cert or --tls-key")?, metrics_key })
    }

    pub(super) fn names_workers(&self) -> bool {
        let sources = &self.discovery;
        let lists = [&self.decode, &sources.prefill_dns, &sources.decode_dns];
        !self.prefill.is_empty()
            || lists.iter().any(|list| !list.is_empty())
            || sources.workers_file.is_some()
            || sources.service_discovery
    }

    pub(super) fn gateway(
        &self,
        link: LinkConfig,
        worker_tls: Option<ClientTls>,
    ) -> anyhow::Result<Config> {
        let Self { routing, limits, failure, .. } = self;
        let gateway = Config {
            workers: self.workers()?,
            discovery: self.discovery()?,
            dialect: self.dialect(),
            scheduler: self.scheduler()?,
            session_header: routing.session_header.clone(),
            kv_event_ports: KvEventPorts {
                publish: routing.kv_events_port,
                replay: routing.kv_replay_port,
            },
            payload_bytes: limits.max_payload_size,
            kv_lease: self.kv_lease,
            retries: if failure.disable_retries { 0 } else { failure.retry_max_retries },
            health_interval: failure.health_check_interval_secs,
            health_timeout: failure.health_check_timeout_secs,
            keys: self.keys()?,
            worker_tls,
            traces: self.otlp_traces_endpoint.as_ref().map(|url| self.traces(url)).transpose()?,
            recording: self.record_trace.clone().map(|path| RecordingConfig {
                path,
                bytes_max: self.record_trace_size as u64,
                key: self.record_trace_key.clone(),
            }),
            link,
            timeouts: Timeouts {
                client: limits.client_timeout,
                connect: failure.connect_timeout,
                first_token: failure.first_token_timeout,
                token_gap: failure.token_gap_timeout,
                hidden_output: failure.hidden_output_timeout,
                request: failure.request_timeout_secs,
            },
        };
        check_workers_can_come(&gateway)?;
        Ok(gateway)
    }

    fn dialect(&self) -> &'static dyn Dialect {
        let is_sglang_router = self.pd_disaggregation && !self.vllm_pd_disaggregation;
        self.kv_connector.unwrap_or(if is_sglang_router {
            &dialect::Sglang
        } else {
            &dialect::NixlPull
        })
    }

    /// The values of `--prefill` are URLs, each perhaps followed by a port or by `none`.
    fn workers(&self) -> anyhow::Result<Vec<WorkerSpec>> {
        let mut workers: Vec<WorkerSpec> = Vec::new();
        for value in self.prefill.iter().filter(|value| !value.eq_ignore_ascii_case("none")) {
            if value.bytes().all(|byte| byte.is_ascii_digit()) {
                let worker = workers
                    .last_mut()
                    .context("--prefill takes a URL before its bootstrap port")?;
                let port =
                    value.parse().with_context(|| format!("--prefill: {value:?} is no port"))?;
                worker.bootstrap_port = Some(port);
            } else {
                let url = value.parse().with_context(|| format!("--prefill {value}"))?;
                workers.push(WorkerSpec::new(Role::Prefill, url));
            }
        }
        workers.extend(self.decode.iter().map(|url| WorkerSpec::new(Role::Decode, url.clone())));
        Ok(workers)
    }

    fn discovery(&self) -> anyhow::Result<Discovery> {
        let flags = &self.discovery;
        let names = [(Role::Prefill, &flags.prefill_dns), (Role::Decode, &flags.decode_dns)];
        let dns = names.into_iter().flat_map(|(role, urls)| {
            urls.iter().map(move |url| WorkerSpec::new(role, url.clone()))
        });
        let selects =
            [&flags.prefill_selector, &flags.decode_selector].map(|labels| !labels.is_empty());
        ensure!(
            selects == [flags.service_discovery; 2],
            "--service-discovery, --prefill-selector and --decode-selector go together"
        );
        let labels = |own: &[String]| [&flags.selector, own].concat().join(",");
        let kubernetes = flags.service_discovery.then(|| Kubernetes {
            namespace: flags.service_discovery_namespace.clone(),
            prefill: labels(&flags.prefill_selector),
            decode: labels(&flags.decode_selector),
            port: flags.service_discovery_port,
            is_tls: flags.service_discovery_tls,
        });
        Ok(Discovery { file: flags.workers_file.clone(), dns: dns.collect(), kubernetes })
    }

    fn scheduler(&self) -> anyhow::Result<kvgate_scheduler::Config> {
        let flags = &self.limits;
        Ok(kvgate_scheduler::Config {
            limits: Limits {
                requests: flags.max_concurrent_requests,
                queue: flags.queue_size,
                queue_timeout: flags.queue_timeout_secs,
                buffered_bytes: flags.max_buffered_size,
                decode_slots: flags.decode_slots,
            },
            routing: self.routing()?,
            ranks: self.intra_node_data_parallel_size as u32,
            cool_down: self.failure.health_check_interval_secs,
        })
    }

    fn routing(&self) -> anyhow::Result<Routing> {
        let flags = &self.routing;
        let routing = Routing {
            prefill: flags.prefill_policy.or(flags.policy).unwrap_or(PolicyKind::CacheAware),
            decode: flags.decode_policy.or(flags.policy).unwrap_or(PolicyKind::LeastLoad),
            index_bytes: flags.prefix_index_size,
            prefill_min_tokens: flags.prefill_min_tokens as u64,
            decode_without_prefill: flags.decode_without_prefill,
        };
        let is_sglang = self.dialect().traits().engine == Engine::Sglang;
        ensure!(
            !is_sglang || (routing.prefill_min_tokens == 0 && !routing.decode_without_prefill),
            "SGLang's decode cannot serve alone: leave out --prefill-min-tokens and --decode-without-prefill"
        );
        ensure!(
            ![routing.prefill, routing.decode].contains(&PolicyKind::KvAware)
                || (!is_sglang && self.intra_node_data_parallel_size == 1),
            "kv_aware follows vLLM workers of one data-parallel rank: use cache_aware"
        );
        Ok(routing)
    }

    fn keys(&self) -> anyhow::Result<Keys> {
        let flags = &self.security;
        let mut clients = Vec::<ClientKey>::new();
        for value in &flags.client_key {
            if let Some(name) = value.strip_prefix("name=") {
                let client =
                    clients.last_mut().context("--client-key takes a key before its name")?;
                client.name = name.into();
                continue;
            }
            // A key in base64 may have a slash too, but no rate begins with anything but its count.
            let is_rate = value.split_once('/').is_some_and(|(count, unit)| {
                count.parse::<u64>().is_ok() && unit.len() <= "minutes".len()
            });
            match clients.last_mut().filter(|_| is_rate) {
                Some(client) => {
                    client.rate =
                        Some(value.parse().map_err(anyhow::Error::msg).context("--client-key")?);
                }
                None => {
                    ensure!(!is_rate, "--client-key takes a key before its rate");
                    let key = value.parse().context("--client-key")?;
                    let name = format!("key-{}", clients.len() + 1);
                    clients.push(ClientKey { key, name, rate: flags.client_rate_limit });
                }
            }
        }
        ensure!(
            flags.client_rate_limit.is_none() || !clients.is_empty(),
            "--client-rate-limit needs --client-key"
        );
        let admin = flags::key("--admin-key", flags.admin_key.as_deref())?;
        ensure!(
            !clients.iter().any(|client| Some(&client.key) == admin.as_ref()),
            "--admin-key must not be a client's key"
        );
        Ok(Keys { clients, admin, engine: flags::key("--api-key", flags.api_key.as_deref())? })
    }

    fn traces(&self, url: &Uri) -> anyhow::Result<TraceConfig> {
        let authority = url.authority().context("--otlp-traces-endpoint takes a URL")?;
        let origin = format!("{}://{authority}", url.scheme_str().unwrap_or("http")).parse();
        let path = url.path_and_query().filter(|path| path.as_str().len() > 1);
        Ok(TraceConfig {
            origin: origin.context("--otlp-traces-endpoint")?,
            path: path.map_or_else(|| Uri::from_static("/v1/traces"), |path| path.clone().into()),
            sample_ratio: self.trace_sample_ratio,
        })
    }
}

fn check_workers_can_come(config: &Config) -> anyhow::Result<()> {
    let Discovery { file, dns, kubernetes } = &config.discovery;
    let may_bring_any = file.is_some() || kubernetes.is_some() || config.keys.admin.is_some();
    for role in [Role::Prefill, Role::Decode] {
        let is_optional = role == Role::Prefill && config.scheduler.routing.decode_without_prefill;
        ensure!(
            may_bring_any
                || is_optional
                || config.workers.iter().chain(dns).any(|worker| worker.role == role),
            "there is no {0} worker: give --{0} URL, or see Discovery in --help",
            role.name()
        );
    }
    Ok(())
}
