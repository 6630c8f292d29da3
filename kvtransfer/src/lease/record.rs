//! What one transfer did.

use std::{fmt, net::Ipv4Addr, time::Duration};

use metrics::{counter, histogram};
use serde::{Serialize, Serializer};

use crate::{Address, TransportKind};

/// The limit on a record's text, which a peer writes.
const TEXT_BYTES_MAX: usize = 256;

/// The timings and outcome of one transfer, successful or not. It holds no key or lease id.
///
/// Between processes it is `key=value` words: [`Display`](fmt::Display) writes them, and
/// [`Self::parse`] reads them. Its JSON has the same keys. Both leave out the request and the peer,
/// since an engine's clients may see them.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Record {
    /// The request that it served.
    #[serde(skip)]
    pub request_id: String,
    /// The lender's socket address.
    #[serde(skip)]
    pub peer: std::net::SocketAddr,
    /// `ok`, `cancelled`, or a [`TransferError::label`](crate::TransferError::label).
    pub outcome: &'static str,
    /// The reader's transport.
    pub transport: TransportKind,
    /// What carried the bytes (`rc_verbs`, `cma`, `tcp`, `udp`...), or `none` before a claim.
    pub lane: String,
    /// The blocks that were claimed.
    pub blocks: u64,
    /// Their size.
    pub bytes: u64,
    /// The contiguous pieces that the library was given. Only the tap counts them.
    #[serde(skip_serializing_if = "is_zero")]
    pub pieces: u64,
    /// The part of [`Self::read`] in which the library took the pieces. Only the tap measures it.
    #[serde(rename = "post_ms", serialize_with = "as_millis")]
    #[serde(skip_serializing_if = "Duration::is_zero")]
    pub post: Duration,
    /// The time to connect and claim.
    #[serde(rename = "claim_ms", serialize_with = "as_millis")]
    pub claim: Duration,
    /// The time until the destination blocks were free.
    #[serde(rename = "wait_ms", serialize_with = "as_millis")]
    pub wait: Duration,
    /// The time on the wire. The reader hashes the blocks during it.
    #[serde(rename = "read_ms", serialize_with = "as_millis")]
    pub read: Duration,
    /// The time for the lender's confirmation, and for its checksum if that was not ready yet.
    #[serde(rename = "commit_ms", serialize_with = "as_millis")]
    pub commit: Duration,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

fn millis(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e5).round() / 100.0
}

fn as_millis<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(millis(*time))
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { outcome, transport, lane, blocks, bytes, .. } = self;
        let [claim, wait, read, commit] =
            [self.claim, self.wait, self.read, self.commit].map(millis);
        write!(
            f,
            "outcome={outcome} transport={transport} lane={lane} blocks={blocks} bytes={bytes} \
             claim_ms={claim:.2} wait_ms={wait:.2} read_ms={read:.2} commit_ms={commit:.2}"
        )?;
        match self.pieces {
            0 => Ok(()),
            pieces => write!(f, " pieces={pieces} post_ms={:.2}", millis(self.post)),
        }
    }
}

impl Record {
    /// Every [`Self::outcome`] there is.
    pub const OUTCOMES: [&'static str; 10] = [
        Self::OK,
        Self::CANCELLED,
        "version",
        "mismatch",
        "expired",
        "refused",
        "timeout",
        "transport",
        "no_room",
        "checksum",
    ];

    pub(crate) const OK: &'static str = "ok";
    pub(crate) const CANCELLED: &'static str = "cancelled";

    /// The record of a transfer that has not begun.
    pub(crate) fn new(request_id: &str, peer: Option<&Address>, transport: TransportKind) -> Self {
        Self {
            request_id: request_id.to_owned(),
            peer: peer.map_or((Ipv4Addr::UNSPECIFIED, 0).into(), Address::socket),
            transport,
            lane: "none".into(),
            blocks: 0,
            bytes: 0,
            pieces: 0,
            post: Duration::ZERO,
            claim: Duration::ZERO,
            wait: Duration::ZERO,
            read: Duration::ZERO,
            commit: Duration::ZERO,
            outcome: Self::CANCELLED,
        }
    }

