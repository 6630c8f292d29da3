//! The handshake and the queue pairs of one connection. Most need the devices of `scripts/rdma-vm`.

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{handshake::Established, reads::Reads, *};
use crate::{Layout, LinkConfig, Pool, extents::Extents};

fn start(config: &LinkConfig) -> Shared {
    let ledger = Ledger::new(1 << 30);
    let setup = Setup {
        listen: None,
        moves_blocks: true,
        loopback_only: true,
        config: config.clone(),
        ledger,
    };
    let devices = open_devices(&setup).unwrap();
    let pools = DeviceRegistrar { devices, access: Access::RemoteRead };
    Shared { pools, ledger: setup.ledger, stop: CancellationToken::new() }
}

/// The dialer's end and the listener's.
async fn connect(shared: &Shared) -> (Established, Established) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let accept = async { handshake::accept(listener.accept().await.unwrap().0, shared).await };
    tokio::try_join!(handshake::dial(listener.local_addr().unwrap(), 0, shared), accept).unwrap()
}

#[tokio::test]
async fn both_sides_of_a_handshake_name_the_others_version() {
    let pools = DeviceRegistrar { devices: Vec::new(), access: Access::Local };
    let shared = Shared { pools, ledger: Ledger::new(0), stop: CancellationToken::new() };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut dialer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    dialer.write_all(&[&b"kvtransfer/rc/1\n"[..], &[0; 28]].concat()).await.unwrap();
    let refusal = handshake::accept(listener.accept().await.unwrap().0, &shared).await.err();
    assert!(
        refusal.unwrap().to_string().contains("is kvtransfer/rc/1, and ours is kvtransfer/rc/2:")
    );
    let mut reply = String::new();
    dialer.read_to_string(&mut reply).await.unwrap();
    assert_eq!(reply, "kvtransfer/rc/2\n");

    let mut dialer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    listener.accept().await.unwrap().0.write_all(b"kvtransfer/rc/3\n").await.unwrap();
    let refusal = handshake::receive(&mut dialer).await.err();
    assert!(refusal.unwrap().to_string().contains("is kvtransfer/rc/3,"));
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_the_fabrics_settings_reach_the_queue_pairs() {
    let config = LinkConfig {
        rdma_traffic_class: 106,
        rdma_service_level: 3,
        rdma_pkey_index: 7,
        ..LinkConfig::default()
    };
    let (dialer, listener) = connect(&start(&config)).await;
    for end in [dialer, listener] {
        let path = end.pairs.query_path().unwrap();
        // Soft-RoCE takes a service level, but does not report it back.
        assert_eq!((path.traffic_class, path.pkey_index), (106, 7));
    }
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_ranks_take_the_devices_in_turn() {
    let device_of =
        |rank| start(&LinkConfig { rank, ..LinkConfig::default() }).pools.devices[0].to_string();
    assert_eq!([0, 1, 2].map(|rank| device_of(rank)[..4].to_owned()), ["rxe0", "rxe1", "rxe0"]);
}

/// Hands its read to the test.
#[derive(Default)]
struct Capture(Mutex<Option<Box<ReadRequest>>>);

impl Connection for Capture {
    fn call(&self, _: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        std::future::pending().boxed()
    }

    fn read(&self, request: ReadRequest) {
        *self.0.lock() = Some(Box::new(request));
    }

    fn lane(&self, _: &RegionKey, _: &RegionKey) -> String {
        String::new()
    }

    fn close(&self) {}

    fn is_closed(&self) -> bool {
        false
    }
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_scattered_small_blocks_fill_eight_queue_pairs() {
    const BLOCKS: usize = 2100;
    let shared = start(&LinkConfig::default());
    let (mut dialer, _listener) = connect(&shared).await;
    assert_eq!(dialer.pairs.count(), 8);
    let region = shared.ledger.register(&shared.pools, 4096 * (BLOCKS + 1), "test").unwrap();
    let key = region.key().clone();
    let blocks =
        Pool::new(region, Layout::packed(4096, BLOCKS), false).try_allocate(BLOCKS).unwrap();
    let capture = Arc::new(Capture::default());
    // The same spare block again and again, so that no two reads merge.
    let source = Extents::of_blocks(&[BLOCKS; BLOCKS], 4096);
    let connection: Arc<dyn Connection> = capture.clone();
    crate::transport::read(&connection, key, source, blocks, BLOCKS, None).now_or_never();

    let mut reads = Reads::new(0);
    reads.start(capture.0.lock().take().unwrap());
    reads.post(&mut dialer.pairs).unwrap();
    assert_eq!(reads.posted_bytes, 8 << 20);
    assert!(!dialer.pairs.has_room_for_a_chain());
    dialer.pairs.close().unwrap();
    reads.fail(&TransportError::closed(), None);
}
