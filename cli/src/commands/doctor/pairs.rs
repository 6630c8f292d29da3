//! Sends requests through each pair of workers, with a gateway of our own on loopback.

use std::{net::Ipv4Addr, time::Duration};

use kvgate_audit::render::size;
use kvgate_gateway::{Config, Gateway, Mode, engines::TransferCounts};
use kvgate_http::{Client, Listener};
use tokio_util::sync::CancellationToken;

use super::{
    Finding, Transfer,
    probe::{Moved, NETWORK_ADVICE, Pair, Probe, Prober},
};
use crate::{
    slow_pairs::{is_slow, rate_of, usual_rate},
    telemetry,
    workers::{Worker, Workers},
};

/// A pair is probed up to this many times while other traffic hides its transfer, or it seems slow.
const PROBES_MAX: usize = 3;
/// Without a rate, a pair is slow if its whole request takes this many times as long as the others',
/// and also [`SLOW_EXCESS`] longer.
const SLOW_FACTOR: u32 = 4;
const SLOW_EXCESS: Duration = Duration::from_millis(100);

pub(super) async fn check(
    mut config: Config,
    report: &mut impl FnMut(Finding),
) -> anyhow::Result<()> {
    config.keys.admin = Some(format!("{:032x}", rand::random::<u128>()).parse()?);
    let metrics = telemetry::start_metrics()?;
    let stop = CancellationToken::new();
    let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let client = Client::new(listener.origin(), config.timeouts.connect);
    let (gateway, serving) =
        Gateway::start(config.clone(), Mode::Proxy, listener, stop.clone()).await?;
    let serving = tokio::spawn(serving);
    let prober = Prober { config, gateway, client, metrics };

    let Workers { mut workers } = serde_json::from_value(prober.gateway.workers())?;
    if workers.is_empty() {
        let advice = "Check the workers file, the DNS names or the pods' labels.";
        report(Finding::fail("Workers", "their sources name none", advice));
    }
    for worker in &workers {
        report(health(worker));
        prober.admin("/workers/drain", &[worker]).await?;
    }
    workers.retain(|worker| worker.is_healthy);
    for worker in workers.extract_if(.., |worker| worker.is_regular()) {
        report(prober.with_only(&[&worker], prober.serve_alone(&worker)).await?);
    }
    let (prefills, decodes): (Vec<_>, Vec<_>) =
        workers.iter().partition(|worker| worker.is_prefill());
    let mut working = Vec::new();
    for prefill in prefills {
        for decode in partners(prefill, decodes.clone(), report) {
            let pair = Pair { prefill, decode };
            match prober.with_only(&[prefill, decode], measure(&prober, pair)).await? {
                Ok(probe) => {
                    report(describe(pair, &probe));
                    working.push((pair, probe));
                }
                Err(failure) => report(failure),
            }
        }
    }
    for &(pair, ref probe) in &working {
        if slowness(pair, probe, &working).is_some() {
            let finding = confirm_slowness(&prober, pair, &working);
            prober.with_only(&[pair.prefill, pair.decode], finding).await?.map(&mut *report);
        }
    }
    // Before the gateway stops, it releases the blocks of failed hand-offs.
    stop.cancel();
    Ok(serving.await?)
}

/// The decode workers that can take this prefill's hand-offs. Reports the requirement that rules
/// out the last of them.
fn partners<'a>(
    prefill: &Worker,
    mut decodes: Vec<&'a Worker>,
    report: &mut impl FnMut(Finding),
) -> Vec<&'a Worker> {
    let Worker { url, revision, kv_connector, build, .. } = prefill;
    let mut require = |is_met: &dyn Fn(&Worker) -> bool, if_unmet| {
        if decodes.extract_if(.., |decode| !is_met(decode)).count() > 0 && decodes.is_empty() {
            report(if_unmet);
        }
    };
    let advice = "Give prefill and decode the same model, and the same --served-model-name.";
    let unmet = Finding::fail(url, "no decode worker serves its model", advice);
    require(&|decode| Pair { prefill, decode }.model().is_some(), unmet);
    let advice = "Start a decode worker of the same revision and dialect, or remove this one.";
    let unmet = Finding::warn(url, "no decode worker has its revision and dialect", advice);
    require(&|decode| decode.revision == *revision && decode.kv_connector == *kv_connector, unmet);
    let advice = "Run one release with the same weights, or give both one revision.";
    let problem = format!("no decode worker reports its build, \"{build}\"");
    require(&|decode| decode.build == *build, Finding::fail(url, problem, advice));
    decodes
}

