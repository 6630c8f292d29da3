//! Turns the flags for discovery into the gateway's sources of workers.

use anyhow::{bail, ensure};
use kvgate_gateway::{Config, Discovery, Kubernetes, WorkerSpec, flags::DiscoveryFlags};
use kvgate_scheduler::Role;

/// llm-d's selectors for the pods of each role in an `InferencePool`, in the order of [`Role::ALL`].
const LLM_D_ROLES: [&str; 3] = [
    "llm-d.ai/role in (prefill,encode-prefill)",
    "llm-d.ai/role=decode",
    "llm-d.ai/role notin (prefill,encode-prefill,decode,encode)",
];

pub(crate) fn discovery_config(flags: &DiscoveryFlags) -> anyhow::Result<Discovery> {
    let names = [&flags.prefill_dns, &flags.decode_dns, &flags.worker_dns];
    let dns = Role::ALL
        .into_iter()
        .zip(names)
        .flat_map(|(role, urls)| urls.iter().map(move |url| WorkerSpec::new(role, url.clone())));
    let kubernetes = kubernetes(flags)?;
    Ok(Discovery { file: flags.workers_file.clone(), dns: dns.collect(), kubernetes })
}

/// An `InferencePool` that has no selectors for its roles is divided by llm-d's labels.
pub(super) fn takes_llm_d_roles(flags: &DiscoveryFlags) -> bool {
    flags.pool_name.is_some()
        && flags.prefill_selector.is_empty()
        && flags.worker_selector.is_empty()
}

fn kubernetes(flags: &DiscoveryFlags) -> anyhow::Result<Option<Kubernetes>> {
    let mut own_labels =
        [&flags.prefill_selector, &flags.decode_selector, &flags.worker_selector].map(Vec::clone);
    let [prefill, decode, _] = own_labels.each_ref().map(Vec::is_empty);
    ensure!(prefill == decode, "--prefill-selector and --decode-selector go together");
    if takes_llm_d_roles(flags) {
        own_labels = LLM_D_ROLES.map(|selector| vec![selector.to_owned()]);
    }
    let [prefill, _, regular] = own_labels.each_ref().map(|labels| !labels.is_empty());
    // As in vllm-router, `--selector` alone finds regular workers.
    let regular = regular || (flags.service_discovery && !prefill && !flags.selector.is_empty());
    let is_on = flags.service_discovery || flags.pool_name.is_some();
    ensure!(
        is_on == (prefill || regular),
        "--service-discovery and the selectors go together: give --selector for regular workers, or --prefill-selector and --decode-selector"
    );
    let selectors = Role::ALL
        .into_iter()
        .zip(own_labels)
        .filter(|&(role, _)| if role == Role::Regular { regular } else { prefill });
    Ok(is_on.then(|| Kubernetes {
        namespace: flags.service_discovery_namespace.clone(),
        pool: flags.pool_name.clone(),
        selectors: selectors
            .map(|(role, own)| (role, [&flags.selector[..], &own].concat().join(",")))
            .collect(),
        revision_label: flags.revision_label.clone(),
        ports: flags.service_discovery_port.iter().flat_map(|ports| ports.0.clone()).collect(),
        is_tls: flags.service_discovery_tls,
    }))
}

/// Refuses settings that lack the workers of a role, unless workers can be added later.
pub(super) fn check_workers_can_come(config: &Config) -> anyhow::Result<()> {
    let Discovery { file, dns, kubernetes } = &config.discovery;
    if file.is_some() || kubernetes.is_some() || config.keys.admin.is_some() {
        return Ok(());
    }
    let [prefill, decode, regular] =
        Role::ALL.map(|role| config.workers.iter().chain(dns).any(|worker| worker.role == role));
    let lacking = match (prefill, decode) {
        (false, false) if !regular => bail!(
            "there is no worker: give --worker-urls, or --prefill and --decode, or see Discovery in --help"
        ),
        (true, false) => "decode",
        (false, true) if !config.scheduler.routing.decode_without_prefill => "prefill",
        _ => return Ok(()),
    };
    bail!("there is no {lacking} worker: give --{lacking} URL, or see Discovery in --help")
}
