//! The runs of a replay, for a terminal.

use kvgate_audit::render::table;
use kvgate_benches::replay::Report;

use crate::output;

/// A column's heading, and the function that gives a run's cell. An empty column is left out.
type Column = (&'static str, fn(&Report) -> Option<String>);

const RESULTS: [Column; 12] = [
    ("hit %", |run| percent(run.prefix_hit_rate)),
    ("imbalance", |run| figure(run.imbalance, 2)),
    ("TTFT p50", |run| figure(run.ttft_p50_ms, 0)),
    ("TTFT p99", |run| figure(run.ttft_p99_ms, 0)),
    ("TPOT p50", |run| figure(run.tpot_p50_ms, 1)),
    ("TPOT p99", |run| figure(run.tpot_p99_ms, 1)),
    ("refused", |run| Some(run.refused.to_string())),
    ("goodput %", |run| percent(run.goodput)),
    ("sessions done", |run| run.sessions_finished.map(|count| count.to_string())),
    ("session p50", |run| figure(run.session_p50_ms, 0)),
    ("session p99", |run| figure(run.session_p99_ms, 0)),
    ("capacity", |run| figure(run.capacity_load, 2)),
];

const CAUSES: [Column; 7] = [
    ("TTFT queueing", |run| figure(run.ttft_queueing_ms, 0)),
    ("computing", |run| figure(run.ttft_computing_ms, 0)),
    ("P busy %", |run| percent(run.prefill_utilisation)),
    ("D busy %", |run| percent(run.decode_utilisation)),
    ("peak KV", |run| run.decode_peak_kv_tokens.map(|tokens| tokens.to_string())),
    ("KV moved", |run| run.kv_moved_tokens.map(|tokens| tokens.to_string())),
    ("", |run| (run.overloaded == Some(true)).then(|| "overloaded".into())),
];

fn figure(value: Option<f64>, places: usize) -> Option<String> {
    value.map(|value| format!("{value:.places$}"))
}

fn percent(share: Option<f64>) -> Option<String> {
    figure(share.map(|share| 100.0 * share), 1)
}

fn print_table(runs: &[Report], columns: &[Column]) {
    let mut all: Vec<Column> =
        vec![("policy", |run| Some(run.policy.unwrap_or("live").into())), ("P:D", Report::shape)];
    if runs.iter().any(|run| run.load != runs[0].load) {
        all.push(("load", |run| figure(Some(run.load), 2)));
    }
    all.extend(columns.iter().filter(|(_, cell)| runs.iter().any(|run| cell(run).is_some())));
    let absent = |name: &str| if name.is_empty() { String::new() } else { "-".into() };
    let row =
        |run| all.iter().map(|(name, cell)| cell(run).unwrap_or_else(|| absent(name))).collect();
    let names = Vec::from_iter(all.iter().map(|(name, _)| *name));
    output::line("");
    table(&names, &Vec::from_iter(runs.iter().map(row))).iter().for_each(output::line);
}

/// With `are_smallest`, the first run is of the smallest cluster that meets the targets.
pub(super) fn print(runs: &[Report], are_smallest: bool) {
    let Some(first) = runs.first() else { return };
    output::line(format_args!("The trace has {}.", first.trace));
    output::line(format_args!(
        "{} requests. One unlimited cache would hit {:.1}% of their blocks. Times are in ms.",
        first.requests + first.refused,
        100.0 * first.ideal_hit_rate
    ));
    print_table(runs, &RESULTS);
    if first.overloaded.is_some() {
        print_table(runs, &CAUSES);
    }
    if are_smallest {
        let workers = match [first.prefill_workers, first.decode_workers, first.regular_workers]
            .map(Option::unwrap_or_default)
        {
            [prefill, decode, 0] => format!("{prefill} prefill and {decode} decode"),
            [.., regular] => format!("{regular} regular"),
        };
        output::line(format_args!(
            "\nThe smallest cluster that meets the targets at load {:.2} has {workers} workers.",
            first.load
        ));
    }
}
