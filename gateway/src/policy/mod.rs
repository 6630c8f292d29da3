//! How a worker is picked among those that could serve a request.

mod power_of_two;
mod random;
mod round_robin;

/// The policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyKind {
    /// Each in turn.
    RoundRobin,
    /// Any.
    Random,
    /// The less loaded of two drawn at random.
    PowerOfTwo,
}

impl PolicyKind {
    pub(crate) fn build(self) -> Box<dyn Policy> {
        match self {
            Self::RoundRobin => Box::<round_robin::RoundRobin>::default(),
            Self::Random => Box::new(random::Random),
            Self::PowerOfTwo => Box::new(power_of_two::PowerOfTwo),
        }
    }
}

/// The workers of one role, by index. A policy asks only about those that it considers.
pub(crate) struct Candidates<'a> {
    pub(crate) count: usize,
    pub(crate) is_eligible: &'a dyn Fn(usize) -> bool,
    pub(crate) load: &'a dyn Fn(usize) -> usize,
}

pub(crate) trait Policy: Send + Sync {
    /// An eligible worker, if there is any.
    fn pick(&self, candidates: &Candidates<'_>) -> Option<usize>;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each worker's share of the picks, in tenths, when workers 1 to 3 are out and 0 is loaded.
    fn shares(kind: PolicyKind) -> [u32; 6] {
        let (policy, mut counts) = (kind.build(), [0; 6]);
        let (is_eligible, load) =
            (&|index| !(1..4).contains(&index), &|index| usize::from(index == 0));
        for _ in 0..30_000 {
            counts[policy.pick(&Candidates { count: 6, is_eligible, load }).unwrap()] += 1;
        }
        assert_eq!(policy.pick(&Candidates { count: 6, is_eligible: &|_| false, load }), None);
        assert_eq!(policy.pick(&Candidates { count: 0, is_eligible, load }), None);
        counts.map(|count| count / 3000)
    }

    #[test]
    fn the_share_of_workers_that_are_out_is_spread_evenly() {
        assert_eq!(shares(PolicyKind::RoundRobin), [3, 0, 0, 0, 3, 3]);
        assert_eq!(shares(PolicyKind::Random), [3, 0, 0, 0, 3, 3]);
        assert_eq!(shares(PolicyKind::PowerOfTwo)[..4], [0; 4]);
    }
}
