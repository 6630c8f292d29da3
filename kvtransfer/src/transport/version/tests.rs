//! Each test plays a peer of version 9.

use std::sync::Arc;

use bytes::Bytes;
use kvgate_ucx::{Context, Features, Payload, Worker};
use quinn::crypto::rustls::QuicServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::*;
use crate::{transport::tls, *};

const LOOPBACK: &str = "127.0.0.1:0";

fn node(transport: TransportKind) -> (Node, Address) {
    let link = LinkConfig { transport: Some(transport), ..LinkConfig::default() };
    let node = Node::start(NodeConfig { link, ..NodeConfig::default() }, &Ledger::new(0)).unwrap();
    let address = node.issuer().address;
    (node, address)
}

#[track_caller]
fn assert_names(error: impl ToString, theirs: &str) {
    let error = error.to_string();
    assert!(error.contains(&format!("wire version is {theirs}, and ours is ")), "{error}");
}

async fn error_of_call(node: &Node, peer: &Address) -> TransportError {
    node.link().call(peer, Bytes::new(), Duration::ZERO).await.unwrap_err()
}

#[tokio::test]
async fn on_tcp() {
    let (node, address) = node(TransportKind::Tcp);
    let mut dialer = TcpStream::connect(address.socket).await.unwrap();
    dialer.write_all(b"kvtransfer/tcp/9 and more").await.unwrap();
    let mut reply = String::new();
    dialer.read_to_string(&mut reply).await.unwrap();
    assert_eq!(reply, "\0\0\0\x10kvtransfer/tcp/1");

    let listener = TcpListener::bind(LOOPBACK).await.unwrap();
    let peer = Address::new(TransportKind::Tcp, listener.local_addr().unwrap());
    let reply = reply.replace("/1", "/9");
    let listen = async { refuse(listener.accept().await.unwrap().0, reply.as_bytes()).await };
    assert_names(tokio::join!(error_of_call(&node, &peer), listen).0, "kvtransfer/tcp/9");
}

/// TLS treats both roles alike, so only the listener is of version 9.
#[tokio::test]
async fn on_tls_and_quic() {
    let (mut server, fingerprint) = tls::self_signed().unwrap();
    server.alpn_protocols = vec![b"kvtransfer/9".into()];
    let client = Arc::new(tls::client(tls::Trust::Pin(fingerprint), None).unwrap());
    let (near, far) = tokio::io::duplex(1 << 16);
    let (dialled, accepted) = tokio::join!(
        TlsConnector::from(client).connect(tls::SERVER_NAME.try_into().unwrap(), near),
        TlsAcceptor::from(Arc::new(server.clone())).accept(far)
    );
    for error in [dialled.unwrap_err(), accepted.unwrap_err()] {
        assert_names(tls::tcp_error(error), "a different one");
    }

    let config =
        quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server).unwrap()));
    let listener = quinn::Endpoint::server(config, LOOPBACK.parse().unwrap()).unwrap();
    let (node, address) = node(TransportKind::Quic);
    let peer = Address { socket: listener.local_addr().unwrap(), ..address };
    let listen = async { tls::quic_error(listener.accept().await.unwrap().await.unwrap_err()) };
    let (dialled, accepted) = tokio::join!(error_of_call(&node, &peer), listen);
    assert_names(dialled, "a different one");
    assert_names(accepted, "a different one");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs UCX"]
async fn on_ucx() {
    let context = Context::new(Features::Messages, &[("NET_DEVICES", "lo".into())]).unwrap();
    let mut worker = Worker::new(&context).unwrap();
    let receive = |worker: &mut Worker| {
        let deadline = std::time::Instant::now() + Duration::from_secs(25);
        let mut received = None;
        while received.is_none() && std::time::Instant::now() < deadline {
            worker.progress(&mut |message| received = Some((message.from, message.header[0])));
        }
        received.unwrap()
    };
    let (node, address) = node(TransportKind::Ucx);
    let endpoint = worker.connect(address.socket).unwrap();
    worker.send(endpoint, vec![9, 7], Payload::Owned(Vec::new()), None).unwrap();
    assert_eq!(receive(&mut worker), (endpoint, 1));
    worker.close(endpoint);

    let peer = Address { socket: worker.listen(LOOPBACK.parse().unwrap()).unwrap(), ..address };
    let call = tokio::spawn(async move { error_of_call(&node, &peer).await });
    let (dialer, _) = receive(&mut worker);
    worker.send(dialer, vec![9, 6], Payload::Owned(Vec::new()), None).unwrap();
    while !call.is_finished() {
        worker.progress(&mut |_| ());
    }
    assert_names(call.await.unwrap(), "kvtransfer/ucx/9");
}

#[tokio::test]
async fn in_tickets_lease_messages_and_ledgers() {
    let (node, address) = node(TransportKind::Tcp);
    let digest = Digest::of([]);
    for (version, revision) in [(9, 2), (1, 0)] {
        let ticket = &Ticket { version, revision, ..node.issuer().issue(1, 1, digest) };
        let fetch = Fetch { request_id: "", ticket, digest, blocks: 0..1 };
        let (blocks, record) = node.fetch(fetch, async { None }).await;
        assert_names(blocks.err().unwrap(), &format!("kvtransfer/lease/{version}.{revision}"));
        assert_eq!(record.outcome, "version");
    }
    let reply = node.link().call(&address, vec![9].into(), Duration::ZERO).await.unwrap();
    assert!(matches!(lease::wire::decode(&reply), Ok(Err::<(), _>(Refusal::Malformed))));
    assert_names(lease::wire::decode::<()>(&[9]).unwrap_err(), "kvtransfer/lease/9");
    assert_names(Snapshot::parse(br#"{"version": 9, "regions": 0}"#).unwrap_err(), "9");
}
