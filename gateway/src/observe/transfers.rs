//! The records of `kvtransfer`'s transfers, as metrics and as spans. A record is `key=value` words.

use std::time::{Duration, Instant};

use kvgate_scheduler::Outcome;
use kvtransfer::Record;
use metrics::{counter, histogram};

use super::traces::{Span, SpanKind};

/// The prefixes of lanes' names: `rc` also stands for `rc_verbs` and `rc_mlx5`.
const LANES: [&str; 9] = ["rc", "dc", "ud_", "cma", "posix", "sysv", "cuda", "tcp", "udp"];

fn value<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    record.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// A record is a peer's text, so only known words become labels.
fn outcome(record: &str) -> &'static str {
    let outcome = value(record, "outcome");
    Record::OUTCOMES.into_iter().find(|&known| Some(known) == outcome).unwrap_or("other")
}

/// How a hand-off's transfer went, from its ranks' records. A rank that has left no record could
/// not reach its lender. `None` if nothing is known, or the link was not at fault.
pub(crate) fn overall_outcome(records: &[Option<String>]) -> Option<Outcome> {
    let mut outcomes = records.iter().map(|record| record.as_deref().map_or("transport", outcome));
    if outcomes
        .clone()
        .any(|outcome| !matches!(outcome, "ok" | "cancelled" | "no_room" | "expired"))
    {
        return Some(Outcome::Failure);
    }
    outcomes.any(|outcome| outcome == "ok").then_some(Outcome::Success)
}

fn lane(record: &str) -> &'static str {
    let lane = value(record, "lane").unwrap_or_default();
    LANES.into_iter().find(|known| lane.starts_with(known)).unwrap_or("other")
}

fn time(record: &str, phases: &[&str]) -> Duration {
    let millis = phases.iter().filter_map(|key| value(record, key)?.parse::<f64>().ok());
    Duration::try_from_secs_f64(millis.sum::<f64>() / 1e3).unwrap_or_default()
}

pub(super) fn count(record: &str) {
    counter!("kvgate_transfers_total", "outcome" => outcome(record)).increment(1);
    if outcome(record) == "ok" {
        let bytes = value(record, "bytes").and_then(|bytes| bytes.parse().ok());
        counter!("kvgate_transfer_bytes_total", "lane" => lane(record))
            .increment(bytes.unwrap_or(0));
        histogram!("kvgate_transfer_seconds")
            .record(time(record, &["claim_ms", "read_ms", "commit_ms"]));
    }
}

/// A record has no clock time, so its span begins at `start`, when decode was sent the hand-off.
pub(super) fn span(record: &str, start: Instant) -> Span {
    Span {
        length: time(record, &["claim_ms", "wait_ms", "read_ms", "commit_ms"]),
        attributes: vec![("kvgate.transfer", record.to_owned())],
        error: Some(outcome(record)).filter(|&outcome| outcome != "ok"),
        ..Span::since("transfer", SpanKind::Internal, start)
    }
}
