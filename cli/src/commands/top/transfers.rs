//! `top`'s table of KV transfers: by pair where that is known, and by worker.

use std::collections::{BTreeMap, HashMap};

use kvgate_gateway::engines::TransferCounts;
use kvgate_protocol::prometheus::Scrape;

use super::{
    sample::Sample,
    table::{Row, Table, name, short_size},
};
use crate::slow_pairs::{is_slow, rate_of, usual_rate};

/// Stands in for the other worker, in a row that sums all of one worker's transfers.
const ALL: &str = "all";

const BY_WORKER: [&str; 3] = [
    "kvgate_worker_transfers_total",
    "kvgate_worker_transfer_bytes_total",
    "kvgate_worker_transfer_seconds_total",
];
const BY_PAIR: [&str; 3] = [
    "kvgate_pair_transfers_total",
    "kvgate_pair_transfer_bytes_total",
    "kvgate_pair_transfer_seconds_total",
];

/// Keyed by the URLs of prefill and decode.
type Counts = BTreeMap<[String; 2], TransferCounts>;

fn counts_in(page: &Scrape, [transfers, bytes, seconds]: [&str; 3]) -> TransferCounts {
    let outcomes: HashMap<_, _> = page.by(transfers, "outcome").into_iter().collect();
    let count = |outcome| outcomes.get(outcome).map_or(0, |&count| count as u64);
    TransferCounts {
        ok: count("ok"),
        failed: count("failed"),
        bytes: page.sum(bytes).unwrap_or(0.0) as u64,
        seconds: page.sum(seconds).unwrap_or(0.0),
    }
}

/// The transfers of all workers together.
pub(super) fn total(page: &Scrape) -> TransferCounts {
    counts_in(page, BY_WORKER)
}

/// The pairs and the workers that have had any transfer.
fn counts_of(page: &Scrape) -> Counts {
    let pairs = page.split_by(["prefill", "decode"]).into_iter();
    let pairs = pairs.map(|(pair, page)| (pair, counts_in(&page, BY_PAIR)));
    let workers = page.split_by(["worker", "role"]).into_iter().map(|([worker, role], page)| {
        (if role == "prefill" { [worker, ALL] } else { [ALL, worker] }, total(&page))
    });
    let all = pairs.chain(workers).filter(|(_, counts)| !counts.is_empty());
    all.map(|(pair, counts)| (pair.map(str::to_owned), counts)).collect()
}

/// `window` is what the last `seconds` have added. A row with no transfer in that time is judged by
/// its totals since the gateway started.
pub(super) fn table(now: &Sample, window: &Scrape, seconds: f64) -> Table {
    let recent = counts_of(window);
    let mut latest = counts_of(&now.series);
    latest.extend(recent.clone());
    let mut marks = HashMap::new();
    for decode in &now.workers {
        let avoided = decode.pairs.iter().map(|pair| (&*pair.prefill, &*pair.why));
        for (prefill, why) in avoided.chain(decode.recomputing.then_some((ALL, "recomputing"))) {
            let pair = [prefill.to_owned(), decode.url.clone()];
            latest.entry(pair.clone()).or_default();
            marks.insert(pair, why);
        }
    }
    let is_total = |pair: &[String; 2]| pair.iter().any(|worker| worker == ALL);
    let usual = usual_rate(latest.values().copied());

    let mut entries = Vec::from_iter(&latest);
    entries.sort_by_key(|(pair, _)| is_total(pair));
    let rows = entries.into_iter().map(|(pair, &counts)| {
        let failures = recent.get(pair).map_or(0, |counts| counts.failed);
        let problem = match marks.get(pair) {
            Some(why) => Some((*why).to_owned()),
            None if counts.ok == 0 => Some("failing".into()),
            None if failures > 0 => Some(format!("{failures} failed")),
            None => usual.is_some_and(|usual| is_slow(counts, usual)).then(|| "slow".into()),
        };
        let moved = recent.get(pair).map_or(0, |counts| counts.bytes) as f64 / seconds;
        let is_bad = problem.is_some();
        let cells = [
            name(&pair[0]),
            name(&pair[1]),
            problem.unwrap_or_else(|| "ok".into()),
            short_size(moved),
            rate_of(counts).map_or("-".into(), short_size),
        ];
        Row::new(is_bad, cells)
    });
    Table {
        columns: &["KV FROM PREFILL", "TO DECODE", "STATE", "MOVED/S", "SPEED/S"],
        rows: rows.collect(),
    }
}
