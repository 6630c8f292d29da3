//! The settings of a node.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use crate::LinkConfig;

/// What a reader checks before it hands blocks to its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verify {
    /// The lender's confirmation that it held the blocks throughout the read.
    Lease,
    /// The lease's confirmation, and also a match with the lender's checksum of the blocks.
    Checksum,
}

/// How a [`Node`](crate::Node) listens, lends and reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeConfig {
    /// The transport, and whom it may reach.
    pub link: LinkConfig,
    /// Where readers reach this node. By default, a free port on loopback.
    pub listen: SocketAddr,
    /// How long a lease waits for its claim, and then for each renewal: 10 ms to a day.
    pub lease_ttl: Duration,
    /// How long one read may take.
    pub read_timeout: Duration,
    /// Whether this node computes checksums as a lender, and requires them as a reader.
    pub verify: Verify,
    /// Whether a reader sends each transfer's record to the lender, where a gateway can fetch it.
    pub report_to_lender: bool,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            link: LinkConfig::default(),
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            lease_ttl: Duration::from_secs(30),
            read_timeout: Duration::from_secs(60),
            verify: Verify::Checksum,
            report_to_lender: false,
        }
    }
}