fn health(worker: &Worker) -> Finding {
    let subject = format!("{} {}", worker.worker_type, worker.url);
    match &worker.problem {
        None if worker.models.is_empty() => Finding::warn(
            subject,
            "up, but it lists no model",
            "If it wants a key, give --api-key.",
        ),
        None => Finding::ok(subject, format!("up, with {}", worker.models.join(", "))),
        Some(problem) => Finding::fail(
            subject,
            problem,
            "Check its URL, and read its log: it may still be loading its model.",
        ),
    }
}

/// Probes a pair until a probe shows its own transfer alone, up to [`PROBES_MAX`] times.
async fn measure(prober: &Prober, pair: Pair<'_>) -> Result<Probe, Finding> {
    // The first transfer also connects the engines, so its time says little.
    prober.probe(pair).await?;
    let mut probe = prober.probe(pair).await?;
    for _ in 1..PROBES_MAX {
        if matches!(probe.moved, Moved::Mixed { .. }) {
            probe = prober.probe(pair).await?;
        }
    }
    Ok(probe)
}

fn describe(pair: Pair<'_>, probe: &Probe) -> Finding {
    let moved = match probe.moved {
        Moved::Bytes(counts) => {
            let rate = rate_of(counts).map(|rate| format!(" at {}/s", size(rate as u64)));
            format!("{}{}", size(counts.bytes), rate.unwrap_or_default())
        }
        Moved::Tokens(tokens) => format!("{tokens} tokens' KV; its bytes are not known"),
        Moved::Mixed { .. } => {
            "bytes not known, since the engine counted other transfers too".into()
        }
        Moved::Uncounted => "bytes not known, since the engines count none".into(),
    };
    let lane = probe.lane.as_ref().map(|lane| format!(", on lane {lane}")).unwrap_or_default();
    let found = format!("handed off in {} ms{lane}: {moved}", probe.elapsed.as_millis());
    let finding = if probe.differs {
        let advice = "Check that both have the same weights and data type. GPUs can differ by rounding: run this again.";
        let found = format!("the answer is not the one that prefill gives alone; {found}");
        Finding::warn(pair.name(), found, advice)
    } else if probe.moved == (Moved::Mixed { has_failures: true }) {
        let advice = format!("Run this again with no other traffic. {NETWORK_ADVICE}");
        Finding::warn(pair.name(), format!("{found}, and some failed"), advice)
    } else {
        Finding::ok(pair.name(), found)
    };
    let transfer =
        counts_of(probe).map(|it| Transfer { bytes: it.bytes, bytes_per_second: rate_of(it) });
    Finding { transfer, ..finding }
}

fn counts_of(probe: &Probe) -> Option<TransferCounts> {
    if let Moved::Bytes(counts) = probe.moved { Some(counts) } else { None }
}

/// If this pair is much slower than the other pairs of its model, says by how much.
fn slowness(pair: Pair<'_>, probe: &Probe, all: &[(Pair<'_>, Probe)]) -> Option<String> {
    let peers = all.iter().filter(|(other, _)| other.model() == pair.model()).map(|it| &it.1);
    if let Some(counts) = counts_of(probe) {
        let usual = usual_rate(peers.filter_map(counts_of)).filter(|&it| is_slow(counts, it))?;
        let [own, usual] = [rate_of(counts)?, usual].map(|rate| size(rate as u64));
        return Some(format!("slow: {own}/s, where other pairs reach {usual}/s"));
    }
    let mut times = Vec::from_iter(peers.map(|probe| probe.elapsed));
    times.sort();
    let usual = *times.get(times.len() / 4)?;
    (probe.elapsed > usual * SLOW_FACTOR && probe.elapsed > usual + SLOW_EXCESS).then(|| {
        let [own, usual] = [probe.elapsed, usual].map(|time| time.as_millis());
        format!("slow: its request took {own} ms, where other pairs take {usual} ms")
    })
}

/// A pair that seems slow is probed again, since anything can hold up one request.
async fn confirm_slowness(
    prober: &Prober,
    pair: Pair<'_>,
    all: &[(Pair<'_>, Probe)],
) -> Option<Finding> {
    let mut found = None;
    for _ in 1..PROBES_MAX {
        match prober.probe(pair).await {
            Ok(probe) => found = Some(slowness(pair, &probe, all)?),
            Err(failure) => return Some(failure),
        }
    }
    let advice = "Check the link between these two, and that both engines use the same RDMA devices as the others.";
    Some(Finding::warn(pair.name(), found?, advice))
}
