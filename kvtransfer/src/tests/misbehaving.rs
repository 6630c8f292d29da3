//! Reads that are slow, late or wrong, and registrations that fail.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::*;
use crate::{
    extents::Extents,
    ledger::RegionKey,
    memory::Memory,
    transport::{self, Cancel, Connection, Landing, Registrar, Registration},
};

type HeldRead = (RegionKey, Extents, Landing);

/// Passes calls on, and hands each read to the test. It ignores cancels and closes.
struct Holding {
    inner: Arc<dyn Connection>,
    reads: mpsc::Sender<HeldRead>,
}

impl Connection for Holding {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        self.inner.call(request)
    }

    fn read(&self, key: RegionKey, source: Extents, landing: Landing) -> Cancel {
        assert!(self.reads.try_send((key, source, landing)).is_ok());
        Box::new(|| ())
    }

    fn lane(&self) -> String {
        self.inner.lane()
    }

    fn close(&self) {}

    fn is_closed(&self) -> bool {
        false
    }
}

async fn hold_reads(
    reader: &Side,
    ticket: &Ticket,
) -> (Arc<dyn Connection>, mpsc::Receiver<HeldRead>) {
    let inner = reader.node.link().connection(ticket.address()).await.unwrap();
    let (reads, held) = mpsc::channel(1);
    let holding = Arc::new(Holding { inner: Arc::clone(&inner), reads });
    reader.node.link().replace_connection(ticket.address(), holding);
    (inner, held)
}

