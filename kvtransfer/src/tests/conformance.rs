//! What every transport must do.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::*;
use crate::extents::Extents;

for_each_transport!(
    scattered_blocks_arrive_in_order,
    a_range_reads_only_its_blocks,
    concurrent_transfers_do_not_mix,
    a_node_can_fetch_from_itself,
    a_closed_connection_does_not_harm_the_next,
    a_ticket_serves_one_reader,
    another_prompts_ticket_is_released_unread,
    an_unclaimed_lease_expires,
    a_claim_is_renewed_while_it_waits_for_room,
    a_third_party_can_release,
    abandoned_fetches_strand_nothing,
    a_readers_death_ends_its_claims,
    a_restarted_lenders_tickets_fail,
    a_region_goes_with_its_last_holder,
    calls_are_answered_in_any_order,
    garbage_is_refused,
);

async fn scattered_blocks_arrive_in_order(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    for count in [1, 2, 65, POOL_BLOCKS] {
        let json = serde_json::to_string(&lender.lend(count, 1).await).unwrap();
        let ticket = serde_json::from_str(&json).unwrap();
        let (blocks, record) =
            reader.node.fetch(whole(&ticket, 1), async { Some(reader.filled(count, 9)) }).await;
        assert_holds(&blocks.unwrap(), 1, 0);
        assert_eq!((record.outcome, record.bytes), ("ok", (count * BLOCK) as u64));
        assert!(!["none", "unknown"].contains(&&*record.lane), "{record:?}");
        assert_eq!(lender.ledger.snapshot().leases_open, 0);
    }
    assert_eq!(reader.ledger.snapshot().kv_bytes_read, ((68 + POOL_BLOCKS) * BLOCK) as u64);
    lender.until_idle().await;
}

async fn a_range_reads_only_its_blocks(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    let ticket = lender.lend(8, 1).await;
    let fetch = Fetch { blocks: 5..8, ..whole(&ticket, 1) };
    let mut blocks = reader.node.fetch(fetch, async { Some(reader.filled(5, 9)) }).await.0.unwrap();
    assert_holds(&blocks.split_off(3), 9, 3);
    assert_holds(&blocks, 1, 5);

    let ticket = lender.lend(8, 1).await;
    let fetch = Fetch { blocks: 8..8, ..whole(&ticket, 1) };
    let (_, record) = reader.node.fetch(fetch, async { reader.pool.try_allocate(0) }).await;
    assert_eq!((record.outcome, record.bytes), ("ok", 0));
    lender.until_idle().await;
}

async fn concurrent_transfers_do_not_mix(kind: TransportKind) {
    let lender = &TestNode::new(kind);
    let reader = &TestNode::new(kind);
    join_all((0..32).map(|seed| async move {
        let ticket = lender.lend(1 + usize::from(seed) * 2, seed).await;
        assert_holds(&reader.fetch(&ticket, seed).await.unwrap(), seed, 0);
    }))
    .await;
    let endpoints = reader.ledger.snapshot().peers;
    assert_eq!(endpoints.iter().filter(|peer| peer.resource == PeerResource::Endpoint).count(), 1);
}

async fn a_node_can_fetch_from_itself(kind: TransportKind) {
    let both = TestNode::new(kind);
    assert_holds(&both.fetch(&both.lend(100, 1).await, 1).await.unwrap(), 1, 0);
}

/// The new socket usually gets the closed one's number, and must not get its pending events.
async fn a_closed_connection_does_not_harm_the_next(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    // In the emulated VM, a connection takes up to seconds.
    let rounds = if crate::kernel::rdma_devices() > 0 { 2 } else { 40 };
    for round in 0..rounds {
        let ticket = lender.lend(1, round).await;
        assert_holds(&reader.fetch(&ticket, round).await.unwrap(), round, 0);
        reader.node.link().connection(ticket.address()).await.unwrap().close();
    }
}

async fn a_ticket_serves_one_reader(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    let ticket = lender.lend(2, 1).await;
    reader.fetch(&ticket, 1).await.unwrap();
    assert!(matches!(reader.fetch(&ticket, 1).await, Err(TransferError::Refused(Refusal::Taken))));
}

