//! The order in which hand-offs were sent to one decode worker, which is the order of its queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;

/// By data-parallel rank.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// When each hand-off was sent that has had no answer yet, and a number that tells them apart.
    open: BTreeSet<(Option<u32>, Instant, u64)>,
    /// The latest time at which a hand-off was sent that has since been answered.
    answered: BTreeMap<Option<u32>, Instant>,
    count: u64,
}

/// One hand-off's place in that order.
pub(crate) struct Arrival {
    decode: Arc<Mutex<Arrivals>>,
    pub(crate) rank: Option<u32>,
    pub(crate) sent: Instant,
    number: u64,
}

impl Arrival {
    pub(crate) fn new(decode: &Arc<Mutex<Arrivals>>, rank: Option<u32>) -> Self {
        let sent = Instant::now();
        let mut arrivals = decode.lock();
        arrivals.count += 1;
        let number = arrivals.count;
        arrivals.open.insert((rank, sent, number));
        Self { decode: Arc::clone(decode), rank, sent, number }
    }

    pub(crate) fn on_answered(self) {
        let mut arrivals = self.decode.lock();
        let last = arrivals.answered.entry(self.rank).or_insert(self.sent);
        *last = self.sent.max(*last);
    }

    /// How many hand-offs were sent to the same rank in this time, and have had no answer.
    pub(crate) fn open_among(&self, sent: Range<Instant>) -> usize {
        let keys = (self.rank, sent.start, 0)..(self.rank, sent.end.max(sent.start), 0);
        self.decode.lock().open.range(keys).count()
    }

    /// Whether the same rank has answered a hand-off that was sent after `time`.
    pub(crate) fn has_answer_after(&self, time: Instant) -> bool {
        self.decode.lock().answered.get(&self.rank).is_some_and(|&sent| sent > time)
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.decode.lock().open.remove(&(self.rank, self.sent, self.number));
    }
}