    /// Reads a peer's record. Only the outcome and the transport are required. An outcome that is
    /// not among [`Self::OUTCOMES`] becomes `other`, so that it is safe as a metric's label.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() <= TEXT_BYTES_MAX)?;
        let value =
            |key| text.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        let count = |key| value(key).map_or(Some(0), |count| count.parse().ok());
        let time = |key| {
            Duration::try_from_secs_f64(value(key).unwrap_or("0").parse::<f64>().ok()? / 1e3).ok()
        };
        let outcome = value("outcome")?;
        // The lane reaches logs and terminals.
        let lane = value("lane").filter(|lane| !lane.contains(char::is_control)).unwrap_or("none");
        Some(Self {
            outcome: Self::OUTCOMES.into_iter().find(|&known| known == outcome).unwrap_or("other"),
            lane: lane.into(),
            blocks: count("blocks")?,
            bytes: count("bytes")?,
            pieces: count("pieces")?,
            post: time("post_ms")?,
            claim: time("claim_ms")?,
            wait: time("wait_ms")?,
            read: time("read_ms")?,
            commit: time("commit_ms")?,
            ..Self::new("", None, value("transport")?.parse().ok()?)
        })
    }

    /// One record for reads that ran side by side, such as those of several ranks. It has the worst
    /// outcome, the bytes of all, and the longest time of each phase. `None` if there are no reads.
    pub fn total<'a>(reads: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let severity = |read: &&Self| (!read.is_ok(), read.outcome != Self::CANCELLED, read.bytes);
        let mut total = Self { bytes: 0, pieces: 0, ..reads.clone().max_by_key(severity)?.clone() };
        for read in reads {
            total.bytes = total.bytes.saturating_add(read.bytes);
            total.pieces = total.pieces.saturating_add(read.pieces);
            total.post = total.post.max(read.post);
            total.blocks = total.blocks.max(read.blocks);
            total.claim = total.claim.max(read.claim);
            total.wait = total.wait.max(read.wait);
            total.read = total.read.max(read.read);
            total.commit = total.commit.max(read.commit);
        }
        Some(total)
    }

    /// Whether the blocks arrived and were confirmed.
    pub fn is_ok(&self) -> bool {
        self.outcome == Self::OK
    }

    pub(crate) fn publish(&self) {
        let transport = self.transport.name();
        counter!("kvtransfer_transfers_total", "transport" => transport, "outcome" => self.outcome)
            .increment(1);
        if self.is_ok() {
            counter!("kvtransfer_bytes_total", "transport" => transport, "lane" => self.lane.clone())
                .increment(self.bytes);
            let phases = [
                ("claim", self.claim),
                ("wait", self.wait),
                ("read", self.read),
                ("commit", self.commit),
            ];
            for (phase, time) in phases {
                histogram!("kvtransfer_duration_seconds", "phase" => phase).record(time);
            }
        }
        tracing::debug!(record = ?self, "transfer");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_is_checked() {
        let outcome = |text: &str| Record::parse(text.as_bytes()).map(|record| record.outcome);
        assert_eq!(outcome("outcome=ok transport=tcp new_key=1"), Some("ok"));
        assert_eq!(outcome("outcome=new transport=tcp"), Some("other"));
        let forged = Record::parse(b"outcome=ok transport=tcp lane=rc\nforged").unwrap();
        assert_eq!(&*forged.lane, "none");
        for bad in ["read_ms=NaN", "read_ms=1e300", "bytes=-1", &"x".repeat(TEXT_BYTES_MAX)] {
            assert_eq!(outcome(&format!("outcome=ok transport=tcp {bad}")), None, "{bad}");
        }
    }
}
