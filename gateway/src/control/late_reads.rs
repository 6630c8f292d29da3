//! Watches a prefill worker's metrics for reads of its blocks after their lease.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use kvgate_protocol::{
    dialect::{EXPIRED_LEASES_METRIC, LATE_READS_METRIC},
    prometheus::Scrape,
};
use kvgate_scheduler::WorkerStatus;
use tokio::time::timeout;

use crate::{config::Config, upstream::Worker};

/// An engine's page of metrics is large, so an idle worker is scraped at only one check in this many.
const CHECKS_PER_IDLE_SCRAPE: u32 = 6;
/// A request can wait this long in decode's own queue after its lease has run out.
const READ_AFTER_EXPIRY_MAX: Duration = Duration::from_secs(600);
/// An engine updates its counters only when it next computes something.
const COUNT_DELAY_MAX: Duration = Duration::from_secs(300);
/// vLLM has been seen to count two reads for one release.
const COUNTS_PER_READ: u64 = 2;

#[derive(Default)]
pub(super) struct LateReadWatcher {
    detector: Detector,
    /// The worker's count of requests at the last check.
    requests_total: u64,
    checks_until_scrape: u32,
}

impl LateReadWatcher {
    pub(super) async fn after_check(
        &mut self,
        worker: &Worker,
        status: &WorkerStatus,
        config: &Config,
    ) {
        let is_idle = self.requests_total == status.requests_total && status.leases == 0;
        self.requests_total = status.requests_total;
        self.checks_until_scrape = self.checks_until_scrape.saturating_sub(1);
        if is_idle && self.checks_until_scrape > 0 {
            return;
        }
        self.checks_until_scrape = CHECKS_PER_IDLE_SCRAPE;
        let page = worker.client.get_with("/metrics", config.keys.engine.as_ref());
        let Ok(Ok(page)) = timeout(config.health_timeout, page).await else {
            return;
        };
        let scrape = Scrape::of(page.body(), &[LATE_READS_METRIC, EXPIRED_LEASES_METRIC]);
        let sum = |name| scrape.sum(name).map(|sum| sum as u64);
        let Some(late_reads) = sum(LATE_READS_METRIC) else { return };
        let totals = Totals { late_reads, expired_leases: sum(EXPIRED_LEASES_METRIC) };
        let late =
            self.detector.observe(totals, worker.repeated_reads.swap(0, Relaxed), Instant::now());
        worker.late_reads.fetch_add(late, Relaxed);
        if late > 0 {
            tracing::error!(
                worker = %worker.url,
                count = late,
                "a decode read KV blocks after their lease had ended, so answers may have been wrong: \
                 raise the engines' kv_lease_duration, or lighten the load on decode"
            );
        }
    }
}

/// The engine's counters at one scrape.
#[derive(Clone, Copy)]
struct Totals {
    late_reads: u64,
    /// `None` if the engine has no such counter.
    expired_leases: Option<u64>,
}

/// Tells true late reads from harmless ones.
///
/// The engine counts every read of blocks that it no longer holds. That includes a release, by any
/// replica, of blocks that decode had just read itself. Only a lease that has run out gives its
/// blocks to another request, so a read is late only if the engine has also counted such a lease.
#[derive(Default)]
struct Detector {
    last: Option<Totals>,
    /// When a lease was last seen to run out.
    expired_at: Option<Instant>,
    /// For an engine that does not count those: the reads that our releases may still cause, and
    /// when the last of these releases was seen.
    excused: Option<(u64, Instant)>,
}

impl Detector {
    /// Returns the new late reads.
    fn observe(&mut self, totals: Totals, repeated_reads: u64, now: Instant) -> u64 {
        let last = self.last.replace(totals).unwrap_or(totals);
        // A counter that fell has restarted from zero.
        let increase = |total: u64, last| total.checked_sub(last).unwrap_or(total);
        let reads = increase(totals.late_reads, last.late_reads);
        if let Some(expired) = totals.expired_leases {
            if increase(expired, last.expired_leases.unwrap_or(0)) > 0 {
                self.expired_at = Some(now);
            }
            let may_be_late = self.expired_at.is_some_and(|at| now - at < READ_AFTER_EXPIRY_MAX);
            return if may_be_late { reads } else { 0 };
        }
        self.excused.take_if(|(_, since)| now - *since >= COUNT_DELAY_MAX);
        if repeated_reads > 0 {
            let earlier = self.excused.map_or(0, |(count, _)| count);
            self.excused = Some((earlier + COUNTS_PER_READ * repeated_reads, now));
        }
        let Some((excused, _)) = &mut self.excused else { return reads };
        let matched = reads.min(*excused);
        *excused -= matched;
        reads - matched
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each scrape is its minute, the engine's two counters, and our repeated reads since the last.
    fn late<const N: usize>(scrapes: [(u64, u64, Option<u64>, u64); N]) -> [u64; N] {
        let mut detector = Detector::default();
        let start = Instant::now();
        scrapes.map(|(minute, late_reads, expired_leases, repeated_reads)| {
            let now = start + Duration::from_secs(60 * minute);
            detector.observe(Totals { late_reads, expired_leases }, repeated_reads, now)
        })
    }

    #[test]
    fn a_read_is_late_only_after_a_lease_has_run_out() {
        let scrapes = [
            (0, 7, Some(3), 0),
            (1, 9, Some(3), 0),
            (2, 9, Some(4), 0),
            (3, 10, Some(4), 5),
            (20, 12, Some(4), 0),
        ];
        assert_eq!(late(scrapes), [0, 0, 0, 1, 0]);
    }

    #[test]
    fn without_a_count_of_expired_leases_our_releases_excuse_two_reads_each_for_a_while() {
        let scrapes = [
            (0, 7, None, 0),
            (1, 8, None, 0),
            (2, 8, None, 2),
            (3, 11, None, 0),
            (9, 12, None, 0),
            (10, 2, None, 0),
        ];
        assert_eq!(late(scrapes), [0, 1, 0, 0, 1, 2]);
    }
}
