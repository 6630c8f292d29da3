//! The shim's gauges, which are set for each scrape.

use kvgate_audit::{Accounts, Verdict};
use kvgate_protocol::shim::Phase;
use kvtransfer::Snapshot;
use metrics::gauge;

use crate::Shim;

const PHASES: [(Phase, &str); 4] = [
    (Phase::Serving, "serving"),
    (Phase::WantsDrain, "wants_drain"),
    (Phase::Draining, "draining"),
    (Phase::Drained, "drained"),
];

pub(crate) async fn publish(shim: &Shim) {
    gauge!("kvgate_shim_slots").set(shim.config.slots);
    gauge!("kvgate_shim_slots_in_use").set(shim.slots.in_use() as f64);
    let now = *shim.slots.phase.borrow();
    for (phase, name) in PHASES {
        gauge!("kvgate_shim_phase", "phase" => name).set(u8::from(phase == now));
    }
    let accounts = shim.accounts();
    publish_accounts(&accounts);

    // Leases and blocks change quickly, so each scrape reads the ledgers. A stock engine has none.
    let mut total = Snapshot::default();
    let mut ledgers = 0;
    for process in &accounts.processes {
        if let Ok(snapshot) = Snapshot::of_process(process.pid).await {
            total.merge(snapshot);
            ledgers += 1;
        }
    }
    gauge!("kvgate_decode_ledgers").set(ledgers);
    total.publish();
}

fn publish_accounts(accounts: &Accounts) {
    // An engine that has ended holds nothing.
    let accounts = if accounts.has_ended { &Accounts::default() } else { accounts };
    for (kind, bytes) in accounts.kinds.named() {
        gauge!("kvgate_decode_memory_bytes", "kind" => kind).set(bytes as f64);
    }
    for verdict in Verdict::ALL {
        let is_current = verdict == accounts.trend.verdict;
        gauge!("kvgate_decode_verdict", "verdict" => verdict.name()).set(u8::from(is_current));
    }
    let or_infinite = |limit: Option<u64>| limit.map_or(f64::INFINITY, |value| value as f64);
    for limit in &accounts.limits {
        let labels = [("resource", limit.resource.name())];
        gauge!("kvgate_decode_resource_used", &labels).set(limit.used as f64);
        gauge!("kvgate_decode_resource_limit", &labels).set(or_infinite(limit.limit));
        gauge!("kvgate_decode_resource_time_to_limit_seconds", &labels)
            .set(limit.seconds_left.unwrap_or(f64::INFINITY));
    }
    let Accounts { memory_limit, registered, .. } = accounts;
    gauge!("kvgate_decode_held_bytes").set(accounts.held_bytes as f64);
    gauge!("kvgate_decode_growth_bytes_per_second").set(accounts.trend.growth_bytes_per_min / 60.0);
    gauge!("kvgate_decode_unaccounted_bytes").set(accounts.unaccounted_bytes as f64);
    gauge!("kvgate_decode_registered_bytes").set(registered.bytes as f64);
    gauge!("kvgate_decode_stranded_bytes").set(registered.stranded_bytes as f64);
    gauge!("kvgate_decode_device_mapped_bytes").set(accounts.device_mapped_bytes as f64);
    gauge!("kvgate_decode_gpu_bytes").set(accounts.gpu_bytes() as f64);
    let gpu_seconds_left = accounts.gpus.iter().filter_map(|gpu| gpu.seconds_left);
    gauge!("kvgate_decode_gpu_time_to_limit_seconds")
        .set(gpu_seconds_left.fold(f64::INFINITY, f64::min));
    let used_bytes = memory_limit.map_or(accounts.held_bytes, |limit| limit.used_bytes);
    gauge!("kvgate_decode_charged_bytes").set(used_bytes as f64);
    gauge!("kvgate_decode_tracing").set(u8::from(accounts.is_tracing));
    gauge!("kvgate_decode_limit_bytes")
        .set(or_infinite(memory_limit.map(|limit| limit.limit_bytes)));
    let seconds_left = memory_limit.and_then(|limit| limit.seconds_left);
    gauge!("kvgate_decode_time_to_limit_seconds").set(seconds_left.unwrap_or(f64::INFINITY));
}
