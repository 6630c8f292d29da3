//! Watches a prefill worker's metrics for reads of its blocks after their lease.

use std::sync::atomic::Ordering::Relaxed;

use kvgate_protocol::{dialect::LATE_READS_METRIC, prometheus::Scrape};
use kvgate_scheduler::WorkerStatus;
use tokio::time::timeout;

use super::check::CHECK_TIMEOUT;
use crate::upstream::Worker;

/// An engine's page of metrics is large, so an idle worker is scraped at only one check in this many.
const CHECKS_PER_IDLE_SCRAPE: u32 = 6;

#[derive(Default)]
pub(super) struct LateReadWatcher {
    counter: Counter,
    /// The worker's count of requests at the last check.
    requests_total: u64,
    checks_until_scrape: u32,
}

impl LateReadWatcher {
    pub(super) async fn after_check(&mut self, worker: &Worker, status: &WorkerStatus) {
        let is_idle = self.requests_total == status.requests_total && status.leases == 0;
        self.requests_total = status.requests_total;
        self.checks_until_scrape = self.checks_until_scrape.saturating_sub(1);
        if is_idle && self.checks_until_scrape > 0 {
            return;
        }
        self.checks_until_scrape = CHECKS_PER_IDLE_SCRAPE;
        let Ok(Ok(page)) = timeout(CHECK_TIMEOUT, worker.client.get("/metrics")).await else {
            return;
        };
        let Some(total) = Scrape::of(page.body(), &[LATE_READS_METRIC]).sum(LATE_READS_METRIC)
        else {
            return;
        };
        let late = self.counter.observe(total as u64, worker.repeated_releases.swap(0, Relaxed));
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

/// Follows the engine's counter. Our own releases can raise it too, so one increase per release is
/// ignored for the next two scrapes.
#[derive(Default)]
struct Counter {
    last_total: Option<u64>,
    /// Releases from before the last scrape, which the engine may not have counted yet.
    unmatched_releases: u64,
}

impl Counter {
    /// Returns the increase that no release explains.
    fn observe(&mut self, total: u64, releases: u64) -> u64 {
        let increase = match self.last_total.replace(total) {
            None => 0,
            // A counter that fell has restarted from zero.
            Some(last) => total.checked_sub(last).unwrap_or(total),
        };
        let after_older = increase.saturating_sub(self.unmatched_releases);
        self.unmatched_releases = releases.saturating_sub(after_older);
        after_older.saturating_sub(releases)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_releases_explain_an_increase_for_two_scrapes_only() {
        let mut counter = Counter::default();
        let scrapes = [(7, 0), (8, 0), (9, 3), (10, 0), (11, 0), (2, 0)];
        let late = scrapes.map(|(total, releases)| counter.observe(total, releases));
        assert_eq!(late, [0, 1, 0, 0, 1, 2]);
    }
}
