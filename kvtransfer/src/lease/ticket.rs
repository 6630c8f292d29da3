//! Tickets: the KV metadata that a lender hands out and a reader presents.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    ids::{Digest, SecretId},
    wire::{self, REVISION, REVISION_MIN, VERSION},
};
use crate::{Address, TransportKind, VersionMismatch};

/// A TCP port on the lender's host. A lender on UCX or verbs also accepts releases and requests for
/// records there, so that a gateway needs no RDMA device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ControlAddress {
    pub(crate) port: u16,
    /// Whether the lender has credentials, and so requires mutual TLS there.
    pub(crate) tls: bool,
}

impl ControlAddress {
    pub(crate) fn address_on(self, lender: &Address) -> Address {
        let mut socket = lender.socket();
        socket.set_port(self.port);
        Address::new(TransportKind::Tcp, socket)
    }
}

/// The KV metadata of one request. Whoever has it can claim the blocks, or release them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub(crate) version: u8,
    pub(crate) address: Address,
    /// Changes each time the lender starts, so that older tickets are refused.
    pub(crate) incarnation: SecretId,
    pub(crate) lease: SecretId,
    pub(crate) ttl_ms: u64,
    /// How many tokens the blocks hold.
    pub(crate) tokens: u64,
    pub(crate) blocks: u32,
    pub(crate) digest: Digest,
    /// Set if the ticket was issued before its blocks were lent, so a claim may need retries.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) promised: bool,
    /// The lender's [`REVISION`].
    #[serde(default)]
    pub(crate) revision: u8,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) control: Option<ControlAddress>,
}

/// Makes a node's tickets. It can be sent to another process, such as an engine's scheduler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Issuer {
    pub(crate) address: Address,
    pub(crate) incarnation: SecretId,
    pub(crate) ttl_ms: u64,
    pub(crate) control: Option<ControlAddress>,
}

impl Issuer {
    /// Issues a ticket for [`Node::lend_with_ticket`](crate::Node::lend_with_ticket). A reader that
    /// claims before the blocks are lent waits for them.
    pub fn issue(&self, blocks: u32, tokens: u64, digest: Digest) -> Ticket {
        let Self { address, incarnation, ttl_ms, control } = self.clone();
        let lease = SecretId::random();
        Ticket {
            version: VERSION,
            address,
            incarnation,
            lease,
            ttl_ms,
            tokens,
            blocks,
            digest,
            promised: true,
            revision: REVISION,
            control,
        }
    }
}

impl Ticket {
    pub(crate) fn check_version(&self) -> Result<(), VersionMismatch> {
        let Self { version, revision, .. } = *self;
        if version == VERSION && revision >= REVISION_MIN {
            return Ok(());
        }
        Err(wire::mismatch(format!("{version}.{revision}")))
    }

    /// The ticket of one reader's share, which has at most as many blocks as the lease.
    pub(crate) fn of_share(&self, index: u16, digest: Digest) -> Self {
        Self { lease: self.lease.share(index), digest, ..self.clone() }
    }

    /// Where the lender listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How long the lease waits for a claim, from when it was made.
    pub fn time_to_live(&self) -> Duration {
        Duration::from_millis(self.ttl_ms)
    }

    /// How many blocks are lent.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }
}
