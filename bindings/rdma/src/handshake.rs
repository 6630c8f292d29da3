//! The state changes that take new queue pairs to connected ones.

use std::sync::Arc;

use kvgate_rdma_sys as sys;

use crate::{Access, Error, PathSettings, QueuePairs, Region, port::Port};

const OUTSTANDING_READS_MAX: i32 = 16;
/// 4.096 µs × 2^17, or half a second, for each of eight tries.
const ACK_TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;
/// If the receiver has no free buffer, the sender retries every 0.64 ms, without limit.
const RNR_TIMER: u8 = 12;
const RNR_RETRY_FOREVER: u8 = 7;
const HOP_LIMIT: u8 = 64;
const SEQUENCE_MASK: u32 = 0xff_ffff;

/// The parameters that two sides exchange out of band before their queue pairs can connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    gid: [u8; 16],
    number: u32,
    first_sequence: u32,
    lid: u16,
    mtu: u8,
    outstanding_reads: u8,
    /// Whether the port needs a global route header. [`Self::to_bytes`] leaves this out.
    pub requires_grh: bool,
    /// The numbers of the queue pairs after the first. [`Self::to_bytes`] leaves these out.
    pub extra_numbers: Vec<u32>,
}

impl Hello {
    /// The size on the wire.
    pub const BYTES: usize = 28;

    /// Serializes the parameters of the first queue pair, big-endian.
    pub fn to_bytes(&self) -> Vec<u8> {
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
        let hello = Self {
            gid,
            number: u32::from_be_bytes(number),
            first_sequence: u32::from_be_bytes(sequence),
            lid: u16::from_be_bytes(lid),
            mtu,
            outstanding_reads,
            requires_grh: false,
            extra_numbers: Vec::new(),
        };
        let is_valid = (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&mtu.into())
            && hello.number.max(hello.first_sequence) <= SEQUENCE_MASK;
        is_valid.then_some(hello)
    }
}

/// Queue pairs in the INIT state: their receives are posted, and they have no peer yet.
pub struct PreparedQueuePairs {
    pairs: QueuePairs,
    hello: Hello,
}

impl PreparedQueuePairs {
    /// Makes `count` queue pairs.
    ///
    /// `messages` must be [`MESSAGE_MEMORY_BYTES`](crate::MESSAGE_MEMORY_BYTES) long and unused.
    /// `first_sequence` should be random, so that stray packets of an earlier pair are rejected.
    pub fn new(
        messages: Arc<Region>,
        count: usize,
        access: Access,
        first_sequence: u32,
    ) -> Result<Self, Error> {
        let device = Arc::clone(&messages.device);
        let mut pairs = QueuePairs::create(messages, count)?;
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            pkey_index: device.path.pkey_index,
            port_num: device.port.number,
            qp_access_flags: access.remote_flags(),
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        (0..count).try_for_each(|index| pairs.modify(index, attributes, mask))?;
        pairs.start_receiving()?;
        let reads = device.limits.max_qp_rd_atom.min(device.limits.max_qp_init_rd_atom);
        let hello = Hello {
            gid: device.port.gid.octets(),
            number: pairs.number(0),
            first_sequence: first_sequence & SEQUENCE_MASK,
            lid: device.port.lid,
            mtu: device.port.mtu as u8,
            outstanding_reads: reads.clamp(1, OUTSTANDING_READS_MAX) as u8,
            requires_grh: device.port.requires_grh,
            extra_numbers: (1..count).map(|index| pairs.number(index)).collect(),
        };
        Ok(Self { pairs, hello })
    }

    /// The parameters to send to the peer.
    pub fn hello(&self) -> Hello {
        self.hello.clone()
    }

    /// Connects as many pairs as both sides have, and destroys the rest. On RoCE it blocks while
    /// the kernel looks up the peer's Ethernet address.
    pub fn connect(self, peer: &Hello) -> Result<QueuePairs, Error> {
        let Self { mut pairs, hello } = self;
        pairs.truncate(1 + peer.extra_numbers.len())?;
        let device = Arc::clone(pairs.device());
        let peer_numbers = [peer.number].into_iter().chain(peer.extra_numbers.iter().copied());
        for (index, peer_number) in (0..pairs.count()).zip(peer_numbers) {
            let receiving = sys::ibv_qp_attr {
                qp_state: sys::IBV_QPS_RTR,
                ah_attr: route(&device.port, device.path, peer),
                path_mtu: hello.mtu.min(peer.mtu).into(),
                dest_qp_num: peer_number & SEQUENCE_MASK,
                rq_psn: peer.first_sequence,
                max_dest_rd_atomic: hello.outstanding_reads,
                min_rnr_timer: RNR_TIMER,
                ..Default::default()
            };
            let path =
                sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
            pairs.modify(
                index,
                receiving,
                path | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER,
            )?;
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
            pairs.modify(
                index,
                sending,
                retries | sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC,
            )?;
        }
        Ok(pairs)
    }
}

fn route(port: &Port, path: PathSettings, peer: &Hello) -> sys::ibv_ah_attr {
    // The first half of an InfiniBand GID names its subnet. Inside one, the LID is usually enough.
    let is_other_subnet = port.gid.octets()[..8] != peer.gid[..8];
    let needs_grh = port.is_ethernet || is_other_subnet || port.requires_grh || peer.requires_grh;
    sys::ibv_ah_attr {
        grh: sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: peer.gid },
            sgid_index: port.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: path.traffic_class,
            ..Default::default()
        },
        is_global: needs_grh.into(),
        dlid: peer.lid,
        sl: path.service_level,
        port_num: port.number,
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello() -> Hello {
        Hello {
            gid: [9; 16],
            number: 17,
            first_sequence: 5,
            lid: 3,
            mtu: 5,
            outstanding_reads: 16,
            requires_grh: false,
            extra_numbers: Vec::new(),
        }
    }

    #[test]
    fn a_hello_survives_the_wire_and_nothing_else_passes_for_one() {
        let bytes = hello().to_bytes();
        assert_eq!((bytes.len(), Hello::from_bytes(&bytes)), (Hello::BYTES, Some(hello())));
        assert_eq!(Hello::from_bytes(&bytes[1..]), None);
        assert_eq!(Hello::from_bytes(&Hello { mtu: 6, ..hello() }.to_bytes()), None);
        assert_eq!(Hello::from_bytes(&Hello { number: 1 << 24, ..hello() }.to_bytes()), None);
    }

    #[test]
    fn inside_a_subnet_the_route_is_global_only_if_either_port_requires_it() {
        let is_global = |requires_grh, peer: Hello| {
            let port = Port {
                device: "mlx5_0".into(),
                number: 1,
                gid_index: 0,
                gid: [9; 16].into(),
                lid: 1,
                mtu: 5,
                is_active: true,
                is_ethernet: false,
                is_roce_v2: false,
                requires_grh,
            };
            route(&port, PathSettings::default(), &peer).is_global == 1
        };
        assert!(!is_global(false, hello()));
        assert!(is_global(true, hello()));
        assert!(is_global(false, Hello { requires_grh: true, ..hello() }));
        assert!(is_global(false, Hello { gid: [8; 16], ..hello() }));
    }
}
