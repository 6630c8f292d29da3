//! Finds the fewest hosts and links that explain the bad pairs. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use super::schedule::Link;

/// A host is to blame once this share of its pairs is bad, in either direction.
const BAD_SHARE_MIN: f64 = 0.75;
/// A rate below this share of the fleet's is an outlier. A card at half speed must be one.
pub(super) const OUTLIER_SHARE: f64 = 0.6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Culprit {
    /// Every pair is bad.
    Everything,
    Host {
        host: usize,
        sending: bool,
        receiving: bool,
    },
    Link {
        link: Link,
        both_ways: bool,
    },
}

/// The rate of the fleet's healthy pairs. It is the upper quartile and not the median, since one
/// slow host among three slows most pairs.
pub(super) fn usual_rate(rates: impl Iterator<Item = f64>) -> f64 {
    let mut rates: Vec<_> = rates.filter(|&rate| rate > 0.0).collect();
    rates.sort_by(f64::total_cmp);
    rates.get((rates.len() * 3).div_ceil(4).saturating_sub(1)).copied().unwrap_or(0.0)
}

/// `is_bad` has every pair that was measured. Each culprit comes with the bad pairs that it explains.
pub(super) fn explain(mut is_bad: BTreeMap<Link, bool>) -> Vec<(Culprit, Vec<Link>)> {
    if is_bad.len() > 2 && is_bad.values().all(|&bad| bad) {
        return vec![(Culprit::Everything, is_bad.into_keys().collect())];
    }
    let mut culprits = Vec::new();
    while let Some((host, culprit)) = worst_host(&is_bad) {
        let its_pairs = is_bad.extract_if(.., |link, _| link.touches(host));
        culprits.push((culprit, its_pairs.filter(|&(_, bad)| bad).map(|(link, _)| link).collect()));
    }
    let mut bad: BTreeSet<_> = is_bad.into_iter().filter(|it| it.1).map(|it| it.0).collect();
    while let Some(link) = bad.pop_first() {
        let back = bad.take(&link.reversed());
        let culprit = Culprit::Link { link, both_ways: back.is_some() };
        culprits.push((culprit, [link].into_iter().chain(back).collect()));
    }
    culprits
}

fn worst_host(is_bad: &BTreeMap<Link, bool>) -> Option<(usize, Culprit)> {
    #[derive(Default)]
    struct Count {
        bad: usize,
        all: usize,
    }
    let mut counts = BTreeMap::<usize, (Count, Count)>::new();
    let add = |count: &mut Count, bad| {
        count.bad += usize::from(bad);
        count.all += 1;
    };
    for (link, &bad) in is_bad {
        add(&mut counts.entry(link.from).or_default().0, bad);
        add(&mut counts.entry(link.to).or_default().1, bad);
    }
    // With one bad peer, the fault may as well be the peer's or the link's.
    let fails = |it: &Count| it.bad >= 2 && it.bad as f64 >= BAD_SHARE_MIN * it.all as f64;
    let failing = counts.iter().filter(|(_, (sent, received))| fails(sent) || fails(received));
    let (&host, (sent, received)) = failing.max_by_key(|(_, it)| it.0.bad + it.1.bad)?;
    Some((host, Culprit::Host { host, sending: fails(sent), receiving: fails(received) }))
}

#[cfg(test)]
mod tests {
    use super::{super::schedule::between, *};

    fn culprits(count: usize, is_bad: impl Fn(usize, usize) -> bool) -> Vec<Culprit> {
        let hosts = Vec::from_iter(0..count);
        let pairs = between(&hosts, &hosts).into_iter().map(|it| (it, is_bad(it.from, it.to)));
        explain(pairs.collect()).into_iter().map(|(culprit, _)| culprit).collect()
    }

    fn host(host: usize, sending: bool, receiving: bool) -> Culprit {
        Culprit::Host { host, sending, receiving }
    }

    fn link(from: usize, to: usize, both_ways: bool) -> Culprit {
        Culprit::Link { link: Link { from, to }, both_ways }
    }

    #[test]
    fn one_fault_has_one_culprit_in_a_fleet_of_any_size() {
        for count in 3..10 {
            assert_eq!(culprits(count, |_, _| false), []);
            assert_eq!(culprits(count, |_, _| true), [Culprit::Everything]);
            assert_eq!(culprits(count, |from, to| from == 1 || to == 1), [host(1, true, true)]);
            assert_eq!(culprits(count, |_, to| to == 2), [host(2, false, true)]);
            assert_eq!(culprits(count, |from, to| (from, to) == (2, 0)), [link(2, 0, false)]);
            assert_eq!(culprits(count, |from, to| from + to == 1), [link(0, 1, true)]);
        }
        assert_eq!(culprits(2, |_, _| true), [link(0, 1, true)]);
    }

    #[test]
    fn faults_at_once_are_told_apart() {
        let is_bad = |from, to| from == 5 || to == 5 || from == 4 || from + to == 1;
        let expected = [host(5, true, true), host(4, true, false), link(0, 1, true)];
        assert_eq!(culprits(6, is_bad), expected);
    }

    #[test]
    fn the_usual_rate_is_that_of_healthy_pairs() {
        assert_eq!(usual_rate([1.0, 1.0, 1.0, 1.0, 9.0, 10.0, 0.0].into_iter()), 9.0);
        assert_eq!(usual_rate([0.0].into_iter()), 0.0);
    }
}
