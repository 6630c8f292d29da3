//! A lender on TCP with several addresses.

use std::sync::Arc;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;

use super::*;

fn lender_with_two_addresses() -> TestNode {
    TestNode::with(TransportKind::Tcp, |config| {
        config.link.rail_hosts = vec![[127, 0, 0, 2].into()]
    })
}

/// Relays the lender's main address, and cuts every connection once `limit` bytes have come from it.
async fn failing_relay(lender: SocketAddr, limit: usize) -> (Address, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::new(TransportKind::Tcp, listener.local_addr().unwrap());
    let relayed = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&relayed);
    let cut = CancellationToken::new();
    tokio::spawn(cut.clone().run_until_cancelled_owned(async move {
        loop {
            let (mut from_reader, mut to_reader) = listener.accept().await.unwrap().0.into_split();
            let (mut from_lender, mut to_lender) =
                TcpStream::connect(lender).await.unwrap().into_split();
            let requests = async move { tokio::io::copy(&mut from_reader, &mut to_lender).await };
            tokio::spawn(cut.clone().run_until_cancelled_owned(requests));
            let counter = Arc::clone(&counter);
            let cut = cut.clone();
            tokio::spawn(cut.clone().run_until_cancelled_owned(async move {
                // An odd size, so that the cut falls inside a cell.
                let mut buffer = [0; 10_007];
                while let Ok(len @ 1..) = from_lender.read(&mut buffer).await {
                    if counter.fetch_add(len, Relaxed) > limit {
                        return cut.cancel();
                    }
                    let _ = to_reader.write_all(&buffer[..len]).await;
                }
            }));
        }
    }));
    (address, relayed)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_spreads_over_both_addresses_and_survives_the_loss_of_the_main_one() {
    const READ_BYTES: usize = POOL_BLOCKS * BLOCK;
    let lender = lender_with_two_addresses();
    let reader = TestNode::new(TransportKind::Tcp);
    let main_address = lender.node.issuer().address.socket();
    let (address, relayed) = failing_relay(main_address, 3 * READ_BYTES / 4).await;
    reader.node.link().connection(&address).await.unwrap();
    reader.until("both rails", |ledger| ledger.peers.len() == 2).await;
    let fetch = async |seed| {
        let ticket = Ticket { address: address.clone(), ..lender.lend(POOL_BLOCKS, seed).await };
        assert_holds(&reader.fetch(&ticket, seed).await.unwrap(), seed, 0);
    };

    fetch(1).await;
    assert!((READ_BYTES / 4..3 * READ_BYTES / 4).contains(&relayed.load(Relaxed)));
    fetch(2).await;
    reader.until("one rail", |ledger| ledger.peers.len() == 1).await;
    fetch(3).await;
    lender.until_idle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_rail_closes_with_its_reader() {
    let lender = lender_with_two_addresses();
    let reader = TestNode::new(TransportKind::Tcp);
    reader.until_it_can_fetch_from(&lender).await;
    lender.until("both rails", |ledger| ledger.peers.len() == 2).await;
    drop(reader);
    lender.until("no rail", |ledger| ledger.peers.is_empty()).await;
}