/// The checksum is off, so that the lease alone has to catch it.
#[tokio::test(flavor = "multi_thread")]
async fn blocks_that_were_reused_in_mid_read_are_thrown_away() {
    let lender = Side::new(TransportKind::Quic);
    let reader = Side::with(TransportKind::Quic, |config| config.verify = Verify::Lease);
    let ticket = lender.lend(POOL_BLOCKS, 1).await;
    let (connection, mut held) = hold_reads(&reader, &ticket).await;
    let reuse_then_read = async {
        let (key, source, landing) = held.recv().await.unwrap();
        lender.node.link().release(&ticket).await.unwrap();
        let next_request = lender.filled(POOL_BLOCKS, 2);
        drop(connection.read(key, source, landing));
        next_request
    };
    let (fetched, _next_request) = tokio::join!(reader.fetch(&ticket, 1), reuse_then_read);
    assert!(matches!(fetched, Err(TransferError::Refused(Refusal::Released))), "{fetched:?}");
    assert_eq!(reader.ledger.snapshot().kv_bytes_read, 0);
    reader.until_idle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_flipped_bit_fails_the_checksum() {
    for flip in [0, 1] {
        let (lender, reader) = (Side::new(TransportKind::Quic), Side::new(TransportKind::Quic));
        let ticket = lender.lend(2, 1).await;
        let (_, mut held) = hold_reads(&reader, &ticket).await;
        let deliver = async {
            let (.., mut landing) = held.recv().await.unwrap();
            let mut bytes = [pattern(1, 0), pattern(1, 1)].concat();
            bytes[BLOCK + 77] ^= flip;
            landing.write(0, &bytes).unwrap();
            landing.finish(Ok(()));
        };
        let (fetched, ()) = tokio::join!(reader.fetch(&ticket, 1), deliver);
        assert_eq!(fetched.err().map(|error| error.label()), (flip == 1).then_some("checksum"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_demands_checksums_refuses_a_lender_without() {
    let lender = Side::with(TransportKind::Quic, |config| config.verify = Verify::Lease);
    let fetched = Side::new(TransportKind::Quic).fetch(&lender.lend(2, 1).await, 1).await;
    assert!(matches!(fetched, Err(TransferError::NoChecksum)));
}

#[tokio::test]
async fn a_cancelled_read_keeps_its_blocks_until_it_completes() {
    let (lender, reader) = (Side::new(TransportKind::Quic), Side::new(TransportKind::Quic));
    let ticket = lender.lend(POOL_BLOCKS, 1).await;
    let (_, mut held) = hold_reads(&reader, &ticket).await;
    let (.., mut landing) = tokio::select! {
        _ = reader.fetch(&ticket, 1) => panic!("the read is held"),
        read = held.recv() => read.unwrap(),
    };
    lender.until_idle().await;
    tokio::time::pause();
    reader.until("a quarantine", |it| it.blocks_quarantined == POOL_BLOCKS as u64).await;
    assert!(reader.pool.try_allocate(1).is_none());
    assert_eq!(reader.ledger.snapshot().regions[0].holders.operation, 1);

    landing.write(0, b"late").unwrap();
    landing.finish(Ok(()));
    reader.until("the blocks back", |it| it.blocks_in_use + it.blocks_quarantined == 0).await;
}

/// Refuses regions of one byte, and cannot deregister those of two.
struct Stubborn(usize);

impl Registrar for Stubborn {
    fn kind(&self) -> TransportKind {
        TransportKind::Ucx
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        if memory.len() == 1 { Err(TransportError::Busy) } else { Ok(Box::new(Self(memory.len()))) }
    }
}

impl transport::Registration for Stubborn {
    fn packed_key(&self) -> Bytes {
        Bytes::new()
    }

    fn deregister(&mut self) -> Result<(), TransportError> {
        if self.0 == 2 { Err(TransportError::Busy) } else { Ok(()) }
    }
}

#[test]
fn the_books_balance_whatever_fails() {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    const BUDGET: u64 = 120;
    for seed in 0..20 {
        let (mut rng, ledger) = (StdRng::seed_from_u64(seed), Ledger::new(BUDGET));
        let (mut holds, mut stuck) = (Vec::<crate::ledger::Region>::new(), 0);
        for _ in 0..400 {
            let (before, len) = (ledger.snapshot(), rng.random_range(1..20));
            match rng.random_range(0..5) {
                0 | 1 => {
                    let fits = before.registered_bytes + before.quarantined_bytes + len <= BUDGET;
                    let region = ledger.register(&Stubborn(0), len as usize, "test");
                    assert_eq!(region.is_ok(), fits && len != 1, "seed {seed}");
                    stuck += if region.is_ok() && len == 2 { 2 } else { 0 };
                    holds.extend(region);
                }
                _ if holds.is_empty() => {}
                2 => holds.push(
                    holds[rng.random_range(0..holds.len())].hold(crate::ledger::Holder::Lease),
                ),
                _ => drop(holds.swap_remove(rng.random_range(0..holds.len()))),
            }
            let now = ledger.snapshot();
            let open = now.registered_bytes_total - now.deregistered_bytes_total;
            assert_eq!(open, now.registered_bytes + now.quarantined_bytes, "seed {seed}");
            let holders: u64 =
                now.regions.iter().map(|it| it.holders.pool + it.holders.lease).sum();
            assert_eq!(holders, holds.len() as u64, "seed {seed}");
        }
        drop(holds);
        let end = ledger.snapshot();
        assert_eq!((end.registered_bytes, end.quarantined_bytes), (0, stuck), "seed {seed}");
        assert!(end.journal.len() <= 256);
    }
}

#[tokio::test]
async fn nothing_leaves_loopback_unasked() {
    let side = Side::new(TransportKind::Quic);
    let elsewhere = format!("quic://192.0.2.1:1/{}", "0".repeat(64)).parse().unwrap();
    let ticket = Ticket { address: elsewhere, ..side.lend(1, 1).await };
    let released = side.node.link().release(&ticket).await;
    assert!(matches!(released, Err(TransferError::Transport(TransportError::OffLoopback(_)))));
}

#[tokio::test]
async fn quic_refuses_a_certificate_that_the_address_does_not_name() {
    let side = Side::new(TransportKind::Quic);
    let ticket = side.lend(1, 1).await;
    let wrong = format!("quic://{}/{}", ticket.address().socket(), "0".repeat(64)).parse().unwrap();
    let connected = side.node.link().connection(&wrong).await;
    assert!(matches!(connected, Err(TransportError::Connection(_))));
}

#[tokio::test]
async fn the_ledger_is_found_by_pid() {
    let side = Side::new(TransportKind::Quic);
    tokio::spawn(side.ledger.serve().unwrap());
    let snapshot = Snapshot::of_process(std::process::id()).await.unwrap();
    assert_eq!((snapshot.registered_bytes, &*snapshot.regions[0].owner), (8 << 20, "test"));
}
