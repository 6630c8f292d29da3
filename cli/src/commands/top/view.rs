//! What `top` shows. It fits 80 columns, and what is wrong comes first in each table.

use std::cmp::Reverse;

use kvgate_audit::render::{size, table, time};
use kvgate_http::Origin;
use kvgate_protocol::prometheus::Scrape;

use super::{
    sample::Sample,
    table::{Row, Table, name, short_size, short_time},
    transfers,
};
use crate::{output::printable, workers::Worker};

const COLUMNS: usize = 80;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tone {
    Plain,
    Head,
    Bad,
}

pub(super) struct Line {
    pub(super) tone: Tone,
    pub(super) text: String,
}

impl Line {
    pub(super) fn new(tone: Tone, text: impl AsRef<str>) -> Self {
        Self { tone, text: printable(text.as_ref()).replace('\n', " ") }
    }
}

/// Renders `now`, with rates since `earlier`. The tables are shortened to fit about `rows` lines.
pub(super) fn of(url: &Origin, earlier: &Sample, now: &Sample, rows: usize) -> Vec<Line> {
    let seconds = (now.taken - earlier.taken).as_secs_f64();
    let mut lines =
        vec![Line::new(Tone::Head, format!("kvgate at {url}, over the last {seconds:.0} s"))];
    let (window, seconds) = (now.series.since(&earlier.series), seconds.max(1e-3));
    lines.extend(summary(now, &window, seconds));

    let mut tables = vec![
        transfers::table(now, &window, seconds),
        memory(&now.workers),
        pools(&now.series),
        workers(&now.workers, &window),
    ];
    tables.retain(|table| !table.rows.is_empty());
    let count = tables.len();
    for (index, table) in tables.into_iter().enumerate() {
        // Each table takes a blank line and a header. The rows that it does not need go to the next table.
        let room = (rows.saturating_sub(lines.len()) / (count - index)).saturating_sub(2).max(1);
        lines.push(Line::new(Tone::Plain, ""));
        lines.extend(lines_of(table, room));
    }
    lines
}

/// The header, and `room` lines at most below it.
fn lines_of(Table { columns, mut rows }: Table, room: usize) -> Vec<Line> {
    rows.sort_by_key(|row| !row.is_bad);
    let shown = if rows.len() > room { room - 1 } else { rows.len() };
    let hidden = rows.split_off(shown).len();
    let cells = Vec::from_iter(rows.iter().map(|row| row.cells.clone()));
    let mut texts = table(columns, &cells).into_iter();
    let mut lines = Vec::from_iter(texts.next().map(|header| Line::new(Tone::Head, header)));
    for (row, text) in rows.iter().zip(texts) {
        let text = match &row.note {
            Some(note) => format!("{text}: {note}").chars().take(COLUMNS).collect(),
            None => text,
        };
        lines.push(Line::new(if row.is_bad { Tone::Bad } else { Tone::Plain }, text));
    }
    lines.extend((hidden > 0).then(|| Line::new(Tone::Plain, format!("and {hidden} more"))));
    lines
}

