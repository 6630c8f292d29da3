//! Follows one of an engine's counters, so that a request can learn whether it has risen meanwhile.
//! Requests share the scrapes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvgate_http::ClientError;
use kvgate_protocol::prometheus::Scrape;
use parking_lot::Mutex;
use tokio::time::{sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use twox_hash::XxHash3_64;

use super::pages::Pages;
use crate::engines::{Counter, Page};

/// Scrapes begin at least this far apart, which bounds what they cost the engine.
const SCRAPE_SPACING: Duration = Duration::from_millis(5);
/// An API server that took this long to answer was held up, and may not yet have counted what its
/// core did meanwhile. It is scraped once more.
const SLOW_SCRAPE: Duration = Duration::from_millis(250);

/// A time in which the counter kept one value, in one run of the engine.
pub(crate) struct Epoch {
    value: CounterValue,
    /// Random, if the engine has restarted and its page does not tell one run from another.
    restart: u64,
    nonce: u64,
    ended: CancellationToken,
}

impl Epoch {
    /// Names this epoch. All replicas of the gateway get the same id if one run of the engine can
    /// be told from another: by its page, or with `is_run_named`, by the caller. Otherwise each
    /// replica has its own.
    pub(crate) fn id(&self, is_run_named: bool) -> [u64; 2] {
        let run = if is_run_named { self.restart } else { self.nonce };
        [self.value.created.unwrap_or(run), self.value.count]
    }

    pub(crate) fn count(&self) -> u64 {
        self.value.count
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub(crate) async fn until_ended(&self) {
        self.ended.cancelled().await;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct CounterValue {
    count: u64,
    /// A hash of the times at which its series were created. With several API servers there are none.
    created: Option<u64>,
}

impl CounterValue {
    fn of(counter: &Counter, page: &Scrape) -> Option<Self> {
        let values = |suffix| {
            let samples = page.all().iter().filter(move |sample| {
                sample.name.strip_prefix(counter.name) == Some(suffix)
                    && counter.label.is_none_or(|(name, value)| sample.label(name) == Some(value))
            });
            samples.map(|sample| sample.value)
        };
        let created = values("_created").map(|time| XxHash3_64::oneshot(&time.to_le_bytes()));
        Some(Self {
            count: values("_total").map(|count| count as u64).reduce(u64::saturating_add)?,
            created: created.reduce(u64::wrapping_add),
        })
    }
}

/// What one scrape showed.
#[derive(Clone)]
pub(crate) enum Reading {
    Counted {
        epoch: Arc<Epoch>,
        page: Arc<Scrape>,
    },
    /// The engine has no such counter, as with `--disable-log-stats`.
    Absent,
    Failed,
}

impl Reading {
    fn epoch(self) -> Option<Arc<Epoch>> {
        if let Self::Counted { epoch, .. } = self { Some(epoch) } else { None }
    }
}

/// Cuts the counter's values into epochs.
#[derive(Default)]
struct Epochs(Option<Arc<Epoch>>);

impl Epochs {
    fn on_value(&mut self, value: CounterValue) -> Arc<Epoch> {
        let restart = match &self.0 {
            Some(epoch) if epoch.value == value && !epoch.has_ended() => return Arc::clone(epoch),
            Some(epoch) if value.count < epoch.value.count => rand::random(),
            Some(epoch) => epoch.restart,
            None => 0,
        };
        self.end();
        Arc::clone(self.0.insert(Arc::new(Epoch {
            value,
            restart,
            nonce: rand::random(),
            ended: Default::default(),
        })))
    }

    fn end(&self) {
        self.0.iter().for_each(|epoch| epoch.ended.cancel());
    }
}

struct LastScrape {
    began: Instant,
    ended: Instant,
    reading: Reading,
}

/// What is known of one counter of one worker.
#[derive(Default)]
pub(crate) struct CounterState {
    epochs: Mutex<Epochs>,
    last: Mutex<Option<LastScrape>>,
    /// Held during a scrape. The value is whether the engine has been found to lack the short page.
    scrape_lock: tokio::sync::Mutex<bool>,
}

impl CounterState {
    /// The engine's port is closed, so whatever answers there next has other counters.
    pub(crate) fn on_gone(&self) {
        self.epochs.lock().end();
    }
}

pub(crate) struct CounterWatch<'a> {
    pub(super) counter: &'static Counter,
    pub(super) state: &'a CounterState,
    pub(super) pages: Pages<'a>,
}

impl CounterWatch<'_> {
    /// An epoch that had begun before this call. `None` if the engine gives no evidence.
    ///
    /// It may have ended unseen, which costs a request one retry. So an old reading is renewed.
    pub(crate) async fn epoch(&self) -> Option<Arc<Epoch>> {
        if let Some(last) = &*self.state.last.lock() {
            let is_over =
                matches!(&last.reading, Reading::Counted { epoch, .. } if epoch.has_ended());
            let is_recent = last.ended.elapsed() < self.pages.config.health_interval;
            // Only one request at a time waits for an engine that is slow to answer.
            if !is_over && (is_recent || self.state.scrape_lock.try_lock().is_err()) {
                return last.reading.clone().epoch();
            }
        }
        Box::pin(self.read()).await.epoch()
    }

    /// Whether a scrape that begins after this call shows that `epoch` still lasts.
    pub(crate) async fn confirm(&self, epoch: &Epoch) -> bool {
        matches!(self.read().await, Reading::Counted { .. }) && !epoch.has_ended()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.state.last.lock().as_ref().is_some_and(|last| matches!(last.reading, Reading::Failed))
    }

    /// The result of a scrape that begins after this call.
    pub(crate) async fn read(&self) -> Reading {
        self.read_since(Instant::now()).await
    }

    /// The result of a scrape that began at `asked` or later.
    pub(crate) async fn read_since(&self, asked: Instant) -> Reading {
        let mut lacks_short_page = self.state.scrape_lock.lock().await;
        let earliest = match &*self.state.last.lock() {
            Some(last) if last.began >= asked => return last.reading.clone(),
            last => last.as_ref().map(|last| last.began + SCRAPE_SPACING),
        };
        if let Some(earliest) = earliest.filter(|&earliest| earliest > Instant::now()) {
            sleep_until(earliest.into()).await;
        }
        let began = Instant::now();
        let scrapes = async {
            match self.scrape(&mut lacks_short_page).await {
                Some(page) if began.elapsed() < SLOW_SCRAPE => Some(page),
                _ => self.scrape(&mut lacks_short_page).await,
            }
        };
        let reading = match timeout(self.pages.config.health_timeout, scrapes).await.ok().flatten()
        {
            None => Reading::Failed,
            Some(page) => match CounterValue::of(self.counter, &page) {
                None => Reading::Absent,
                Some(value) => Reading::Counted {
                    epoch: self.state.epochs.lock().on_value(value),
                    page: page.into(),
                },
            },
        };
        *self.state.last.lock() =
            Some(LastScrape { began, ended: Instant::now(), reading: reading.clone() });
        reading
    }

    /// The counter's series and the others that are read with it, whether or not it has any yet.
    pub(super) async fn page(&self) -> Option<Scrape> {
        let mut lacks_short_page = self.state.scrape_lock.lock().await;
        timeout(self.pages.config.health_timeout, self.scrape(&mut lacks_short_page)).await.ok()?
    }

    async fn scrape(&self, lacks_short_page: &mut bool) -> Option<Scrape> {
        let get = async |page| {
            let reply = self.pages.get(page).await;
            if reply.as_ref().is_err_and(ClientError::is_refused) {
                self.state.on_gone();
            }
            let reply = reply.ok()?;
            let page =
                Scrape::of(reply.body(), &[&[self.counter.name], self.counter.others].concat());
            (!reply.status().is_server_error()).then_some(page)
        };
        if self.pages.has_shim {
            return get(Page::Metrics).await;
        }
        let has_counter = |page: &Scrape| CounterValue::of(self.counter, page).is_some();
        if !*lacks_short_page
            && let Some(page) = get(Page::At(self.counter.short_page)).await.filter(has_counter)
        {
            return Some(page);
        }
        let page = get(Page::Metrics).await?;
        // The short page is tried again now and then, in case it had only failed once.
        *lacks_short_page = rand::random_ratio(63, 64);
        Some(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_counters_own_series_count() {
        let aborts = crate::engines::engines().find_map(|engine| engine.hidden_aborts).unwrap();
        let value = |page: &str| CounterValue::of(aborts, &Scrape::parse(page));
        let page = |created| {
            format!(
                "vllm:request_success_total{{engine=\"0\",finished_reason=\"abort\"}} 2.0\n\
                 vllm:request_success_total{{engine=\"1\",finished_reason=\"abort\"}} 1.0\n\
                 vllm:request_success_total{{engine=\"1\",finished_reason=\"stop\"}} 9.0\n\
                 vllm:request_success_created{{engine=\"1\",finished_reason=\"abort\"}} {created}\n"
            )
        };
        assert_eq!(value(&page(1.5)).unwrap().count, 3);
        assert_ne!(value(&page(1.5)), value(&page(1.75)));
        assert_eq!(value("vllm:num_requests_running 1\n"), None);
    }

    #[test]
    fn replicas_share_an_id_only_if_it_names_the_engines_run() {
        for (created, is_run_named) in [(Some(1), false), (None, true), (None, false)] {
            let id =
                || Epochs::default().on_value(CounterValue { count: 0, created }).id(is_run_named);
            assert_eq!(id() == id(), created.is_some() || is_run_named);
        }
    }

    #[test]
    fn an_epoch_ends_with_any_change_and_its_id_never_returns_after_a_rise() {
        for created in [[Some(1), Some(2)], [None, None]] {
            let mut epochs = Epochs::default();
            let mut see =
                |run: usize, count| epochs.on_value(CounterValue { count, created: created[run] });
            let first = see(0, 0);
            assert!(Arc::ptr_eq(&first, &see(0, 0)) && !first.has_ended());
            let risen = see(0, 1);
            assert!(first.has_ended() && !risen.has_ended());
            let restarted = see(1, 0);
            assert!(risen.has_ended() && restarted.id(true) != first.id(true));
            assert_ne!(see(1, 1).id(true), risen.id(true));
        }
    }
}
