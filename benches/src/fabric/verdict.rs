//! Which pairs pass, and the words for what is to blame. There is no I/O here.

use std::collections::BTreeMap;

use kvgate_audit::render;

use super::{
    blame::{self, Culprit, OUTLIER_SHARE},
    flow::Flow,
    report::{HostReport, listed, rate},
    schedule::Link,
};

pub(super) type Flows = BTreeMap<Link, Flow>;
/// Each pair that was measured, with what is wrong with it.
pub(super) type Problems = BTreeMap<Link, Option<String>>;

/// What a pair must do to pass, besides moving the right bytes without an error.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    /// The least rate, in 10^9 bytes a second. By default, outliers fail.
    pub min_gb_per_s: Option<f64>,
    /// The lane that must carry the blocks.
    pub lane: Option<String>,
}

/// The criteria, as they apply to one pattern.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    pub(super) min_gb_per_s: f64,
    pub(super) lane: Option<&'a str>,
    /// Whether any outage fails a pair, and not only one that ends in an error.
    pub(super) counts_stalls: bool,
    /// Whether faults are injected, so that a pair only has to recover from its errors.
    pub(super) expects_errors: bool,
}

impl Criteria {
    /// A judge for pairs that were measured alone. By default, the least rate is derived from the
    /// rates in `fleet`.
    pub(super) fn judge<'a>(&self, fleet: impl Iterator<Item = &'a Flow>) -> Judge<'_> {
        let outliers = || OUTLIER_SHARE * blame::usual_rate(fleet.map(|flow| flow.gb_per_s));
        Judge {
            min_gb_per_s: self.min_gb_per_s.unwrap_or_else(outliers),
            lane: self.lane.as_deref(),
            counts_stalls: false,
            expects_errors: false,
        }
    }
}

impl Judge<'_> {
    pub(super) fn problem(&self, flow: &Flow) -> Option<String> {
        let Flow { wrong_bytes, outages, recovery_seconds, lane, .. } = flow;
        let is_tolerated = self.expects_errors && !flow.down && flow.bytes > 0;
        Some(if *wrong_bytes > 0 {
            format!("{wrong_bytes} bytes arrived wrong")
        } else if let Some(error) = flow.last_error.as_ref().filter(|_| !is_tolerated) {
            format!("transfers failed ({}): {error}", listed(&flow.errors))
        } else if *outages > 0 && self.counts_stalls && !is_tolerated {
            format!("nothing came through for {recovery_seconds:.1} s")
        } else if let Some(wanted) = self.lane.filter(|wanted| wanted != lane) {
            format!("the lane is {lane}, not {wanted}")
        } else if flow.gb_per_s < self.min_gb_per_s {
            format!("{} on lane {lane}, below {}", rate(flow.gb_per_s), rate(self.min_gb_per_s))
        } else {
            return None;
        })
    }

    pub(super) fn problems(&self, flows: &Flows) -> Problems {
        flows.iter().map(|(&link, flow)| (link, self.problem(flow))).collect()
    }
}

/// Names what explains the problems of `pairs`, and of the same pairs on each of the `rails` alone.
pub(super) fn suspects(hosts: &[HostReport], pairs: Problems, rails: Vec<Problems>) -> Vec<String> {
    let mut suspects: Vec<_> = hosts.iter().filter_map(problem_of_host).collect();
    // A host that was lost says nothing of its peers.
    let is_live = |link: &Link| [link.from, link.to].iter().all(|&it| hosts[it].problem.is_none());
    // A rail is to blame only where another rail between the same hosts is good.
    let on_rails = |link: Link| rails.iter().filter_map(move |rail| rail.get(&link));
    let has_good_rail = |link| on_rails(link).any(Option::is_none);
    let bad_rail = |link| on_rails(link).flatten().next();

    let whole = pairs.into_iter().filter(|(link, _)| is_live(link));
    let whole = whole.map(|(link, problem)| match bad_rail(link) {
        Some(_) if has_good_rail(link) => (link, None),
        on_rail => (link, problem.or(on_rail.cloned())),
    });
    suspects.extend(describe(hosts, &whole.collect(), None));
    for (index, rail) in rails.iter().enumerate() {
        let mut rail = rail.clone();
        rail.retain(|link, _| is_live(link) && has_good_rail(*link));
        suspects.extend(describe(hosts, &rail, Some(index)));
    }
    suspects
}

fn problem_of_host(host: &HostReport) -> Option<String> {
    let leaks = host.ledger.as_ref().filter(|ledger| !ledger.balanced);
    let leaks = leaks.map(|ledger| format!("its ledger still holds {}", listed(&ledger.leaks)));
    let growth = host.memory.filter(|trend| trend.is_growing());
    let growth = growth.map(|it| format!("it grows by {}", render::rate(it.growth_bytes_per_min)));
    let problems = Vec::from_iter([host.problem.clone(), leaks, growth].into_iter().flatten());
    (!problems.is_empty()).then(|| format!("host {}: {}", host.host, problems.join(", and ")))
}

fn describe(hosts: &[HostReport], problems: &Problems, rail: Option<usize>) -> Vec<String> {
    let name = |host: usize| &hosts[host].host;
    let of_rail = rail.map(|index| format!("rail {index} of ")).unwrap_or_default();
    let describe = |(culprit, links): (Culprit, Vec<Link>)| {
        let subject = match culprit {
            Culprit::Everything => "the whole fabric".into(),
            Culprit::Host { host, sending, receiving } => {
                let device = rail.and_then(|index| hosts[host].prepared.as_ref()?.rails.get(index));
                let device = device.map(|device| format!(" ({device})")).unwrap_or_default();
                let side = match (sending, receiving) {
                    (true, false) => ", when it sends",
                    (false, true) => ", when it receives",
                    _ => "",
                };
                format!("host {}{device}{side}", name(host))
            }
            Culprit::Link { link, both_ways } => {
                let arrow = if both_ways { "<->" } else { "->" };
                format!("link {} {arrow} {}", name(link.from), name(link.to))
            }
        };
        let example = links.iter().find_map(|link| problems[link].as_deref()).unwrap_or_default();
        match links.len() {
            1 => format!("{of_rail}{subject}: {example}"),
            count => format!("{of_rail}{subject}: {count} bad pairs, such as: {example}"),
        }
    };
    let is_bad = problems.iter().map(|(&link, problem)| (link, problem.is_some()));
    blame::explain(is_bad.collect()).into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::{super::schedule::between, *};

    fn where_bad(is_bad: impl Fn(Link) -> bool) -> Problems {
        let links = between(&[0, 1, 2, 3], &[0, 1, 2, 3]).into_iter();
        links.map(|link| (link, is_bad(link).then(|| "slow".into()))).collect()
    }

    #[test]
    fn a_rail_is_named_in_place_of_its_host_unless_all_its_rails_are_bad() {
        let host = |name: &str| HostReport { host: name.into(), ..HostReport::default() };
        let hosts = ["a", "b", "c", "d"].map(host);
        let [none, all, of_b] = [|_| false, |_| true, |link: Link| link.touches(1)].map(where_bad);
        assert_eq!(
            suspects(&hosts, of_b.clone(), vec![none.clone(), of_b.clone()]),
            ["rail 1 of host b: 6 bad pairs, such as: slow"]
        );
        assert_eq!(
            suspects(&hosts, of_b.clone(), vec![of_b.clone(), of_b]),
            ["host b: 6 bad pairs, such as: slow"]
        );
        assert_eq!(
            suspects(&hosts, none.clone(), vec![all, none]),
            ["rail 0 of the whole fabric: 12 bad pairs, such as: slow"]
        );
    }
}
