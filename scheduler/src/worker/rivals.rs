//! Shares a worker's last room among replicas that do not talk to each other.
//!
//! All replicas see the same free room in an engine's report, and could all fill it before the next
//! report. So a replica assumes that each of the others adds as many requests as it does. To let
//! the last room be used at all, a replica now and then has a turn, in which it makes no such
//! assumption for its first request. A replica with a quarter of the worker's requests has a turn
//! at every fourth report.

/// Each new report multiplies the weight of the earlier reports by this.
const DECAY: f64 = 0.98;
/// Bounds the estimate for a replica that has had next to no requests here.
const REPLICAS_MAX: f64 = 16.0;

#[derive(Default)]
pub(crate) struct Rivals {
    own_requests: f64,
    foreign_requests: f64,
    /// Grows at each report. This replica has a turn while it is at least 1.
    credit: f64,
    /// The requests that this replica has added to each rank since the last report.
    fresh_requests: f64,
}

impl Rivals {
    fn replicas(&self) -> f64 {
        (1.0 + self.foreign_requests / (self.own_requests + 1.0)).min(REPLICAS_MAX)
    }

    pub(crate) fn on_report(&mut self, own_requests: f64, foreign_requests: f64) {
        self.own_requests = self.own_requests * DECAY + own_requests;
        self.foreign_requests = self.foreign_requests * DECAY + foreign_requests;
        self.credit = self.credit.fract() + 1.0 / self.replicas();
        self.fresh_requests = 0.0;
    }

    pub(crate) fn on_request(&mut self, ranks: u32) {
        self.fresh_requests += 1.0 / f64::from(ranks);
    }

    /// How many requests the other replicas may have added unseen, if this one adds one more.
    pub(crate) fn unseen_requests(&self) -> f64 {
        let counted = self.fresh_requests + if self.credit >= 1.0 { 0.0 } else { 1.0 };
        (self.replicas() - 1.0) * counted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_of_four_replicas_has_every_fourth_turn_and_a_lone_one_has_all() {
        let turns = |foreign| {
            let mut rivals = Rivals::default();
            let has_turn = |_: &u32| {
                rivals.on_report(10.0, foreign);
                rivals.unseen_requests() == 0.0
            };
            (0..100).filter(has_turn).count()
        };
        assert_eq!([turns(30.0), turns(0.0)], [25, 100]);
    }
}
