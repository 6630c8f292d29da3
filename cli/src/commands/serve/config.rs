//! Builds the gateway's settings from the flags, and makes the checks that span several flags.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, ensure};
use http::Uri;
use kvgate_gateway::{
    Config, Keys, KvEventPorts, RecordingConfig, TraceConfig, WorkerSpec,
    engines::{self, Dialect},
    flags::Flags,
};
use kvgate_http::{ClientTls, Key, ServerTls};
use kvgate_scheduler::{Class, Limits, ModelKey, PolicyKind, Role, Routing, Targets};
use kvtransfer::LinkConfig;

use super::discovery::{check_workers_can_come, discovery_config, takes_llm_d_roles};
use crate::{flags, tls};

#[derive(clap::Args, derive_more::Deref)]
pub(crate) struct Args {
    /// A TOML file whose keys are these flags. It is read again when it changes
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    /// Check the settings, and exit
    #[arg(long)]
    pub(super) check: bool,

    #[command(flatten)]
    #[deref]
    flags: Flags,

    #[command(flatten)]
    pub(super) dial: flags::DialFlags,
}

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
        self.check_engine_key_is_guarded(&gateway.keys)?;
        let security = &self.security;
        let identity = tls::identity(security.tls_cert.as_deref(), security.tls_key.as_deref())?;
        let tls = identity.map(|identity| ServerTls::new(&identity, None)).transpose();
        let metrics_key = flags::key("--metrics-key", security.metrics_key.as_deref())?;
        Ok(Settings { gateway, tls: tls.context("--tls-cert or --tls-key")?, metrics_key })
    }

    pub(super) fn names_workers(&self) -> bool {
        let sources = &self.discovery;
        let lists = [
            &self.decode,
            &self.worker_urls,
            &sources.prefill_dns,
            &sources.decode_dns,
            &sources.worker_dns,
        ];
        !self.prefill.is_empty()
            || lists.iter().any(|list| !list.is_empty())
            || sources.workers_file.is_some()
            || sources.service_discovery
            || sources.pool_name.is_some()
    }

    pub(super) fn gateway(
        &self,
        link: LinkConfig,
        worker_tls: Option<ClientTls>,
    ) -> anyhow::Result<Config> {
        let routing = &self.routing;
        let keys = self.keys()?;
        let gateway = Config {
            flags: self.flags.clone(),
            aliases: self.aliases()?,
            tenancy: self.tenancy(),
            engine_load_interval: Some(routing.engine_load_interval).filter(|it| !it.is_zero()),
            workers: self.workers()?,
            discovery: discovery_config(&self.discovery)?,
            dialect: self.dialect(),
            scheduler: self.scheduler(&keys),
            kv_event_ports: KvEventPorts {
                publish: routing.kv_events_port,
                replay: routing.kv_replay_port,
            },
            retries: if self.disable_retries { 0 } else { self.retry_max_retries },
            keys,
            worker_tls,
            traces: self.otlp_traces_endpoint.as_ref().map(|url| self.traces(url)).transpose()?,
            recording: self.record_trace.clone().map(|path| RecordingConfig {
                path,
                bytes_max: self.record_trace_size as u64,
                key: self.record_trace_key.clone(),
            }),
            link,
        };
        self.check_routing(&gateway.scheduler.routing)?;
        check_workers_can_come(&gateway)?;
        Ok(gateway)
    }

    fn scheduler(&self, keys: &Keys) -> kvgate_scheduler::Config {
        let flags = &self.limits;
        let models = self.routing.expect_model.iter();
        kvgate_scheduler::Config {
            limits: Limits {
                requests: flags.max_concurrent_requests,
                queue: flags.queue_size,
                queue_timeout: flags.queue_timeout_secs,
                buffered_bytes: flags.max_buffered_size,
                decode_slots: flags.decode_slots,
            },
            routing: self.routing(),
            waits_for_full_engines: self.waits_for_full_engines(keys),
            ranks: self.intra_node_data_parallel_size as u32,
            cool_down: self.health_interval,
            expected_models: models.map(|name| ModelKey::of(name)).collect(),
        }
    }

    fn routing(&self) -> Routing {
        let flags = &self.routing;
        // In llm-d a decode serves alone unless there is a prefill, and many pools have none.
        let follows_llm_d =
            takes_llm_d_roles(&self.discovery) && !self.dialect().capabilities().runs_legs_together;
        Routing {
            prefill: flags.prefill_policy.or(flags.policy).unwrap_or(PolicyKind::CacheAware),
            decode: flags.decode_policy.or(flags.policy).unwrap_or(PolicyKind::CacheAware),
            regular: flags.policy.unwrap_or(PolicyKind::CacheAware),
            targets: Targets { ttft: flags.ttft_slo, tpot: flags.tpot_slo },
            index_bytes: flags.prefix_index_size,
            prefill_min_tokens: flags.prefill_min_tokens as u64,
            decode_without_prefill: flags.decode_without_prefill || follows_llm_d,
        }
    }

    /// Whether P/D is turned on with the flag of SMG, SGLang's router, and not with vllm-router's.
    pub(super) fn is_smg_command_line(&self) -> bool {
        self.pd_disaggregation && !self.vllm_pd_disaggregation
    }

    fn dialect(&self) -> &'static dyn Dialect {
        let implied = engines::named("sglang").filter(|_| self.is_smg_command_line());
        self.kv_connector.or(implied).unwrap_or(engines::ALL[0])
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
        workers
            .extend(self.worker_urls.iter().map(|url| WorkerSpec::new(Role::Regular, url.clone())));
        Ok(workers)
    }

    fn check_routing(&self, routing: &Routing) -> anyhow::Result<()> {
        let flags = &self.routing;
        let dialect = self.dialect().capabilities();
        ensure!(
            !dialect.runs_legs_together
                || !(routing.decode_without_prefill
                    || (routing.prefill_min_tokens > 0 && !self.names_regular_workers())),
            "SGLang's decode cannot serve alone: leave out --prefill-min-tokens and --decode-without-prefill"
        );
        ensure!(
            !routing.policies().contains(&PolicyKind::KvAware)
                || usize::from(flags.kv_events_port.abs_diff(flags.kv_replay_port))
                    >= self.intra_node_data_parallel_size
                || self.intra_node_data_parallel_size == 1,
            "vLLM adds each rank's number to its ports for KV events: set --kv-events-port and --kv-replay-port further apart"
        );
        Ok(())
    }

    fn names_regular_workers(&self) -> bool {
        let sources = &self.discovery;
        !(self.worker_urls.is_empty()
            && sources.worker_dns.is_empty()
            && sources.worker_selector.is_empty())
    }

    fn aliases(&self) -> anyhow::Result<BTreeMap<String, String>> {
        let mut aliases = BTreeMap::new();
        for entry in &self.routing.model_alias {
            let names = entry
                .split_once('=')
                .filter(|(alias, model)| !alias.is_empty() && !model.is_empty());
            let (alias, model) =
                names.with_context(|| format!("--model-alias {entry}: expected ALIAS=MODEL"))?;
            let earlier = aliases.insert(alias.to_owned(), model.to_owned());
            ensure!(
                earlier.is_none_or(|earlier| earlier == model),
                "--model-alias: {alias} stands for two models"
            );
        }
        Ok(aliases)
    }

    /// Requests must wait at the gateway for classes and tenants to have any effect.
    fn waits_for_full_engines(&self, keys: &Keys) -> bool {
        let has_classes = keys.clients.iter().any(|client| client.class != Class::Default);
        self.tenants.wait_for_full_engines || self.tenants.trust_tenant_header || has_classes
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
