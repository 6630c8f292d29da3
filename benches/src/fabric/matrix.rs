//! The pairs of one pattern as a grid, with a row for each sender and a column for each receiver.

use kvgate_audit::render::table;

use super::report::{HostReport, Pair, rate};

pub(super) const STYLE: &str = "<style>
.matrix { overflow-x: auto; }
.matrix th, .matrix td { padding: .2rem .6rem; border: 1px solid var(--line); white-space: nowrap; }
.matrix td { text-align: right; font-variant-numeric: tabular-nums; }
.matrix .bad { background: #d55e00; color: white; font-weight: bold; }
.matrix.dense th, .matrix.dense td { padding: 0 .2rem; font-size: 9px; line-height: 1.3; }
.matrix.dense td { font-size: 0; }
.matrix.dense tr:first-child th { padding: .2rem 0; writing-mode: vertical-rl; }
</style>
";
/// With more hosts, the figures fit neither a terminal nor a page.
const FIGURES_HOSTS_MAX: usize = 16;

pub(super) struct Matrix<'a> {
    title: String,
    /// The factor from GB/s to the title's unit.
    scale: f64,
    best: f64,
    rows: Vec<(String, Vec<Option<&'a Pair>>)>,
}

impl<'a> Matrix<'a> {
    pub(super) fn new(pattern: &str, hosts: &[HostReport], pairs: &'a [Pair]) -> Self {
        let best = pairs.iter().map(|pair| pair.flow.gb_per_s).fold(0.0, f64::max);
        let (unit, scale) = if best < 1.0 { ("MB/s", 1e3) } else { ("GB/s", 1.0) };
        let row = |(number, from): (usize, &HostReport)| {
            let sent =
                Vec::from_iter(pairs.iter().filter(|it| it.from == from.host && it.was_measured()));
            let cell = |to: &HostReport| sent.iter().copied().find(|pair| pair.to == to.host);
            (format!("{number} {}", from.host), hosts.iter().map(cell).collect())
        };
        let title = format!("{unit} in {pattern}, from each row to each column (! fails)");
        Self { title, scale, best, rows: (1..).zip(hosts).map(row).collect() }
    }

    /// No lines, if it is too wide.
    pub(super) fn text(&self) -> Vec<String> {
        if self.rows.len() > FIGURES_HOSTS_MAX {
            return Vec::new();
        }
        let numbers = Vec::from_iter((1..=self.rows.len()).map(|number| format!("{number} ")));
        let columns = Vec::from_iter([""].into_iter().chain(numbers.iter().map(String::as_str)));
        let cell = |pair: &Option<&Pair>| pair.map_or("- ".into(), |pair| self.figure(pair));
        let row = |(name, pairs): &(String, Vec<_>)| {
            [name.clone()].into_iter().chain(pairs.iter().map(cell)).collect()
        };
        let rows = table(&columns, &Vec::from_iter(self.rows.iter().map(row)));
        [vec![self.title.clone()], rows, vec![String::new()]].concat()
    }

    /// Nothing here is escaped: the matrix has only fixed text, figures and the hosts of URLs. Text
    /// from an agent belongs in the page's sections, which are escaped.
    pub(super) fn html(&self) -> String {
        let dense = if self.rows.len() > FIGURES_HOSTS_MAX { " dense" } else { "" };
        let mut html =
            format!("<h2>{}</h2>\n<div class=\"matrix{dense}\"><table>\n<tr><th>", self.title);
        html.extend((1..=self.rows.len()).map(|number| format!("<th>{number}")));
        for (from, (name, pairs)) in (1..).zip(&self.rows) {
            html += &format!("\n<tr><th>{name}");
            for (to, pair) in (1..).zip(pairs) {
                html += &pair.map_or("<td>".into(), |pair| self.cell(from, to, pair));
            }
        }
        html + "\n</table></div>\n"
    }

    fn figure(&self, pair: &Pair) -> String {
        format!("{:.1}{}", pair.flow.gb_per_s * self.scale, if pair.ok { " " } else { "!" })
    }

    fn cell(&self, from: usize, to: usize, pair: &Pair) -> String {
        let p99 = pair.flow.latency_ms.map(|latency| format!(", p99 {:.1} ms", latency.p99));
        let title =
            format!("{from} to {to}: {}{}", rate(pair.flow.gb_per_s), p99.unwrap_or_default());
        let opacity = 0.6 * pair.flow.gb_per_s / self.best.max(f64::MIN_POSITIVE);
        let shade = format!("style=\"background: rgb(0 158 115 / {opacity:.2})\"");
        let look = if pair.ok { &shade } else { "class=\"bad\"" };
        format!("<td {look} title=\"{title}\">{}", self.figure(pair))
    }
}