async fn another_prompts_ticket_is_released_unread(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    let ticket = lender.lend(2, 1).await;
    assert!(matches!(reader.fetch(&ticket, 2).await, Err(TransferError::Mismatch)));
    // The lender checks too, so an edited ticket gets no further.
    let edited = Ticket { digest: digest(2), ..lender.lend(2, 1).await };
    let refused = reader.fetch(&edited, 2).await;
    assert!(matches!(refused, Err(TransferError::Refused(Refusal::Mismatch))));
    lender.until_idle().await;
    assert_eq!(reader.ledger.snapshot().kv_bytes_read, 0);
}

async fn an_unclaimed_lease_expires(kind: TransportKind) {
    let lender = TestNode::with(kind, |config| config.lease_ttl = Duration::from_millis(20));
    let ticket = lender.lend(2, 1).await;
    lender.until_idle().await;
    let late = TestNode::new(kind).fetch(&ticket, 1).await;
    assert!(matches!(late, Err(TransferError::Refused(Refusal::Expired))), "{late:?}");
}

async fn a_claim_is_renewed_while_it_waits_for_room(kind: TransportKind) {
    let lender = TestNode::with(kind, |config| config.lease_ttl = Duration::from_secs(3));
    let reader = TestNode::new(kind);
    reader.until_it_can_fetch_from(&lender).await;
    let ticket = lender.lend(2, 1).await;
    let destination = async {
        // A later lease that nobody renews runs out first.
        lender.lend(1, 2).await;
        lender.until("an expiry", |ledger| ledger.leases_open < 2).await;
        reader.pool.try_allocate(2)
    };
    assert_holds(&reader.node.fetch(whole(&ticket, 1), destination).await.0.unwrap(), 1, 0);
}

async fn a_third_party_can_release(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    let config = link_config(kind);
    let gateway = Link::dial_only(&config, &Ledger::new(0)).unwrap();
    let ticket = lender.lend(2, 1).await;
    let destination = async {
        tokio::task::yield_now().await;
        gateway.release(&ticket).await.unwrap();
        assert_eq!(lender.ledger.snapshot().blocks_in_use, 0);
        reader.pool.try_allocate(2)
    };
    let (blocks, _) = reader.node.fetch(whole(&ticket, 1), destination).await;
    assert!(matches!(blocks, Err(TransferError::Refused(Refusal::Released))));
    gateway.release(&ticket).await.unwrap();
}

async fn abandoned_fetches_strand_nothing(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    for round in 0..40 {
        let ticket = lender.lend(512, round).await;
        let mut fetch = Box::pin(reader.fetch(&ticket, round));
        // Drop the fetch at its first, second, third... wake-up, to cover every phase.
        let mut polls = 0..round % 5;
        std::future::poll_fn(|cx| {
            match fetch.as_mut().poll(cx).is_pending() && polls.next().is_some() {
                true => std::task::Poll::Pending,
                false => std::task::Poll::Ready(()),
            }
        })
        .await;
        drop(fetch);
        lender.until_idle().await;
        reader.until_idle().await;
    }
    assert_holds(&reader.fetch(&lender.lend(512, 1).await, 1).await.unwrap(), 1, 0);
}

async fn a_readers_death_ends_its_claims(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    // Too large for one round trip, whose commit follows in the background and would connect anew.
    reader.fetch(&lender.lend(40, 1).await, 1).await.unwrap();
    let ticket = lender.lend(2, 1).await;
    let (claimed, on_claim) = oneshot::channel();
    let never_ready = async {
        // A destination that is not ready is polled again only after the claim.
        tokio::task::yield_now().await;
        claimed.send(()).unwrap();
        pending().await
    };
    let mut fetch = Box::pin(reader.node.fetch(whole(&ticket, 1), never_ready));
    tokio::select! {
        _ = &mut fetch => panic!("the fetch has no destination"),
        _ = on_claim => {}
    }
    reader.node.link().connection(ticket.address()).await.unwrap().close();
    lender
        .until("no lease or peer", |ledger| ledger.leases_open == 0 && ledger.peers.is_empty())
        .await;
    reader.until("no endpoint or key", |ledger| ledger.peers.is_empty()).await;
}

