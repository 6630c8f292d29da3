//! Follows a stock engine's counts of its transfers, for the metrics and for the pairs' breakers.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvgate_scheduler::{Outcome, Role};
use tokio::time::sleep;

use super::engine_load::{IDLE_AFTER, scaled};
use crate::{
    config::LiveConfig,
    dispatch::Dispatcher,
    upstream::{JUDGED_AFTER, Verdict, Window, Worker},
};

/// While the gateway is idle, or the engine has shown no counts, it is scraped once in this many
/// health intervals.
const HEALTH_INTERVALS_PER_IDLE_SCRAPE: u32 = 6;
/// A suspect pair is isolated for this many scrapes, plus the time that a hand-off can wait for its
/// verdict. The first of those scrapes still counts the other pairs' transfers.
const SCRAPES_PER_ISOLATION: u32 = 4;

/// Scrapes the worker's counts until a reload turns that off.
pub(super) async fn follow(config: LiveConfig, dispatcher: Arc<Dispatcher>, worker: Arc<Worker>) {
    let mut next_idle_scrape = Instant::now();
    let mut has_counts = false;
    loop {
        let config = config.load_full();
        let Some(interval) = config.engine_load_interval else { break };
        let interval = scaled(interval, &dispatcher);
        let began = Instant::now();
        if began >= next_idle_scrape || has_counts && dispatcher.has_had_request_within(IDLE_AFTER)
        {
            next_idle_scrape = began + config.health_interval * HEALTH_INTERVALS_PER_IDLE_SCRAPE;
            match worker.engine_counts(&config).await.map(|counts| counts.transfers) {
                Some(Some(totals)) => {
                    has_counts = true;
                    let window = worker.attribution.lock().on_scrape(totals, began);
                    let isolation = interval * SCRAPES_PER_ISOLATION + JUDGED_AFTER;
                    apply(window, &worker, &dispatcher, isolation);
                }
                // The engine has restarted with a connector that counts nothing.
                Some(None) => {
                    has_counts = false;
                    forget(&worker);
                }
                None => {}
            }
        }
        sleep(interval).await;
    }
    forget(&worker);
}

fn forget(worker: &Worker) {
    worker.attribution.lock().forget();
    worker.transfers.lock().by_engine = None;
}

fn apply(window: Window, worker: &Arc<Worker>, dispatcher: &Dispatcher, isolation: Duration) {
    let Window { counts, partner, mut verdicts } = window;
    let now = Instant::now();
    let partner = partner.filter(|_| !counts.is_empty());
    let mut stats = worker.transfers.lock();
    *stats.by_engine.get_or_insert_default() += counts;
    // Where prefill writes the blocks, a failure is not followed by an answer, so nothing is judged.
    if worker.role() == Role::Prefill {
        drop(stats);
        if let Some(decode) = partner.and_then(|id| dispatcher.worker(id)) {
            decode.transfers.lock().on_counted(worker.id, counts, now);
        }
        return;
    }
    partner.inspect(|&prefill| stats.on_counted(prefill, counts, now));
    verdicts.retain(|&(prefill, _)| !stats.has_records(prefill));
    drop(stats);
    dispatcher.with_fleet(|fleet, now| {
        for (prefill, verdict) in verdicts {
            let decode = worker.id;
            match verdict {
                Verdict::Transferred => fleet.on_transfer(prefill, decode, Outcome::Success, now),
                Verdict::Recomputed => fleet.on_transfer(prefill, decode, Outcome::Failure, now),
                Verdict::Unexplained => {
                    fleet.on_unexplained_failure(prefill, decode, isolation, now)
                }
            }
        }
    });
}
