//! Works out which pairs an engine's counts of transfers belong to. The engine does not say, so all
//! there is to go by is which hand-offs were under way between two scrapes.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use kvgate_scheduler::WorkerId;

use crate::engines::TransferCounts;

/// An engine publishes a transfer at its next step, which may come after the answer has begun.
const PUBLISHING_LAG: Duration = Duration::from_millis(50);
/// A reply that is not streamed can take minutes. Its transfer is judged after this long.
pub(crate) const JUDGED_AFTER: Duration = Duration::from_secs(2);
/// Failures that no pair explains matter once this many scrapes in a row have shown some.
const FAILING_SCRAPES_MIN: u32 = 3;
/// This many hand-offs pile up only if the scrapes fail. They are then all forgotten.
const HANDOFFS_MAX: usize = 16_384;

/// What the counts say of the transfer of a hand-off that has not failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Every transfer meanwhile has worked.
    Transferred,
    /// Every transfer meanwhile has failed, so decode has computed the prompt.
    Recomputed,
    /// Transfers keep failing, but not all.
    Unexplained,
}

/// What one scrape has added.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Window {
    pub(crate) counts: TransferCounts,
    /// The other worker of all its hand-offs, if they had the same one.
    pub(crate) partner: Option<WorkerId>,
    /// Each verdict, with the other worker of its hand-off.
    pub(crate) verdicts: Vec<(WorkerId, Verdict)>,
}

struct Handoff {
    partner: WorkerId,
    sent: Instant,
    ended: Option<Instant>,
    has_failed: bool,
    awaits_verdict: bool,
    /// All that the engine has counted since it was sent.
    meanwhile: TransferCounts,
}

/// The recent hand-offs of a worker whose engine counts transfers.
#[derive(Default)]
pub(crate) struct Attribution {
    last: Option<TransferCounts>,
    handoffs: BTreeMap<u64, Handoff>,
    serial: u64,
    failing_scrapes: u32,
}

impl Attribution {
    /// Returns the hand-off's key, unless the engine's counts are not being followed.
    pub(crate) fn on_sent(&mut self, partner: WorkerId, sent: Instant) -> Option<u64> {
        if self.handoffs.len() >= HANDOFFS_MAX {
            self.forget();
        }
        self.last?;
        self.serial += 1;
        let meanwhile = TransferCounts::default();
        let handoff = Handoff {
            partner,
            sent,
            ended: None,
            has_failed: false,
            awaits_verdict: true,
            meanwhile,
        };
        self.handoffs.insert(self.serial, handoff);
        Some(self.serial)
    }

    /// A hand-off that was not answered gets no verdict, since the breakers know of it already.
    pub(crate) fn on_ended(&mut self, key: u64, is_answered: bool, now: Instant) {
        if let Some(handoff) = self.handoffs.get_mut(&key) {
            handoff.ended = Some(now);
            handoff.has_failed = !is_answered;
            handoff.awaits_verdict &= is_answered;
        }
    }

    /// The counts are no longer followed.
    pub(crate) fn forget(&mut self) {
        *self = Self { serial: self.serial, ..Self::default() };
    }

    /// Takes the totals from a scrape that began at `began`. The first only sets the baseline.
    pub(crate) fn on_scrape(&mut self, totals: TransferCounts, began: Instant) -> Window {
        let counts = totals.since(self.last.replace(totals).unwrap_or(totals));
        if !counts.is_empty() {
            self.failing_scrapes =
                if counts.failed > 0 { self.failing_scrapes.saturating_add(1) } else { 0 };
        }
        let mut partners = self.handoffs.values().map(|handoff| handoff.partner);
        let partner = partners.next().filter(|&first| partners.all(|other| other == first));
        // A busy engine may publish an earlier pair's transfer late.
        let is_plausible = counts.ok == 0 || self.handoffs.values().any(|it| !it.has_failed);
        let partner = partner.filter(|_| is_plausible);
        let keeps_failing = self.failing_scrapes >= FAILING_SCRAPES_MIN;
        let mut verdicts = Vec::new();
        self.handoffs.retain(|_, handoff| {
            handoff.meanwhile += counts;
            let is_published = handoff.ended.is_some_and(|ended| ended + PUBLISHING_LAG <= began);
            let is_due = is_published || handoff.sent + JUDGED_AFTER <= began;
            if handoff.awaits_verdict && is_due && !handoff.meanwhile.is_empty() {
                handoff.awaits_verdict = false;
                let verdict = match handoff.meanwhile {
                    TransferCounts { failed: 0, .. } => Some(Verdict::Transferred),
                    TransferCounts { ok: 0, .. } => Some(Verdict::Recomputed),
                    _ => keeps_failing.then_some(Verdict::Unexplained),
                };
                verdicts.extend(verdict.map(|verdict| (handoff.partner, verdict)));
            }
            !is_published
        });
        Window { counts, partner, verdicts }
    }
}

