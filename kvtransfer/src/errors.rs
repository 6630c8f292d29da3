//! The errors that several layers share.

use std::{io, net::SocketAddr};

use crate::TransportKind;

/// The largest request or reply.
pub(crate) const MESSAGE_BYTES_MAX: usize = 4 << 20;

/// Why a transport could not do something.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransportError {
    /// The library is missing, or it or the socket would not start.
    #[error("the {0} transport is not available: {1}")]
    Unavailable(TransportKind, String),
    /// Peers are told the listening address, so it must be one that they can dial.
    #[error("the transport must listen on one particular address, which its peers can reach")]
    Unspecified,
    /// Traffic beyond this host was not allowed.
    #[error(
        "{0} is not on loopback, and peers are not authenticated: give --cluster-cert, or allow it with --insecure"
    )]
    OffLoopback(SocketAddr),
    /// The two sides use different transports.
    #[error("the peer uses {theirs} and this side {ours}: give both the same --transport")]
    Differs {
        /// This side's.
        ours: TransportKind,
        /// The peer's.
        theirs: TransportKind,
    },
    /// The two sides speak different versions of a protocol.
    #[error(transparent)]
    Version(#[from] VersionMismatch),
    /// The text cannot be parsed as an [`Address`](crate::Address).
    #[error("not a transport address, such as ucx://127.0.0.1:5600")]
    BadAddress,
    /// The connection could not be made, or broke.
    #[error("the connection failed: {0}")]
    Connection(String),
    /// The memory could not be registered or deregistered.
    #[error("registration failed: {0}")]
    Registration(String),
    /// The key or the range names no registered memory of the peer.
    #[error("the peer refused to be read there")]
    Access,
    /// The peer sent something that the protocol does not allow.
    #[error("the peer sent a malformed message")]
    Malformed,
    /// The message is over the limit.
    #[error("the message is larger than {MESSAGE_BYTES_MAX} bytes")]
    TooLarge,
    /// A bound on connections or operations was reached.
    #[error("too many connections or operations are under way")]
    Busy,
    /// The peer did not answer in time.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// The read was given up.
    #[error("the read was cancelled")]
    Cancelled,
}

impl TransportError {
    pub(crate) fn connection(cause: impl std::fmt::Display) -> Self {
        Self::Connection(cause.to_string())
    }

    /// Logs why a listener has refused a peer. Only a version mismatch is a warning, since any
    /// port scanner causes the other errors.
    pub(crate) fn log_refusal(&self, peer: impl std::fmt::Display) {
        match self {
            Self::Version(_) => tracing::warn!("refused {peer}: {self}"),
            _ => tracing::debug!("refused {peer}: {self}"),
        }
    }

    pub(crate) fn closed() -> Self {
        Self::connection("the connection is closed")
    }

    pub(crate) fn registration(cause: impl std::fmt::Display) -> Self {
        Self::Registration(cause.to_string())
    }
}

impl From<io::Error> for TransportError {
    fn from(error: io::Error) -> Self {
        Self::connection(error)
    }
}

impl From<tokio::time::error::Elapsed> for TransportError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::TimedOut
    }
}

/// A peer speaks another version of a protocol.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the peer's wire version is {theirs}, and ours is {ours}: upgrade the older side, one release at a time"
)]
pub struct VersionMismatch {
    theirs: String,
    ours: String,
}

impl VersionMismatch {
    pub(crate) fn new(theirs: impl ToString, ours: impl ToString) -> Self {
        Self { theirs: theirs.to_string(), ours: ours.to_string() }
    }
}

/// Why memory was not registered. Nothing stays half registered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RegisterError {
    /// The region would exceed the ledger's budget.
    #[error("{asked} more bytes would pass the budget of {budget}, of which {in_use} are in use")]
    OverBudget {
        /// The size of the new region.
        asked: u64,
        /// Live and quarantined bytes.
        in_use: u64,
        /// The limit.
        budget: u64,
    },
    /// The kernel would not pin so much.
    #[error(
        "cannot pin {asked} more bytes under the memlock limit of {limit}, of which {in_use} are in \
         use: raise it (ulimit -l, LimitMEMLOCK= in systemd, --ulimit memlock=-1 in Docker), or \
         grant CAP_IPC_LOCK"
    )]
    Memlock {
        /// The new region's whole pages, once for each device.
        asked: u64,
        /// What the process has pinned already.
        in_use: u64,
        /// `RLIMIT_MEMLOCK`.
        limit: u64,
    },
    /// The pool has no blocks, empty blocks, too many, or ones that do not fit its memory.
    #[error("a pool needs 1 to 2^29 blocks, of at least one byte, that fit its memory")]
    Shape,
    /// Only UCX moves device memory.
    #[error("the {0} transport cannot take GPU memory: use ucx")]
    DeviceMemory(TransportKind),
    /// The node demands checksums, and the CPU cannot reach the memory.
    #[error("no checksum can be taken of GPU memory: verify by the lease alone")]
    DeviceChecksums,
    /// The kernel refused the mapping.
    #[error("cannot map {0} bytes: {1}")]
    Map(usize, io::Error),
    /// The transport refused the memory.
    #[error(transparent)]
    Transport(#[from] TransportError),
}