async fn a_restarted_lenders_tickets_fail(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    reader.fetch(&lender.lend(2, 1).await, 1).await.unwrap();
    let old = lender.lend(2, 1).await;
    drop(lender);
    reader.until("the peer gone", |ledger| ledger.peers.is_empty()).await;

    let lender = TestNode::new(kind);
    let new = lender.lend(2, 1).await;
    let redirected = Ticket { address: new.address.clone(), ..old };
    let refused = reader.fetch(&redirected, 1).await;
    assert!(matches!(refused, Err(TransferError::Refused(Refusal::Restarted))));
    assert_holds(&reader.fetch(&new, 1).await.unwrap(), 1, 0);
}

async fn a_region_goes_with_its_last_holder(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    let ticket = lender.lend(2, 1).await;
    let TestNode { node: _node, pool, ledger } = lender;
    drop(pool);
    let lent = ledger.snapshot();
    assert_eq!((lent.registered_bytes, lent.regions[0].holders.lease), (8 << 20, 1));

    assert_holds(&reader.fetch(&ticket, 1).await.unwrap(), 1, 0);
    until(&ledger, "the pool gone", |ledger| {
        ledger.regions.iter().all(|region| region.owner != "test")
    })
    .await;
    let after = ledger.snapshot();
    assert_eq!(after.deregistered_bytes_total, 8 << 20);
    assert_eq!(after.journal.last().unwrap().change, Change::Deregistered);
}

/// An echo service that answers each pair of calls in reverse order.
#[derive(Default)]
struct ReversingEcho(parking_lot::Mutex<Option<(Bytes, Reply)>>);

impl Service for ReversingEcho {
    fn call(&self, _: PeerId, request: Bytes, reply: Reply) {
        let mut first = self.0.lock();
        match first.take() {
            None => *first = Some((request, reply)),
            Some((first_request, first_reply)) => {
                reply.send(request);
                first_reply.send(first_request);
            }
        }
    }

    fn peer_gone(&self, _: PeerId) {}
}

async fn calls_are_answered_in_any_order(kind: TransportKind) {
    let config = link_config(kind);
    let ledger = Ledger::new(0);
    let at = "127.0.0.1:0".parse().unwrap();
    let (_server, address) =
        Link::listen(&config, at, Arc::new(ReversingEcho::default()), &ledger).unwrap();
    let client = Link::dial_only(&config, &ledger).unwrap();
    let call =
        |len: usize| client.call(&address, vec![len as u8; len].into(), Duration::from_secs(20));
    let sizes = [0, 1, 70_001, 4 << 20];
    for (len, reply) in sizes.into_iter().zip(join_all(sizes.map(call)).await) {
        assert!(reply.unwrap() == vec![len as u8; len]);
    }
    assert!(matches!(call((4 << 20) + 1).await, Err(TransportError::TooLarge)));
}

async fn garbage_is_refused(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::new(kind);
    let ticket = lender.lend(2, 1).await;
    let connection = async || reader.node.link().connection(ticket.address()).await.unwrap();
    let key = lender.pool.region().key().clone();
    let guessed =
        crate::ledger::RegionKey { secret: 1, packed: vec![0x7f; 4].into(), ..key.clone() };
    // UCX's own gets check no range. On those lanes the reader checks it before it starts.
    let checks_ranges = kind != TransportKind::Ucx || connection().await.lane(&key, &key) == "tcp";
    for (key, block) in
        [(guessed, 0)].into_iter().chain(checks_ranges.then_some((key, POOL_BLOCKS)))
    {
        let source = Extents::of_blocks(&[block], BLOCK);
        let read =
            crate::transport::read(&connection().await, key, source, reader.filled(1, 9), 1, None)
                .await;
        assert!(matches!(read, Err(TransportError::Access)), "{read:?}");
    }
    for garbage in [&[][..], &[1], &[1, 0xff, 0xff, 0xff, 0xff, 0x0f], &[9; 200]] {
        let reply = connection().await.call(Bytes::copy_from_slice(garbage)).await.unwrap();
        assert_eq!(*reply, [1, 1, Refusal::Malformed as u8]);
    }
    assert_holds(&reader.fetch(&ticket, 1).await.unwrap(), 1, 0);
}
