//! Searches over runs: for the highest load that a cluster takes, and for the smallest cluster.

use std::ops::RangeInclusive;

use super::{
    cluster::{Cluster, Shape},
    report::Report,
    simulation::Simulator,
};

/// A cluster meets its targets if this share of the requests do.
const GOODPUT_MIN: f64 = 0.9;
const LOADS: RangeInclusive<f64> = 0.01..=1e4;
/// The capacity is found to within this factor.
const LOAD_PRECISION: f64 = 1.02;
const WORKERS_MAX: usize = 256;

impl Simulator<'_> {
    fn meets_targets(&self, cluster: &Cluster) -> bool {
        self.run(cluster).goodput >= Some(GOODPUT_MIN)
    }

    /// The run at the cluster's capacity, or at the lowest load if it meets its targets at none.
    pub fn run_at_capacity(&self, cluster: &Cluster) -> Report {
        let at = |load| Cluster { load, ..cluster.clone() };
        let mut good = None;
        let mut bad = None;
        let mut load = cluster.load;
        loop {
            *(if self.meets_targets(&at(load)) { &mut good } else { &mut bad }) = Some(load);
            load = match (good, bad) {
                (Some(good), Some(bad)) if bad > good * LOAD_PRECISION => f64::sqrt(good * bad),
                (Some(good), None) if good < *LOADS.end() => LOADS.end().min(good * 2.0),
                (None, Some(bad)) if bad > *LOADS.start() => LOADS.start().max(bad / 2.0),
                _ => break,
            };
        }
        Report { capacity_load: Some(good.unwrap_or(0.0)), ..self.run(&at(good.unwrap_or(load))) }
    }

    /// The fewest workers, up to 256 of a role, that meet the targets: with prefill and decode
    /// apart, and with regular workers. The smaller comes first.
    pub fn smallest_shapes(&self, cluster: &Cluster) -> Vec<Shape> {
        let meets = |shape| self.meets_targets(&Cluster { shape, ..cluster.clone() });
        let regular = |regular| Shape { regular, ..Shape::default() };
        let regular = fewest(WORKERS_MAX, |count| meets(regular(count))).map(regular);
        let mut shapes = Vec::from_iter(smallest_split(meets).into_iter().chain(regular));
        shapes.sort_by_key(|shape| shape.total());
        shapes
    }
}

/// Tries each number of prefill workers: with more of them, more of the TTFT target is left for
/// decode, so fewer decode workers may be enough.
fn smallest_split(meets: impl Fn(Shape) -> bool) -> Option<Shape> {
    let split = |prefill, decode| Shape { prefill, decode, regular: 0 };
    let prefill_min = fewest(WORKERS_MAX, |count| meets(split(count, WORKERS_MAX)))?;
    let decode_min = fewest(WORKERS_MAX, |count| meets(split(WORKERS_MAX, count)))?;
    let mut best =
        split(prefill_min, fewest(WORKERS_MAX, |count| meets(split(prefill_min, count)))?);
    for prefill in prefill_min + 1..=WORKERS_MAX {
        if prefill + decode_min >= best.total() {
            break;
        }
        let decode_max = best.total() - prefill - 1;
        if meets(split(prefill, decode_max)) {
            best = split(prefill, fewest(decode_max, |count| meets(split(prefill, count)))?);
        }
    }
    Some(best)
}

/// The lowest count from 1 to `limit` that is enough, if more are never worse.
fn fewest(limit: usize, is_enough: impl Fn(usize) -> bool) -> Option<usize> {
    let mut too_few = 0;
    let mut enough = 1;
    while !is_enough(enough) {
        if enough == limit {
            return None;
        }
        too_few = enough;
        enough = limit.min(2 * enough);
    }
    while enough - too_few > 1 {
        let middle = usize::midpoint(too_few, enough);
        *(if is_enough(middle) { &mut enough } else { &mut too_few }) = middle;
    }
    Some(enough)
}
