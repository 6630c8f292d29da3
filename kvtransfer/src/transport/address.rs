//! Where a peer listens.

use std::{fmt, net::SocketAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{TransportError, TransportKind};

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
    /// The address of a listener on any transport but QUIC.
    pub(crate) fn new(transport: TransportKind, socket: SocketAddr) -> Self {
        Self { transport, socket, fingerprint: None }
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
        let transport = name.parse().ok()?;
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
