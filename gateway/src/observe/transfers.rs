//! The records of a request's transfers, as metrics, spans and a field of the log.

use std::{
    fmt,
    time::{Duration, Instant},
};

use kvgate_scheduler::Outcome;
use kvtransfer::Record;
use metrics::{counter, histogram};
use serde::Serialize;

use super::traces::{Span, SpanKind};
use crate::engines::TransferCounts;

/// The prefixes of lanes' names: `rc` also stands for `rc_verbs` and `rc_mlx5`.
const LANES: [&str; 9] = ["rc", "dc", "ud_", "cma", "posix", "sysv", "cuda", "tcp", "udp"];
/// The outcome of a rank that has left no record, since it could not reach its lender.
const UNREPORTED: &str = "transport";

/// One hand-off's records, with an entry for each lending rank.
pub(crate) type Ranks = Vec<Option<Record>>;

/// Whether a hand-off's transfer worked. `None` if nothing is known, or the link was not at fault.
pub(crate) fn overall_outcome(ranks: &Ranks) -> Option<Outcome> {
    let mut outcomes =
        ranks.iter().map(|rank| rank.as_ref().map_or(UNREPORTED, |rank| rank.outcome));
    if outcomes.clone().any(is_links_fault) {
        return Some(Outcome::Failure);
    }
    outcomes.any(|outcome| outcome == "ok").then_some(Outcome::Success)
}

fn is_links_fault(outcome: &str) -> bool {
    !matches!(outcome, "ok" | "cancelled" | "no_room" | "expired")
}

/// A transfer's time without the wait for free blocks, which says nothing of the link.
fn time_of(record: &Record) -> Duration {
    sum(&[record.claim, record.read, record.commit])
}

/// The hand-offs that reached a decode worker, oldest first.
#[derive(Clone, Default)]
pub(crate) struct Transfers(pub(crate) Vec<Ranks>);

impl Transfers {
    fn records(&self) -> impl Iterator<Item = &Record> {
        self.0.iter().flatten().flatten()
    }

    pub(super) fn count(&self) {
        for record in self.records() {
            counter!("kvgate_transfers_total", "outcome" => record.outcome).increment(1);
            if record.is_ok() {
                // A lane is a peer's text, so only known words become labels.
                let lane = LANES.into_iter().find(|known| record.lane.starts_with(known));
                counter!("kvgate_transfer_bytes_total", "lane" => lane.unwrap_or("other"))
                    .increment(record.bytes);
                histogram!("kvgate_transfer_seconds").record(time_of(record));
            }
        }
    }

    /// The sums of each hand-off.
    pub(super) fn counts(&self) -> impl DoubleEndedIterator<Item = TransferCounts> {
        self.0.iter().map(|ranks| {
            let mut counts = TransferCounts::default();
            for rank in ranks {
                match rank {
                    Some(record) if record.is_ok() => {
                        let seconds = time_of(record).as_secs_f64();
                        counts += TransferCounts { ok: 1, failed: 0, bytes: record.bytes, seconds };
                    }
                    Some(record) if !is_links_fault(record.outcome) => {}
                    _ => counts.failed += 1,
                }
            }
            counts
        })
    }

    /// A record has no clock time, so its span begins at `start`, when decode was sent the hand-off.
    pub(super) fn spans(&self, start: Instant) -> impl Iterator<Item = Span> {
        self.records().map(move |record| Span {
            length: sum(&[record.claim, record.wait, record.read, record.commit]),
            attributes: vec![("kvgate.transfer", record.to_string())],
            error: (!record.is_ok()).then_some(record.outcome),
            ..Span::since("transfer", SpanKind::Internal, start)
        })
    }

    /// The log's `transfer` field, if there is any record.
    pub(super) fn logged(&self) -> Option<Logged> {
        let total = |ranks: &Ranks| {
            let mut total = Record::total(ranks.iter().flatten())?;
            if total.is_ok() && ranks.iter().any(Option::is_none) {
                total.outcome = UNREPORTED;
            }
            Some(total)
        };
        let mut earlier: Vec<_> = self.0.iter().filter_map(total).collect();
        Some(Logged { last: earlier.pop()?, earlier })
    }
}

/// A peer chooses these times, so they may overflow.
fn sum(times: &[Duration]) -> Duration {
    times.iter().copied().fold(Duration::ZERO, Duration::saturating_add)
}

/// One record for each hand-off, which is the total of its ranks.
#[derive(Serialize)]
pub(super) struct Logged {
    #[serde(flatten)]
    last: Record,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Record>,
}

/// Quoted words for the plain log, oldest first. The JSON log asks for an object with `{:#}`.
impl fmt::Display for Logged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            return f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?);
        }
        let records = self.earlier.iter().chain([&self.last]).map(Record::to_string);
        write!(f, "{:?}", Vec::from_iter(records).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_has_the_total_of_each_handoffs_ranks() {
        let rank =
            |words| Record::parse(format!("transport=ucx bytes=5 outcome={words}").as_bytes());
        let transfers = Transfers(vec![
            vec![rank("cancelled"), rank("checksum"), rank("ok")],
            vec![rank("ok"), None],
            vec![rank("ok read_ms=2.50"), rank("ok read_ms=1.00")],
        ]);
        let json = format!("{:#}", transfers.logged().unwrap());
        let json: serde_json::Value = serde_json::from_str(&json).unwrap();
        let shown =
            |record: &serde_json::Value| format!("{} {}", record["outcome"], record["bytes"]);
        let records = [&json["earlier"][0], &json["earlier"][1], &json];
        assert_eq!(records.map(shown), [r#""checksum" 15"#, r#""transport" 5"#, r#""ok" 10"#]);
        assert_eq!(json["read_ms"], 2.5);
        let plain = transfers.logged().unwrap().to_string();
        assert!(
            plain.starts_with("\"outcome=checksum ") && plain.contains("; outcome=ok "),
            "{plain}"
        );
    }
}