#[cfg(test)]
mod tests {
    use kvgate_scheduler::{Config, Role, Scheduler};

    use super::{Verdict::*, *};

    struct Rig {
        attribution: Attribution,
        totals: TransferCounts,
        now: Instant,
    }

    impl Rig {
        /// With two partners.
        fn new() -> (Self, [WorkerId; 2]) {
            let totals = TransferCounts { ok: 70, failed: 7, ..Default::default() };
            let mut rig = Self { attribution: Attribution::default(), totals, now: Instant::now() };
            assert_eq!(rig.scrape(0, 0), Window::default());
            let mut scheduler = Scheduler::new(Config::default(), 0);
            (rig, ["a", "b"].map(|name| scheduler.fleet_mut().add_worker(name, Role::Prefill)))
        }

        fn serve(&mut self, partner: WorkerId, is_answered: bool) {
            let key = self.attribution.on_sent(partner, self.now).unwrap();
            self.attribution.on_ended(key, is_answered, self.now);
        }

        /// A second later.
        fn scrape(&mut self, ok: u64, failed: u64) -> Window {
            self.totals += TransferCounts { ok, failed, ..Default::default() };
            self.now += Duration::from_secs(1);
            self.attribution.on_scrape(self.totals, self.now)
        }
    }

    #[test]
    fn counts_belong_to_a_pair_only_if_no_other_was_under_way() {
        let (mut rig, [a, b]) = Rig::new();
        rig.serve(a, true);
        let window = rig.scrape(2, 0);
        assert_eq!((window.partner, window.counts.ok), (Some(a), 2));
        assert_eq!(rig.scrape(1, 0).partner, None);

        let long = rig.attribution.on_sent(a, rig.now).unwrap();
        rig.scrape(0, 0);
        rig.serve(b, true);
        assert_eq!(rig.scrape(1, 0).partner, None);
        rig.attribution.on_ended(long, true, rig.now + Duration::from_secs(1));
        rig.scrape(0, 0);
        // It ended just as that scrape began, so its transfer may show only now.
        assert_eq!(rig.scrape(1, 0).partner, Some(a));
    }

    #[test]
    fn a_pair_whose_handoffs_all_failed_is_credited_only_with_failures() {
        let (mut rig, [a, _]) = Rig::new();
        rig.serve(a, false);
        assert_eq!(rig.scrape(1, 1).partner, None);
        rig.serve(a, false);
        assert_eq!(rig.scrape(0, 1).partner, Some(a));
    }

    #[test]
    fn a_pair_is_blamed_only_if_no_transfer_worked_meanwhile() {
        let (mut rig, [a, b]) = Rig::new();
        let mut round = |ok, failed| {
            rig.serve(a, true);
            rig.serve(b, false);
            rig.scrape(ok, failed).verdicts
        };
        assert_eq!(round(0, 2), [(a, Recomputed)]);
        assert_eq!(round(2, 0), [(a, Transferred)]);
        assert_eq!([round(0, 0), round(1, 1), round(1, 1)], [[], [], []]);
        assert_eq!(round(1, 1), [(a, Unexplained)]);
    }

    #[test]
    fn a_long_reply_is_judged_once_and_before_its_end() {
        let (mut rig, [a, _]) = Rig::new();
        rig.attribution.on_sent(a, rig.now);
        assert_eq!(rig.scrape(0, 1).verdicts, []);
        assert_eq!(rig.scrape(0, 0).verdicts, [(a, Recomputed)]);
        assert_eq!(rig.scrape(1, 0).verdicts, []);
    }

    #[test]
    fn a_restart_counts_from_zero_and_failed_scrapes_leave_no_pile() {
        let (mut rig, [a, _]) = Rig::new();
        rig.totals = TransferCounts::default();
        assert_eq!(rig.scrape(3, 0).counts.ok, 3);
        (0..HANDOFFS_MAX).for_each(|_| rig.serve(a, true));
        assert!(
            rig.attribution.on_sent(a, rig.now).is_none() && rig.attribution.handoffs.is_empty()
        );
    }
}
