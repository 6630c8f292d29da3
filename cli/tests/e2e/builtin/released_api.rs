//! Uses every public item of `kvtransfer` 0.1.0 from outside the crate, with its released type.
//!
//! Nothing here runs: if this file stops compiling, a change has broken the library's users. Add
//! each release's new items, and never edit the older ones.
#![allow(dead_code, deprecated, unsafe_code, reason = "this file only has to compile")]

use std::{
    error::Error,
    fmt::{Debug, Display},
    hash::Hash,
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use kvtransfer::{
    Address, Adopted, Blocks, Change, Credentials, CredentialsError, Digest, FaultKind, FaultPlan,
    FaultRule, FaultSite, Faults, Fetch, Holders, Issuer, JournalEntry, KernelRegion, KernelView,
    Layout, Ledger, Link, LinkConfig, Memory, MemoryKind, Node, NodeConfig, PeerEntry, PeerId,
    PeerResource, PlanError, Pool, PoolTooSmall, Record, Refusal, RegionEntry, RegisterError,
    Reply, Service, Snapshot, Ticket, TransferError, TransportError, TransportKind, Verify,
};
use serde::{Serialize, de::DeserializeOwned};

/// Fails to compile unless each type has the bounds.
macro_rules! implement {
    ([$($bounds:tt)*]: $($type:ty),*) => {
        const _: fn() = || {
            fn check<T: $($bounds)*>() {}
            $(check::<$type>();)*
        };
    };
}

/// Fails to compile unless the struct has these public fields, of these types.
macro_rules! fields {
    ($struct:ty { $($field:ident: $type:ty),* }) => {
        $(const _: fn(&mut $struct) -> &mut $type = |value| &mut value.$field;)*
    };
}

/// Fails to compile unless the enum has these variants without fields.
macro_rules! variants {
    ($enum:ident: $($variant:ident),*) => {
        $(const _: $enum = $enum::$variant;)*
    };
}

implement!([Send]: Reply);
implement!([Send + Sync]: Node, Blocks, Memory);
implement!([Send + Sync + Clone]: Ledger, Link, Pool, Adopted);
implement!([Send + Sync + Clone + Debug]:
    Address, Credentials, FaultPlan, FaultRule, Faults, Fetch<'static>, Issuer, JournalEntry,
    KernelRegion, KernelView, Layout, LinkConfig, NodeConfig, PeerEntry, Record, RegionEntry,
    Snapshot, Ticket, TransportError);
implement!([Send + Sync + Copy + Debug + Eq]:
    Change, Digest, FaultKind, FaultSite, Holders, MemoryKind, PeerId, PeerResource, Refusal,
    TransportKind, Verify);
implement!([Debug]: Blocks);
implement!([PartialEq]: FaultPlan, FaultRule);
implement!([Eq]: KernelRegion, Layout);
implement!([Eq + Hash]: Address, PeerId, TransportKind);
implement!([Default]: KernelView, LinkConfig, NodeConfig, Snapshot);
implement!([Display]: Address, FaultPlan, Record, TransportKind);
implement!([Serialize + DeserializeOwned]:
    Address, Change, Digest, FaultKind, FaultPlan, FaultRule, FaultSite, Holders, Issuer,
    JournalEntry, KernelRegion, KernelView, MemoryKind, PeerEntry, PeerResource, Refusal,
    RegionEntry, Snapshot, Ticket, TransportKind);
implement!([Error + Send + Sync]:
    CredentialsError, PlanError, PoolTooSmall, Refusal, RegisterError, TransferError,
    TransportError);
implement!([FromStr<Err = TransportError> + TryFrom<String> + Into<String>]: Address);
implement!([FromStr<Err = PlanError>]: FaultPlan);
implement!([From<TransportError>]: RegisterError, TransferError);
implement!([From<Refusal>]: TransferError);
implement!([From<tokio::time::error::Elapsed>]: TransportError);

fields!(LinkConfig {
    transport: Option<TransportKind>, insecure: bool, credentials: Option<Credentials>,
    call_timeout: Duration, rdma_device: Option<String>, faults: Option<Faults>
});
fields!(NodeConfig {
    link: LinkConfig,
    listen: SocketAddr,
    lease_ttl: Duration,
    read_timeout: Duration,
    verify: Verify,
    report_to_lender: bool
});
fields!(Record {
    request_id: String, peer: SocketAddr, transport: TransportKind, lane: String, blocks: u64,
    bytes: u64, claim: Duration, wait: Duration, read: Duration, commit: Duration,
    outcome: &'static str
});
fields!(Snapshot {
    version: u32, regions: Vec<RegionEntry>, peers: Vec<PeerEntry>, registered_bytes: u64,
    quarantined_bytes: u64, registered_bytes_total: u64, deregistered_bytes_total: u64,
    budget_bytes: u64, leases_open: u64, blocks: u64, blocks_in_use: u64, blocks_quarantined: u64,
    kv_bytes_read: u64, journal: Vec<JournalEntry>
});
fields!(RegionEntry {
    id: u64,
    owner: String,
    address: u64,
    length: u64,
    pinned_bytes: u64,
    memory: MemoryKind,
    transport: TransportKind,
    age_seconds: f64,
    holders: Holders,
    quarantined: bool
});
fields!(Holders { pool: u64, lease: u64, operation: u64 });
fields!(PeerEntry {
    resource: PeerResource,
    transport: TransportKind,
    peer: String,
    age_seconds: f64
});
fields!(JournalEntry { at_seconds: f64, change: Change, region: u64, owner: String, bytes: u64 });
fields!(KernelView {
    pinned_bytes: Option<u64>, memlock_limit_bytes: Option<u64>, regions: Option<Vec<KernelRegion>>
});
fields!(KernelRegion { device: String, length: u64 });
fields!(FaultPlan { seed: u32, rules: Vec<FaultRule> });
fields!(FaultRule { kind: FaultKind, site: Option<FaultSite> });

variants!(Change: Registered, Deregistered, Quarantined);
variants!(FaultKind:
    Delay, DropMessage, RepeatMessage, LostPeer, Stall, ShortRead, FlipBit, LateWrite, StaleKey,
    QueuePairError, LeakRegion, FailedRegistration);
variants!(FaultSite: Prefill, Decode, Shim, Gateway);
variants!(MemoryKind: Host, Cuda);
variants!(PeerResource: Endpoint, RemoteKey);
variants!(Refusal:
    Unknown, Restarted, Expired, Released, PeerGone, Taken, NotClaimed, Committed, Mismatch,
    Malformed);
variants!(RegisterError: Shape, DeviceChecksums);
variants!(TransferError: Mismatch, NoRoom, Checksum, NoChecksum);
variants!(TransportError:
    Unspecified, BadAddress, Access, Malformed, TooLarge, Busy, TimedOut, Cancelled);
variants!(TransportKind: Ucx, Verbs, Quic);

fn variants_with_fields() {
    let _: fn(io::Error) -> PlanError = PlanError::Read;
    let _: fn(String) -> PlanError = PlanError::Syntax;
    let _: fn(u32) -> PlanError = PlanError::Version;
    let _: fn(usize, &'static str) -> PlanError = PlanError::Rule;
    let _ = RegisterError::OverBudget { asked: 0_u64, in_use: 0_u64, budget: 0_u64 };
    let _ = RegisterError::Memlock { asked: 0_u64, in_use: 0_u64, limit: 0_u64 };
    let _: fn(TransportKind) -> RegisterError = RegisterError::DeviceMemory;
    let _: fn(usize, io::Error) -> RegisterError = RegisterError::Map;
    let _: fn(TransportError) -> RegisterError = RegisterError::Transport;
    let _: fn(u8) -> TransferError = TransferError::Version;
    let _: fn(Refusal) -> TransferError = TransferError::Refused;
    let _: fn(TransportError) -> TransferError = TransferError::Transport;
    let _: fn(TransportKind, String) -> TransportError = TransportError::Unavailable;
    let _: fn(SocketAddr) -> TransportError = TransportError::OffLoopback;
    let _ = TransportError::Differs { ours: TransportKind::Ucx, theirs: TransportKind::Quic };
    let _: fn(String) -> TransportError = TransportError::Connection;
    let _: fn(String) -> TransportError = TransportError::Registration;
}

/// Users may match `Verify` without a wildcard, so it cannot gain a variant.
fn exhaustive(verify: Verify) {
    match verify {
        Verify::Lease | Verify::Checksum => {}
    }
}

/// Users implement `Service`, so it cannot gain a required method.
struct Echo;

impl Service for Echo {
    fn call(&self, PeerId(_): PeerId, request: Bytes, reply: Reply) {
        reply.send(request);
    }

    fn peer_gone(&self, _: PeerId) {}
}

fn pools_and_blocks(node: &Node, adopted: &Adopted, span: *mut [u8]) {
    let _: fn(Vec<usize>, usize, usize, usize) -> Layout = Layout::new;
    let _: fn(usize, usize) -> Layout = Layout::packed;
    // SAFETY: this function is never called.
    let memory: Memory = unsafe { Memory::foreign(span, MemoryKind::Host, ()) };
    let _: Result<Adopted, RegisterError> = node.adopt("", memory, Layout::packed(1, 1));
    let _: fn(&Node, &str, usize, usize) -> Result<Pool, RegisterError> = Node::pool;
    let _: Option<Blocks> = adopted.blocks(&[0_u32], ());
    let _: [fn(&Pool) -> usize; 2] = [Pool::block_size, Pool::capacity];
    let _: fn(&Pool, usize) -> Option<Blocks> = Pool::try_allocate;
    let _: fn(&Blocks) -> usize = Blocks::len;
    let _: fn(&Blocks) -> bool = Blocks::is_empty;
    let _: fn(&Blocks, usize) -> &[u8] = Blocks::block;
    let _: fn(&mut Blocks, usize) -> &mut [u8] = Blocks::block_mut;
    let _: fn(&mut Blocks, Blocks) = Blocks::append;
    let _: fn(&mut Blocks, usize) -> Blocks = Blocks::split_off;
}

fn nodes_and_tickets() {
    let _: fn(NodeConfig, &Ledger) -> Result<Node, TransportError> = Node::start;
    let _: fn(&Node) -> TransportKind = Node::transport;
    let _: fn(&Node) -> Issuer = Node::issuer;
    let _: fn(&Node) -> &Link = Node::link;
    let _: fn(&Issuer, u32, u64, Digest) -> Ticket = Issuer::promise;
    let _: Digest = Digest::of([b"".as_slice()]);
    let _: fn(&Ticket) -> &Address = Ticket::address;
    let _: fn(&Ticket) -> Duration = Ticket::time_to_live;
    let _: fn(&Ticket) -> u32 = Ticket::blocks;
    let _: fn(&Ticket) -> u64 = Ticket::tokens;
    let _: fn(&TransferError) -> &'static str = TransferError::label;
    let _: [&'static str; 10] = Record::OUTCOMES;
}

fn links(config: &LinkConfig, address: SocketAddr, ledger: &Ledger) {
    let _: Result<Link, TransportError> = Link::dial_only(config, ledger);
    let _: Result<(Link, Address), TransportError> =
        Link::listen(config, address, Arc::new(Echo), ledger);
    let _: fn(&Link) -> TransportKind = Link::transport;
    let _: fn(&Address) -> TransportKind = Address::transport;
    let _: fn(&Address) -> SocketAddr = Address::socket;
    let _: fn() -> TransportKind = TransportKind::best_available;
    let _: fn(TransportKind) -> &'static str = TransportKind::name;
    let _: Result<Credentials, CredentialsError> = Credentials::from_pem(b"", b"", b"");
    let _: fn(u64) -> PeerId = PeerId;
}

fn ledgers_and_faults(ledger: &Ledger, faults: &Faults, plan: &FaultPlan) {
    let _: fn(u64) -> Ledger = Ledger::new;
    let _: fn(&Ledger) -> Snapshot = Ledger::snapshot;
    let _: io::Result<_> = ledger.serve().map(tokio::spawn);
    let _: fn(&Snapshot) -> u64 = Snapshot::expected_pinned_bytes;
    let _: fn(&mut Snapshot, Snapshot) = Snapshot::merge;
    let _: fn(&Snapshot) = Snapshot::publish;
    let _: fn(u32) -> KernelView = KernelView::of_process;
    let _: fn(&KernelView, &Snapshot) -> Option<i64> = KernelView::unexplained_bytes;
    let _: fn(&[FaultSite]) -> Faults = Faults::new;
    let _: fn(&Faults, &FaultPlan) = Faults::set;
    tokio::spawn(faults.follow(PathBuf::new(), plan));
    let _: fn(u32, Vec<FaultRule>) -> FaultPlan = FaultPlan::new;
    let _: fn(&Path) -> Result<String, PlanError> = FaultPlan::read_file;
    let _: fn(FaultKind) -> &'static str = FaultKind::name;
    let _: fn(FaultSite) -> &'static str = FaultSite::name;
}

/// Spawning also checks that each future is `Send`.
fn async_functions(node: Node, pool: Pool, digest: Digest) {
    tokio::spawn(async move {
        let blocks: Result<Blocks, PoolTooSmall> = pool.allocate(1_usize).await;
        let ticket: Ticket = node.lend(blocks.unwrap(), 1_u64, digest).await;
        let () = node.honour(&ticket, pool.try_allocate(1).unwrap()).await;
        let fetch = Fetch { request_id: "", ticket: &ticket, digest, blocks: 0..1_u32 };
        let _: (Result<Blocks, TransferError>, Record) =
            node.fetch(fetch.clone(), async { None }).await;
        let _: (Result<Blocks, TransferError>, Record) =
            node.fetch_last(fetch, async { None }).await;
        let link = node.link();
        let _: Result<Bytes, TransportError> =
            link.call(ticket.address(), Bytes::new(), Duration::ZERO).await;
        let _: Result<(), TransferError> = link.release(&ticket).await;
        let _: Result<Option<String>, TransferError> = link.record_of(&ticket).await;
        let _: io::Result<Snapshot> = Snapshot::of_process(1_u32).await;
    });
}