fn summary(now: &Sample, window: &Scrape, seconds: f64) -> Vec<Line> {
    let sum = |of: fn(&Worker) -> u64| now.workers.iter().map(of).sum::<u64>();
    let prefill = sum(|worker| if worker.is_prefill() { worker.load } else { 0 });
    let leases = sum(|worker| worker.leases);
    // Decode's load also counts the requests that are still in prefill or in their hand-off.
    let decode = sum(|worker| worker.load).saturating_sub(2 * prefill + leases);
    let queued = now.series.sum("kvgate_requests_queued").unwrap_or(0.0);
    let spread = |histogram| match [0.5, 0.99].map(|share| window.quantile(histogram, share)) {
        [Some(p50), Some(p99)] => format!("p50 {:.1} ms, p99 {:.1} ms", p50 * 1e3, p99 * 1e3),
        _ => "-".into(),
    };
    let list = |sums: &[(&str, f64)], show: &dyn Fn(&str, f64) -> String| {
        let parts: Vec<_> =
            sums.iter().take(3).map(|&(name, sum)| show(name, sum / seconds)).collect();
        if parts.is_empty() { "-".into() } else { parts.join(", ") }
    };
    let rates = |sums: &[(&str, f64)]| list(sums, &|name, rate| format!("{rate:.1}/s {name}"));
    let ends = window.by("kvgate_requests_total", "outcome");
    let mut transfers = window.by("kvgate_transfers_total", "outcome");
    let mut lanes = list(&window.by("kvgate_transfer_bytes_total", "lane"), &|lane, bytes| {
        format!("{}/s on {lane}", size(bytes as u64))
    });
    // The engines' counters cover the same transfers in less detail, so they are only a fallback.
    let counted = transfers::total(window);
    if transfers.is_empty() && !counted.is_empty() {
        transfers.extend([("ok", counted.ok as f64), ("failed", counted.failed as f64)]);
        transfers.retain(|&(_, count)| count > 0.0);
        lanes = format!("{}/s", size((counted.bytes as f64 / seconds) as u64));
    }
    let tone = |sums: &[(&str, f64)]| {
        let is_fine = sums
            .iter()
            .all(|(name, _)| ["ok", "rejected", "client_left", "cancelled"].contains(name));
        if is_fine { Tone::Plain } else { Tone::Bad }
    };
    let mut lines = Vec::new();
    let mut add =
        |tone, label: &str, text: String| lines.push(Line::new(tone, format!("{label:<13}{text}")));
    let stages = format!(
        "{queued} queued, {prefill} in prefill, {leases} with an open lease, {decode} in decode"
    );
    add(Tone::Plain, "Requests", stages);
    add(tone(&ends), "Ended", rates(&ends));
    add(Tone::Plain, "First token", spread("kvgate_ttft_seconds"));
    add(tone(&transfers), "Transfers", rates(&transfers));
    add(Tone::Plain, "KV moved", lanes);
    let by_class = now.series.by("kvgate_class_requests_queued", "class");
    let by_class = Vec::from_iter(by_class.iter().map(|(class, count)| format!("{count} {class}")));
    if !by_class.is_empty() {
        let wait = spread("kvgate_queue_seconds");
        add(Tone::Plain, "Queue", format!("{}; wait {wait}", by_class.join(", ")));
    }
    let tenants = window.by("kvgate_tenant_tokens_total", "tenant");
    if !tenants.is_empty() {
        let busiest = list(&tenants, &|tenant, rate| format!("{rate:.0} {tenant:.12}"));
        add(Tone::Plain, "Tokens/s", busiest);
    }
    let late = now.series.sum("kvgate_late_reads_total").unwrap_or(0.0);
    if late > 0.0 {
        add(Tone::Bad, "Late reads", format!("{late}: a decode stalled, and requests ran again"));
    }
    lines
}

fn workers(workers: &[Worker], window: &Scrape) -> Table {
    let pages = window.split_by(["worker", "role"]);
    let mut workers: Vec<_> = workers.iter().collect();
    workers.sort_by_key(|worker| (!worker.is_prefill(), Reverse(worker.load)));
    let rows = workers.into_iter().map(|worker| {
        let state = match worker {
            Worker { is_healthy: false, .. } => "down",
            Worker { breaker_open: true, .. } => "failing",
            Worker { recomputing: true, .. } => "recomputing",
            Worker { state, .. } => state,
        };
        let page = pages.get(&[&*worker.url, &*worker.worker_type]);
        let errors = page.and_then(|page| page.sum("kvgate_worker_errors_total")).unwrap_or(0.0);
        let histogram = match worker.is_prefill() {
            true => "kvgate_worker_prefill_seconds",
            false => "kvgate_worker_request_seconds",
        };
        let latency = |share| {
            page.and_then(|page| page.quantile(histogram, share)).map_or("-".into(), short_time)
        };
        let mut cells = vec![name(&worker.url), worker.worker_type.clone(), state.into()];
        if worker.problem.is_none() {
            cells.extend([worker.load.to_string(), worker.leases.to_string()]);
            cells.extend([latency(0.5), latency(0.99), errors.to_string()]);
        }
        let is_bad = matches!(state, "down" | "failing" | "recomputing") || errors > 0.0;
        Row { is_bad, cells, note: worker.problem.clone() }
    });
    let columns = &["WORKER", "ROLE", "STATE", "LOAD", "LEASES", "P50", "P99", "ERRORS"];
    Table { columns, rows: rows.collect() }
}

