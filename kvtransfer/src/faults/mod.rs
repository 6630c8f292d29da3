//! Fault injection: a decorator over any transport, driven by a seeded plan.

mod decorator;
mod plan;
mod reads;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use metrics::{counter, gauge};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

pub(crate) use self::decorator::start;
pub use self::plan::{FaultKind, FaultPlan, FaultRule, FaultSite, PlanError};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
const DEFAULT_TIME: Duration = Duration::from_millis(100);
const DEFAULT_LEAK_BYTES: u64 = 1 << 20;
/// What a rule without a `limit` may leak.
const DEFAULT_LEAK_TOTAL: u64 = 1 << 30;

/// The plan in force for a [link](crate::LinkConfig::faults). Clones share it.
#[derive(Clone)]
pub struct Faults {
    sites: Arc<[FaultSite]>,
    armed: Arc<Mutex<Vec<Armed>>>,
}

/// Each rule has dice of its own, so that other operations do not shift its sequence.
struct Armed {
    rule: FaultRule,
    dice: Xoshiro256PlusPlus,
    seen: u64,
    injected: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Call,
    Reply,
    Read,
    Register,
}

/// A fault that has been drawn for one operation.
#[derive(Clone, Copy)]
struct Fault {
    kind: FaultKind,
    time: Duration,
    size: u64,
    /// Picks the place, where the kind needs one.
    place: u64,
}

impl Operation {
    fn can_suffer(self, kind: FaultKind) -> bool {
        match kind {
            FaultKind::Delay => self != Self::Register,
            FaultKind::DropMessage => matches!(self, Self::Call | Self::Reply),
            FaultKind::RepeatMessage | FaultKind::LostPeer => self == Self::Call,
            FaultKind::FailedRegistration => self == Self::Register,
            FaultKind::Stall
            | FaultKind::ShortRead
            | FaultKind::FlipBit
            | FaultKind::LateWrite
            | FaultKind::StaleKey
            | FaultKind::QueuePairError
            | FaultKind::LeakRegion => self == Self::Read,
        }
    }
}

impl Armed {
    fn roll(&mut self) -> Option<Fault> {
        let FaultRule { kind, rate, every, limit, time, size, .. } = self.rule;
        let (chance, place) = (self.dice.random::<f64>(), self.dice.random());
        let size = size.map_or(DEFAULT_LEAK_BYTES, |size| size.0);
        let limit = limit.or((kind == FaultKind::LeakRegion).then(|| DEFAULT_LEAK_TOTAL / size));
        self.seen += 1;
        let hits = chance < rate.unwrap_or(1.0)
            && self.seen.is_multiple_of(every.unwrap_or(1))
            && limit.is_none_or(|limit| self.injected < limit);
        hits.then(|| Fault { kind, time: time.unwrap_or(DEFAULT_TIME), size, place })
    }
}

impl Faults {
    /// No faults yet, for a process that is at these `sites`.
    pub fn new(sites: &[FaultSite]) -> Self {
        Self { sites: sites.into(), armed: Arc::default() }
    }

    /// Puts a plan in force, from its beginning, in place of the last one.
    pub fn set(&self, plan: &FaultPlan) {
        let arm = |(index, rule): (u64, &FaultRule)| {
            let dice = Xoshiro256PlusPlus::seed_from_u64(index << 32 | u64::from(plan.seed));
            Armed { rule: rule.clone(), dice, seen: 0, injected: 0 }
        };
        let is_here = |armed: &Armed| armed.rule.site.is_none_or(|it| self.sites.contains(&it));
        let armed: Vec<_> = (0..).zip(&plan.rules).map(arm).filter(is_here).collect();
        tracing::info!(faults = armed.len(), seed = plan.seed, "a fault plan is in force");
        gauge!("kvtransfer_fault_rules").set(armed.len() as f64);
        *self.armed.lock() = armed;
        gauge!("kvtransfer_fault_seed").set(plan.seed);
    }

    /// Puts `first` in force, as read from `path`. Until it is dropped, the future does the same
    /// with each change to the file; one that cannot be used is logged, and the last plan stays.
    pub fn follow(&self, path: PathBuf, first: &FaultPlan) -> impl Future<Output = ()> + use<> {
        self.set(first);
        let (faults, mut last) = (self.clone(), Ok(first.clone()));
        async move {
            loop {
                tokio::time::sleep(FOLLOW_INTERVAL).await;
                let plan = FaultPlan::read_file(&path).and_then(|text| text.parse::<FaultPlan>());
                let plan = plan.map_err(|error| error.to_string());
                match &plan {
                    _ if plan == last => {}
                    Ok(plan) => faults.set(plan),
                    Err(error) => tracing::error!(%error, "kept the last fault plan"),
                }
                last = plan;
            }
        }
    }

    fn draw(&self, operation: Operation) -> Option<Fault> {
        let mut drawn = None;
        for armed in self.armed.lock().iter_mut().filter(|it| operation.can_suffer(it.rule.kind)) {
            if let Some(fault) = armed.roll().filter(|_| drawn.is_none()) {
                armed.injected += 1;
                counter!("kvtransfer_faults_injected_total", "kind" => fault.kind.name())
                    .increment(1);
                drawn = Some(fault);
            }
        }
        drawn
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").field("sites", &self.sites).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of 200 reads are hit, with `calls` calls before each.
    fn hits(seed: u32, rule: &str, calls: usize) -> Vec<u32> {
        let faults = Faults::new(&[FaultSite::Decode]);
        let plan = format!(
            "version = 1\nseed = {seed}\n[[fault]]\nkind = 'drop_message'\nrate = 0.5\n\
             [[fault]]\nkind = 'flip_bit'\n{rule}"
        );
        faults.set(&plan.parse().unwrap());
        let is_hit = |_: &u32| {
            (0..calls).for_each(|_| _ = faults.draw(Operation::Call));
            faults.draw(Operation::Read).is_some()
        };
        (1..=200).filter(is_hit).collect()
    }

    #[test]
    fn the_seed_alone_decides_which_reads_are_hit() {
        let first = hits(1, "rate = 0.1", 0);
        assert!((8..40).contains(&first.len()), "{first:?}");
        assert_eq!(hits(1, "rate = 0.1", 3), first);
        assert_ne!(hits(2, "rate = 0.1", 0), first);
    }

    #[test]
    fn every_limit_and_where_narrow_a_rule() {
        assert_eq!(hits(1, "every = 60\nlimit = 2\nwhere = 'decode'", 1), [60, 120]);
        assert!(hits(1, "where = 'prefill'", 1).is_empty());
    }
}
