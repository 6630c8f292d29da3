//! The transports' names, and where a peer listens.

use std::{fmt, net::SocketAddr, str::FromStr};

use kvgate_ucx::Library;
use serde::{Deserialize, Serialize};

use super::TransportError;

/// The transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransportKind {
    /// InfiniBand, RoCE, shared memory or TCP, through `libucp`.
    Ucx,
    /// InfiniBand or RoCE, through `libibverbs` alone.
    Verbs,
    /// Encrypted, over UDP, with no library needed.
    Quic,
    /// Several TCP connections, with no library needed. Encrypted if the link has credentials.
    Tcp,
}

impl TransportKind {
    /// UCX if its library loads or `KVTRANSFER_UCX_LIBRARY` names one, and else QUIC.
    pub fn best_available() -> Self {
        if Library::chosen_path().is_some() || Library::load().is_ok() {
            Self::Ucx
        } else {
            Self::Quic
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Ucx, Self::Verbs, Self::Quic, Self::Tcp].into_iter().find(|kind| kind.name() == name)
    }

    /// The name in flags, addresses and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Verbs => "verbs",
            Self::Quic => "quic",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The SHA-256 of a listener's certificate.
pub(super) type Fingerprint = [u8; 32];

/// Where a link listens: `ucx://IP:PORT`, `verbs://IP:PORT`, `tcp://IP:PORT` or
/// `quic://IP:PORT/FINGERPRINT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub(super) transport: TransportKind,
    pub(super) socket: SocketAddr,
    pub(super) fingerprint: Option<Fingerprint>,
}

impl Address {
    pub(crate) fn tcp(socket: SocketAddr) -> Self {
        Self { transport: TransportKind::Tcp, socket, fingerprint: None }
    }

    /// The transport that listens there.
    pub fn transport(&self) -> TransportKind {
        self.transport
    }

    /// The host and the port.
    pub fn socket(&self) -> SocketAddr {
        self.socket
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once("://")?;
        let transport = TransportKind::named(name)?;
        let (socket, fingerprint) = if transport == TransportKind::Quic {
            let (socket, fingerprint) = rest.split_once('/')?;
            (socket, Some(hex::FromHex::from_hex(fingerprint).ok()?))
        } else {
            (rest, None)
        };
        Some(Self { transport, socket: socket.parse().ok()?, fingerprint })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.transport, self.socket)?;
        self.fingerprint.map_or(Ok(()), |fingerprint| write!(f, "/{}", hex::encode(fingerprint)))
    }
}

impl FromStr for Address {
    type Err = TransportError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).ok_or(TransportError::BadAddress)
    }
}

impl TryFrom<String> for Address {
    type Error = TransportError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}