fn pools(series: &Scrape) -> Table {
    let value = |name, labels: &Vec<_>| {
        let sample = series.samples(name).find(|sample| sample.labels == *labels);
        sample.map_or(0.0, |sample| sample.value)
    };
    let mut rows = Vec::from_iter(series.samples("kvgate_pool_workers").filter_map(|pool| {
        let wanted = value("kvgate_pool_workers_wanted", &pool.labels);
        let cells = vec![
            name(pool.label("model")?),
            pool.label("role")?.into(),
            pool.value.to_string(),
            wanted.to_string(),
            value("kvgate_pool_requests_waiting", &pool.labels).to_string(),
            format!("{:.0}%", 100.0 * value("kvgate_pool_saturation", &pool.labels)),
        ];
        (pool.value + wanted > 0.0).then(|| Row::new(wanted > pool.value, cells))
    }));
    rows.sort_by(|left, right| left.cells.cmp(&right.cells));
    Table { columns: &["MODEL", "ROLE", "WORKERS", "WANTED", "WAITING", "SATURATION"], rows }
}

fn memory(workers: &[Worker]) -> Table {
    let rows = workers.iter().filter_map(|worker| {
        let memory = worker.memory.as_ref()?;
        let cells = [
            name(&worker.url),
            memory.verdict.replace("inconclusive", "too soon"),
            short_size(memory.held_bytes as f64),
            short_size(memory.growth_bytes_per_min),
            short_size(memory.registered_bytes as f64),
            short_size(memory.unaccounted_bytes as f64),
            memory.seconds_left.map_or("-".into(), time),
        ];
        Some(Row::new(memory.verdict == "growing", cells))
    });
    let columns =
        &["DECODE'S MEMORY", "TREND", "HELD", "PER MIN", "REGISTERED", "UNOWNED", "OOM IN"];
    Table { columns, rows: rows.collect() }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_large_fleet_fits_a_small_terminal_and_its_bad_news_shows() {
        let worker = |index: u64| {
            let is_bad = index == 333;
            let memory = json!({"verdict": if is_bad { "growing" } else { "inconclusive" }, "held_bytes": 999_u64 << 30,
                "growth_bytes_per_min": 9e8, "registered_bytes": 9_u64 << 30, "unaccounted_bytes": 9 << 20, "seconds_left": 7000});
            serde_json::from_value(json!({
                "url": format!("http://decode-{index}.models.svc.cluster.local:8000"), "worker_type": "decode",
                "is_healthy": !is_bad, "problem": is_bad.then(|| "\x1b[2J".repeat(30)), "state": "draining",
                "breaker_open": false, "recomputing": index == 444, "load": 4096, "leases": 0, "models": [], "memory": memory,
                "pairs": [{"prefill": "http://10.200.200.200:8000", "why": "slow"}],
            }))
        };
        let workers = (0..500).map(worker).collect::<Result<_, _>>().unwrap();
        let sample = Sample { taken: Instant::now(), series: Scrape::parse(""), workers };
        let lines = of(&"localhost:1".parse().unwrap(), &sample, &sample, 24);
        assert_eq!(lines.len(), 24);
        for Line { text, .. } in &lines {
            assert!(text.chars().count() <= 80 && !text.contains('\x1b'), "{text}");
        }
        let bad = lines
            .iter()
            .filter(|line| line.tone == Tone::Bad && line.text.starts_with("decode-333"));
        assert_eq!(bad.count(), 2);
    }
}
