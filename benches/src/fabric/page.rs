//! A survey's report, for people: as text, and as one self-contained HTML page.

use kvgate_audit::render::{self, Content, Section, size, table};

use super::{
    matrix::{self, Matrix},
    report::{HostReport, Pair, Report, listed, median, rate},
};
use crate::Percentiles;

/// The table of errors shows this many pairs. The JSON report has them all.
const TROUBLED_PAIRS_MAX: usize = 32;
const HEADLINE_SUSPECTS_MAX: usize = 3;

struct Table {
    title: &'static str,
    columns: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

impl Report {
    /// For the terminal.
    pub fn text(&self) -> String {
        let mut lines = Matrix::new(self.name(), &self.hosts, &self.pairs).text();
        for Table { title, columns, rows } in self.tables().filter(|it| !it.rows.is_empty()) {
            lines.push(title.into());
            lines.extend(table(columns, &rows));
            lines.push(String::new());
        }
        lines.push(self.headline());
        lines.extend(self.suspects.iter().map(|suspect| format!("- {suspect}")));
        lines.join("\n")
    }

    /// One page, which has no script and loads nothing.
    pub fn html(&self) -> String {
        let patterns = self.patterns.iter().map(|it| (it.name.as_str(), &it.pairs));
        let matrices = [(self.name(), &self.pairs)].into_iter().chain(patterns);
        let mut figure = matrix::STYLE.to_owned();
        figure.extend(matrices.map(|(name, pairs)| Matrix::new(name, &self.hosts, pairs).html()));
        let devices = Table {
            title: "Devices",
            columns: &["host", "kernel", "kvgate", "devices"],
            rows: self.hosts.iter().map(device_row).collect(),
        };
        let tables = self.tables().chain([devices]).map(|Table { title, columns, rows }| Section {
            title,
            content: Content::Table(columns.into(), rows),
        });
        let suspects =
            Section { title: "Suspects", content: Content::Notes(self.suspects.clone()) };
        // The matrices come before the sections, so the headline says where to look in them.
        let subjects = self.suspects.iter().filter_map(|suspect| suspect.split(": ").next());
        let headline = match Vec::from_iter(subjects.take(HEADLINE_SUSPECTS_MAX)).join("; ") {
            subjects if subjects.is_empty() => self.headline(),
            subjects => format!("{}. Suspect {subjects}", self.headline()),
        };
        let sections = Vec::from_iter([suspects].into_iter().chain(tables));
        render::document(if self.ok { "passed" } else { "failed" }, &headline, &figure, &sections)
    }

    fn name(&self) -> &'static str {
        if self.soak { "soak" } else { "pairs" }
    }

    fn headline(&self) -> String {
        let passed = self.pairs.iter().filter(|pair| pair.ok).count();
        format!(
            "{}: {passed} of {} pairs of {} hosts are good, with {} x {} blocks of {} in a round",
            if self.ok { "Passed" } else { "Failed" },
            self.pairs.len(),
            self.hosts.len(),
            self.shape.concurrency,
            self.shape.blocks,
            size(self.shape.block_size as u64),
        )
    }

    fn tables(&self) -> impl Iterator<Item = Table> {
        let mut patterns = Vec::from_iter(pattern_row(self.name(), &self.pairs, None));
        let others = self.patterns.iter();
        patterns
            .extend(others.filter_map(|it| pattern_row(&it.name, &it.pairs, it.total_gb_per_s)));
        let troubled = self.pairs.iter().filter(|Pair { flow, .. }| {
            flow.wrong_bytes > 0 || flow.outages > 0 || !flow.errors.is_empty()
        });
        let tables = [
            Table {
                title: "The median pair of each pattern",
                columns: &[
                    "pattern", "pairs", "rate", "alone", "p50 ms", "alone", "p99 ms", "alone",
                    "in all",
                ],
                rows: patterns,
            },
            Table {
                title: "Errors",
                columns: &["from", "to", "wrong bytes", "failed transfers", "outages", "longest"],
                rows: troubled.take(TROUBLED_PAIRS_MAX).map(error_row).collect(),
            },
            Table {
                title: "Hosts",
                columns: &[
                    "host",
                    "name",
                    "transport",
                    "ledger",
                    "memory",
                    "error counters that rose",
                ],
                rows: self.hosts.iter().map(host_row).collect(),
            },
        ];
        tables.into_iter()
    }
}

fn pattern_row(name: &str, pairs: &[Pair], total: Option<f64>) -> Option<Vec<String>> {
    let Pair { flow, alone, .. } = median(pairs)?;
    let count = pairs.iter().filter(|pair| pair.was_measured()).count();
    let mut row = vec![name.into(), count.to_string()];
    let rates = [Some(flow.gb_per_s), alone.as_ref().map(|alone| alone.gb_per_s)];
    row.extend(rates.map(|it| it.map_or("-".into(), rate)));
    let latencies = [flow.latency_ms, alone.as_ref().and_then(|alone| alone.latency_ms)];
    for pick in [|it: Percentiles| it.p50, |it: Percentiles| it.p99] {
        row.extend(latencies.map(|it| it.map_or("-".into(), |it| format!("{:.1}", pick(it)))));
    }
    row.push(total.map_or("-".into(), rate));
    Some(row)
}

fn error_row(Pair { from, to, flow, .. }: &Pair) -> Vec<String> {
    let longest =
        format!("{:.1} s{}", flow.recovery_seconds, if flow.down { ", still down" } else { "" });
    let (wrong_bytes, outages) = (flow.wrong_bytes.to_string(), flow.outages.to_string());
    vec![from.clone(), to.clone(), wrong_bytes, listed(&flow.errors), outages, longest]
}

fn host_row(host: &HostReport) -> Vec<String> {
    let transport = host.prepared.as_ref().map(|it| match listed(&it.libraries).as_str() {
        "" => it.transport.to_string(),
        libraries => format!("{} ({libraries})", it.transport),
    });
    let ledger = host.ledger.as_ref().map(|it| if it.balanced { "balanced" } else { "leaks" });
    vec![
        host.host.clone(),
        host.facts.hostname.clone(),
        transport.unwrap_or_else(|| "-".into()),
        ledger.unwrap_or("-").into(),
        host.memory.map_or("-", |trend| trend.verdict.name()).into(),
        listed(&host.facts.error_counters),
    ]
}

fn device_row(HostReport { host, facts, .. }: &HostReport) -> Vec<String> {
    let devices = Vec::from_iter(facts.devices.iter().map(|(name, it)| format!("{name} ({it})")));
    vec![host.clone(), facts.kernel.clone(), facts.kvgate.clone(), devices.join("; ")]
}
