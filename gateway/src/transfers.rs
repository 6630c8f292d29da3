//! The records of `kvtransfer`'s transfers, for a request's log line and for the metrics.
//!
//! The built-in engine puts its record on its reply. vLLM's replies have no place for one, so there
//! each rank leaves it with its lender, and we ask for it once the request is over.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use kvgate_protocol::{dialect::KvTransfer, json::Object};
use kvtransfer::{Record, Ticket};
use metrics::{counter, histogram};
use tokio::time::{sleep, timeout};

use crate::Shared;

const RANKS_MAX: usize = 256;
const RECORD_BYTES_MAX: usize = 256;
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

/// `record` is a peer's text, so only a known outcome becomes a label.
pub(crate) fn count(record: &str) {
    let value = |key| record.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    let known = Record::OUTCOMES.into_iter().find(|&it| Some(it) == value("outcome"));
    counter!("kvgate_transfers_total", "outcome" => known.unwrap_or("other")).increment(1);
    if known == Some("ok") {
        let bytes = value("bytes").and_then(|bytes| bytes.parse().ok());
        counter!("kvgate_transfer_bytes_total").increment(bytes.unwrap_or(0));
        let millis =
            ["claim_ms", "read_ms", "commit_ms"].map(|key| value(key)?.parse::<f64>().ok());
        if let Ok(time) = Duration::try_from_secs_f64(millis.iter().flatten().sum::<f64>() / 1e3) {
            histogram!("kvgate_transfer_seconds").record(time);
        }
    }
}
