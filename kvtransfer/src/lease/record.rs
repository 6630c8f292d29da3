//! What one transfer did.

use std::{fmt, net::Ipv4Addr, time::Duration};

use metrics::{counter, histogram};

use crate::{Address, TransportKind};

/// The timings and outcome of one transfer, successful or not. It holds no key or lease id.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The request that it served.
    pub request_id: String,
    /// The lender's socket address.
    pub peer: std::net::SocketAddr,
    /// The reader's transport.
    pub transport: TransportKind,
    /// What carried the bytes (`rc_verbs`, `cma`, `tcp`, `udp`...), or `none` before a claim.
    pub lane: String,
    /// The blocks that were claimed.
    pub blocks: u64,
    /// Their size.
    pub bytes: u64,
    /// The time to connect and claim.
    pub claim: Duration,
    /// The time until the destination blocks were free.
    pub wait: Duration,
    /// The time on the wire. The reader hashes the blocks during it.
    pub read: Duration,
    /// The time for the lender's confirmation, and for its checksum if that was not ready yet.
    pub commit: Duration,
    /// `ok`, `cancelled`, or a [`TransferError::label`](crate::TransferError::label).
    pub outcome: &'static str,
}

/// As `key=value` words, without the peer's address, since an engine's clients may see it.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { outcome, transport, lane, blocks, bytes, .. } = self;
        let millis = |time: Duration| time.as_secs_f64() * 1e3;
        let claim = millis(self.claim);
        let wait = millis(self.wait);
        let read = millis(self.read);
        let commit = millis(self.commit);
        write!(
            f,
            "outcome={outcome} transport={transport} lane={lane} blocks={blocks} bytes={bytes} \
             claim_ms={claim:.2} wait_ms={wait:.2} read_ms={read:.2} commit_ms={commit:.2}"
        )
    }
}

impl Record {
    /// Every [`Self::outcome`] there is.
    pub const OUTCOMES: [&'static str; 10] = [
        Self::OK,
        "cancelled",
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

    /// The record of a transfer that has not begun.
    pub(crate) fn new(request_id: &str, peer: Option<&Address>, transport: TransportKind) -> Self {
        Self {
            request_id: request_id.to_owned(),
            peer: peer.map_or((Ipv4Addr::UNSPECIFIED, 0).into(), Address::socket),
            transport,
            lane: "none".into(),
            blocks: 0,
            bytes: 0,
            claim: Duration::ZERO,
            wait: Duration::ZERO,
            read: Duration::ZERO,
            commit: Duration::ZERO,
            outcome: "cancelled",
        }
    }

    /// Adds a read that ran at the same time as the others.
    pub(crate) fn add(&mut self, read: Self) {
        self.peer = read.peer;
        self.lane = read.lane;
        self.bytes += read.bytes;
        self.blocks = self.blocks.max(read.blocks);
        self.claim = self.claim.max(read.claim);
        self.wait = self.wait.max(read.wait);
        self.read = self.read.max(read.read);
        self.commit = self.commit.max(read.commit);
    }

    pub(crate) fn publish(&self) {
        let transport = self.transport.name();
        counter!("kvtransfer_transfers_total", "transport" => transport, "outcome" => self.outcome)
            .increment(1);
        if self.outcome == Self::OK {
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
