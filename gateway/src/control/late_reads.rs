//! Scrapes a prefill worker after its health checks. That ends the requests whose lease may have
//! run out, and tells the operator of late reads.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use kvgate_scheduler::WorkerStatus;

use crate::{
    config::Config,
    upstream::{Reading, Worker},
};

/// An idle worker is scraped at only one check in this many.
const CHECKS_PER_IDLE_SCRAPE: u32 = 6;
/// A request can wait this long in decode's own queue after its lease has run out.
const READ_AFTER_EXPIRY_MAX: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct LateReadWatcher {
    detector: Detector,
    /// The worker's count of requests at the last check.
    requests_total: u64,
    checks_until_scrape: u32,
    has_warned: bool,
}

impl LateReadWatcher {
    pub(super) async fn after_check(
        &mut self,
        worker: &Worker,
        status: &WorkerStatus,
        config: &Config,
    ) {
        let late_reads = worker.dialect.capabilities().late_reads;
        let Some((late_reads, expired_leases)) = late_reads.zip(worker.expired_leases(config))
        else {
            return;
        };
        let is_idle = self.requests_total == status.requests_total && status.leases == 0;
        self.requests_total = status.requests_total;
        self.checks_until_scrape = self.checks_until_scrape.saturating_sub(1);
        if is_idle && self.checks_until_scrape > 0 && !expired_leases.has_failed() {
            return;
        }
        self.checks_until_scrape = CHECKS_PER_IDLE_SCRAPE;
        let Reading::Counted { epoch, page } = expired_leases.read().await else {
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    worker = %worker.url,
                    "a prefill worker's /metrics gives no count of expired leases, so decode computes \
                     the prompts that it does not answer within a second: start vLLM without \
                     --disable-log-stats"
                );
            }
            return;
        };
        self.has_warned = false;
        let Some(reads) = page.sum(late_reads.reads_metric) else { return };
        let totals = Totals { late_reads: reads as u64, expired_leases: epoch.count() };
        let late = self.detector.observe(totals, Instant::now());
        worker.late_reads.fetch_add(late, Relaxed);
        if late > 0 {
            tracing::warn!(
                worker = %worker.url,
                count = late,
                "a decode read KV blocks after their lease had ended, so requests were run again: \
                 find out what held that decode up, or raise the engines' kv_lease_duration"
            );
        }
    }
}

/// The engine's counters at one scrape.
#[derive(Clone, Copy)]
struct Totals {
    late_reads: u64,
    expired_leases: u64,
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
}

impl Detector {
    /// Returns the new late reads.
    fn observe(&mut self, totals: Totals, now: Instant) -> u64 {
        let last = self.last.replace(totals).unwrap_or(totals);
        // A counter that fell has restarted from zero.
        let increase = |total: u64, last| total.checked_sub(last).unwrap_or(total);
        if increase(totals.expired_leases, last.expired_leases) > 0 {
            self.expired_at = Some(now);
        }
        let may_be_late = self.expired_at.is_some_and(|at| now - at < READ_AFTER_EXPIRY_MAX);
        if may_be_late { increase(totals.late_reads, last.late_reads) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_is_late_only_after_a_lease_has_run_out() {
        let mut detector = Detector::default();
        let start = Instant::now();
        let scrapes = [(0, 7, 3), (1, 9, 3), (2, 9, 4), (3, 10, 4), (20, 12, 4)];
        let late = scrapes.map(|(minute, late_reads, expired_leases)| {
            let now = start + Duration::from_secs(60 * minute);
            detector.observe(Totals { late_reads, expired_leases }, now)
        });
        assert_eq!(late, [0, 0, 0, 1, 0]);
    }
}
