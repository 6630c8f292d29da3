//! Connections that a load balancer keeps open between requests.

use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinHandle,
    time::timeout,
};

use super::*;
use crate::support::{PATIENCE, Server};

const HEALTH: &str = "GET /health HTTP/1.1\r\nhost: x\r\n\r\n";
/// HTTP/2's preface, with an empty `SETTINGS` frame.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

enum Connection {
    Http1(TcpStream),
    Http2(http2::SendRequest<String>, JoinHandle<hyper::Result<()>>),
}

impl Connection {
    /// One of each version, each of which has had a request.
    async fn both(server: &Server) -> [Self; 2] {
        [Self::used(server, false).await, Self::used(server, true).await]
    }

    async fn used(server: &Server, is_http2: bool) -> Self {
        let socket = server.connect().await.unwrap();
        let mut connection = if is_http2 {
            let (sender, driver) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
            Self::Http2(sender, tokio::spawn(driver))
        } else {
            Self::Http1(socket)
        };
        assert!(connection.is_served().await);
        connection
    }

    async fn is_served(&mut self) -> bool {
        match self {
            Self::Http1(socket) => exchange(socket, HEALTH).await.starts_with("HTTP/1.1 200"),
            Self::Http2(sender, _) => {
                let request = http::Request::get("http://x/health").body(String::new()).unwrap();
                sender.send_request(request).await.is_ok_and(|reply| reply.status() == 200)
            }
        }
    }

    async fn until_closed(self) {
        match self {
            Self::Http1(socket) => until_closed(socket).await,
            Self::Http2(_sender, driver) => _ = timeout(PATIENCE, driver).await.unwrap(),
        }
    }
}

/// These replies are small enough to come in one piece.
async fn exchange(socket: &mut TcpStream, request: &str) -> String {
    let mut reply = [0; 4096];
    let _ = socket.write_all(request.as_bytes()).await;
    let length = timeout(PATIENCE, socket.read(&mut reply)).await.unwrap().unwrap_or(0);
    String::from_utf8_lossy(&reply[..length]).into()
}

async fn until_closed(mut socket: TcpStream) {
    let _reset = timeout(PATIENCE, socket.read_to_end(&mut Vec::new())).await.unwrap();
}

/// Returns once the server has cut off a client that stopped in its headers.
async fn outwait_slow_headers(server: &Server) {
    assert_eq!(server.raw("GET /health HT").await, "");
}

#[tokio::test]
async fn every_service_keeps_an_idle_connection_for_longer_than_it_waits_for_headers() {
    let rig = Rig::start("nixl", [1, 1], true, "").await;
    let engine = Process::start("engine --sim --transport quic --port 0").await;
    let servers = [&*rig.gateway, &rig.gateway.metrics, &rig.shims[0], &engine];
    let checks = servers.map(async |server| {
        let connections = Connection::both(server).await;
        outwait_slow_headers(server).await;
        for mut connection in connections {
            assert!(connection.is_served().await, "{}", server.url());
        }
    });
    join_all(checks).await;
}

#[tokio::test]
async fn a_connection_is_idle_after_a_stream_or_a_refusal_and_before_its_first_http2_request() {
    let rig = Rig::new("--client-timeout 1s --client-key k").await;
    let post = |key: &str| {
        let body = ask_stream("p").to_string();
        let head = format!("POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\n");
        format!("{head}content-length: {}\r\n\r\n{body}", body.len())
    };
    let mut streamed = rig.gateway.connect().await.unwrap();
    let mut reply = exchange(&mut streamed, &post("k")).await;
    while !reply.ends_with("\r\n0\r\n\r\n") {
        reply += &exchange(&mut streamed, "").await;
    }
    let mut refused = rig.gateway.connect().await.unwrap();
    assert!(exchange(&mut refused, &post("wrong")).await.starts_with("HTTP/1.1 401"));
    let socket = TokioIo::new(rig.gateway.connect().await.unwrap());
    let (sender, driver) = http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    let unused = Connection::Http2(sender, tokio::spawn(driver));
    for _ in 0..2 {
        outwait_slow_headers(&rig.gateway).await;
    }
    for mut connection in [Connection::Http1(streamed), Connection::Http1(refused), unused] {
        assert!(connection.is_served().await);
    }
}

#[tokio::test]
async fn slow_headers_are_cut_off_on_a_connection_that_was_idle() {
    let rig = Rig::new("--client-timeout 500ms").await;
    let mut socket = rig.gateway.connect().await.unwrap();
    assert!(exchange(&mut socket, HEALTH).await.starts_with("HTTP/1.1 200"));
    socket.write_all(b"GET /health HTTP/1.1\r\nslow: ").await.unwrap();
    until(true, async || socket.try_write(b"x").is_err()).await;

    // Half of a `HEADERS` frame, and a whole one without `END_HEADERS`.
    for unfinished in [b"\0\0\x02\x01\x04\0\0\0\x01\x82", b"\0\0\x01\x01\0\0\0\0\x01\x82"] {
        let mut socket = rig.gateway.connect().await.unwrap();
        socket.write_all(&[PREFACE, unfinished].concat()).await.unwrap();
        // Sooner than an unanswered ping would end it.
        timeout(Duration::from_secs(25), until_closed(socket)).await.unwrap();
    }
}

#[tokio::test]
async fn idle_connections_end_at_their_own_timeout() {
    let rig = Rig::new("--client-timeout 1h --idle-timeout 500ms").await;
    join_all(Connection::both(&rig.gateway).await.map(Connection::until_closed)).await;
}

#[tokio::test]
async fn past_their_bound_the_oldest_idle_connections_are_closed_and_no_busy_one() {
    let rig = Rig::new("--max-idle-connections 2 --threads 1").await;
    let (stream, events) = open_stream(&rig.gateway, &rig.decode[0]).await;
    let older = Connection::both(&rig.gateway).await;
    let clock = Rig::new("--client-timeout 1s").await;
    outwait_slow_headers(&clock.gateway).await;
    let newer = Connection::both(&rig.gateway).await;
    join_all(older.map(Connection::until_closed)).await;
    for mut connection in newer {
        assert!(connection.is_served().await);
    }
    events.send(event("b") + DONE).await.unwrap();
    drop(events);
    assert_eq!(stream.rest().await.text(), "ab");
}
