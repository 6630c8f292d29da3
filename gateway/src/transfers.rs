//! The records of `kvtransfer`'s transfers, for a request's log line and for the metrics.
//!
//! The built-in engine puts its record on its reply. vLLM's replies have no place for one, so there
//! each rank leaves it with its lender, and we ask for it once the request is over.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use kvgate_protocol::{dialect::KvTransfer, json::Object};
use kvtransfer::{Record, Ticket};
use metrics::{counter, histogram};
use tokio::time::{sleep, timeout};

use crate::{
    Shared,
    traces::{Kind, Span},
};

const RANKS_MAX: usize = 256;
const RECORD_BYTES_MAX: usize = 256;
/// How the names of lanes begin: `rc` is also `rc_verbs` and `rc_mlx5`.
const LANES: [&str; 9] = ["rc", "dc", "ud_", "cma", "posix", "sysv", "cuda", "tcp", "udp"];
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(1);
/// A record may still be on its way when a request fails or is abandoned.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(100);

pub(crate) fn tickets(handoff: &Object) -> Option<Vec<Ticket>> {
    let tickets: Vec<_> = serde_json::from_slice(KvTransfer::tickets(handoff)?).ok()?;
    (tickets.len() <= RANKS_MAX).then_some(tickets)
}

/// The hand-offs of a request that reached a decode, and of which no record has come.
#[derive(Clone)]
pub(crate) struct Inquiry {
    pub(crate) shared: Arc<Shared>,
    pub(crate) handoffs: Vec<Object>,
}

impl Inquiry {
    pub(crate) async fn records(self) -> Vec<String> {
        let tickets = self.handoffs.iter().filter_map(tickets).flatten();
        let ask = |ticket| timeout(INQUIRY_TIMEOUT, self.ask(ticket));
        join_all(tickets.map(ask)).await.into_iter().flatten().flatten().collect()
    }

    async fn ask(&self, ticket: Ticket) -> Option<String> {
        let link = self.shared.links.to(ticket.address()).ok()?;
        let mut record = link.record_of(&ticket).await.ok()?;
        if record.is_none() {
            sleep(SECOND_LOOK_AFTER).await;
            record = link.record_of(&ticket).await.ok()?;
        }
        record.filter(|record| record.len() <= RECORD_BYTES_MAX)
    }
}

fn value<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    record.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// A record is a peer's text, so only known words become labels.
fn outcome(record: &str) -> &'static str {
    let known = Record::OUTCOMES.into_iter().find(|&it| Some(it) == value(record, "outcome"));
    known.unwrap_or("other")
}

fn lane(record: &str) -> &'static str {
    let lane = value(record, "lane").unwrap_or_default();
    LANES.into_iter().find(|known| lane.starts_with(known)).unwrap_or("other")
}

fn time(record: &str, phases: &[&str]) -> Duration {
    let millis = phases.iter().filter_map(|key| value(record, key)?.parse::<f64>().ok());
    Duration::try_from_secs_f64(millis.sum::<f64>() / 1e3).unwrap_or_default()
}

pub(crate) fn count(record: &str) {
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
pub(crate) fn span(record: &str, start: Instant) -> Span {
    Span {
        length: time(record, &["claim_ms", "wait_ms", "read_ms", "commit_ms"]),
        attributes: vec![("kvgate.transfer", record.to_owned())],
        error: Some(outcome(record)).filter(|&outcome| outcome != "ok"),
        ..Span::since("transfer", Kind::Internal, start)
    }
}
