//! The state changes that take a new queue pair to a connected one.

use std::sync::Arc;

use kvgate_rdma_sys as sys;

use crate::{Access, Error, QueuePair, Region};

const OUTSTANDING_READS_MAX: i32 = 16;
/// 4.096 µs × 2^17, or half a second, for each of eight tries.
const ACK_TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;
/// If the receiver has no free buffer, the sender retries every 0.64 ms, without limit.
const RNR_TIMER: u8 = 12;
const RNR_RETRY_FOREVER: u8 = 7;
const HOP_LIMIT: u8 = 64;
const SEQUENCE_MASK: u32 = 0xff_ffff;

/// The parameters that two queue pairs exchange out of band before they can connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    gid: [u8; 16],
    number: u32,
    first_sequence: u32,
    lid: u16,
    mtu: u8,
    outstanding_reads: u8,
}

impl Hello {
    /// The size on the wire.
    pub const BYTES: usize = 28;

    /// Serializes the parameters, big-endian.
    pub fn to_bytes(self) -> Vec<u8> {
        let number = self.number.to_be_bytes();
        let sequence = self.first_sequence.to_be_bytes();
        let limits = [self.mtu, self.outstanding_reads];
        [&self.gid[..], &number, &sequence, &self.lid.to_be_bytes(), &limits].concat()
    }

    /// Parses [`Self::to_bytes`]. `None` if the size is wrong or a field is out of range.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&gid, rest) = bytes.split_first_chunk()?;
        let (&number, rest) = rest.split_first_chunk()?;
        let (&sequence, rest) = rest.split_first_chunk()?;
        let (&lid, &[mtu, outstanding_reads]) = rest.split_first_chunk()? else { return None };
        let number = u32::from_be_bytes(number);
        let first_sequence = u32::from_be_bytes(sequence);
        let is_valid = (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&mtu.into())
            && number.max(first_sequence) <= SEQUENCE_MASK;
        let lid = u16::from_be_bytes(lid);
        is_valid.then_some(Self { gid, number, first_sequence, lid, mtu, outstanding_reads })
    }
}

/// A queue pair in the INIT state: its receives are posted, and it has no peer yet.
pub struct PreparedQueuePair {
    pair: QueuePair,
    hello: Hello,
}

impl PreparedQueuePair {
    /// `messages` must be [`MESSAGE_MEMORY_BYTES`](crate::MESSAGE_MEMORY_BYTES) long and unused.
    /// `first_sequence` should be random, so that stray packets of an earlier pair are rejected.
    pub fn new(messages: Arc<Region>, access: Access, first_sequence: u32) -> Result<Self, Error> {
        let device = Arc::clone(&messages.device);
        let mut pair = QueuePair::create(messages)?;
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            port_num: device.port.number,
            qp_access_flags: access.remote_flags(),
            ..Default::default()
        };
        pair.modify(
            attributes,
            sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS,
        )?;
        pair.start_receiving()?;
        let reads = device.limits.max_qp_rd_atom.min(device.limits.max_qp_init_rd_atom);
        let hello = Hello {
            gid: device.port.gid.octets(),
            number: pair.number(),
            first_sequence: first_sequence & SEQUENCE_MASK,
            lid: device.port.lid,
            mtu: device.port.mtu as u8,
            outstanding_reads: reads.clamp(1, OUTSTANDING_READS_MAX) as u8,
        };
        Ok(Self { pair, hello })
    }

    /// The parameters to send to the peer.
    pub fn hello(&self) -> Hello {
        self.hello
    }

    /// Connects. On RoCE it blocks while the kernel looks up the peer's Ethernet address.
    pub fn connect(self, peer: Hello) -> Result<QueuePair, Error> {
        let Self { mut pair, hello } = self;
        let port = &pair.device().port;
        let route = sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: peer.gid },
                sgid_index: port.gid_index,
                hop_limit: HOP_LIMIT,
                ..Default::default()
            },
            // Inside an InfiniBand subnet, which the GID's first half names, the LID is enough.
            is_global: (port.is_ethernet || hello.gid[..8] != peer.gid[..8]).into(),
            dlid: peer.lid,
            port_num: port.number,
            ..Default::default()
        };
        let receiving = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: route,
            path_mtu: hello.mtu.min(peer.mtu).into(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_sequence,
            max_dest_rd_atomic: hello.outstanding_reads,
            min_rnr_timer: RNR_TIMER,
            ..Default::default()
        };
        let path =
            sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        pair.modify(receiving, path | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER)?;
        let sending = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTS,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RNR_RETRY_FOREVER,
            sq_psn: hello.first_sequence,
            max_rd_atomic: hello.outstanding_reads.min(peer.outstanding_reads),
            ..Default::default()
        };
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        pair.modify(sending, retries | sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC)?;
        Ok(pair)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_survives_the_wire_and_nothing_else_passes_for_one() {
        let hello = Hello {
            gid: [9; 16],
            number: 17,
            first_sequence: 5,
            lid: 3,
            mtu: 5,
            outstanding_reads: 16,
        };
        let bytes = hello.to_bytes();
        assert_eq!((bytes.len(), Hello::from_bytes(&bytes)), (Hello::BYTES, Some(hello)));
        assert_eq!(Hello::from_bytes(&bytes[1..]), None);
        assert_eq!(Hello::from_bytes(&Hello { mtu: 6, ..hello }.to_bytes()), None);
        assert_eq!(Hello::from_bytes(&Hello { number: 1 << 24, ..hello }.to_bytes()), None);
    }
}
