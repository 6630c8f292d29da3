//! Limits that hold against clients who send or read slowly, and when descriptors run out.

use std::process::Stdio;

use http_body_util::BodyExt;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kvgate_benches::child::Service;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::io::AsyncWriteExt;

use super::*;
use crate::support::{Server, kvgate};

const MIB: usize = 1 << 20;
const POST: &str = "POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n";

#[tokio::test]
async fn slow_uploads_hold_only_what_they_have_sent() {
    let rig = Rig::new("--client-timeout 1h").await;
    let mut uploads = Vec::new();
    for _ in 0..16 {
        let mut socket = rig.gateway.connect().await.unwrap();
        let start = format!("{POST}content-length: {}\r\n\r\n{}", 64 * MIB, " ".repeat(80_000));
        socket.write_all(start.as_bytes()).await.unwrap();
        uploads.push(socket);
    }
    until(16 * 80_000, async || rig.gateway.metric("kvgate_buffered_bytes", "").await).await;
    rig.assert_serves("p").await;
}

#[tokio::test]
async fn a_chunked_body_costs_what_a_declared_one_does() {
    let rig = Rig::new("").await;
    let before = rig.gateway.peak_kib();
    // It is no JSON, so that the gateway is the only one to hold it.
    let chunks = format!("{MIB:x}\r\n{}\r\n", "x".repeat(MIB)).repeat(63);
    let reply = rig
        .gateway
        .raw(&format!("{POST}transfer-encoding: chunked\r\n\r\n{chunks}0\r\n\r\n"))
        .await;
    assert!(reply.contains("invalid_json"), "{reply}");
    let grown = (rig.gateway.peak_kib() - before) << 10;
    assert!((60 * MIB..80 * MIB).contains(&grown), "{} MiB", grown / MIB);
}

#[tokio::test]
async fn replies_that_nobody_reads_count_in_the_limits() {
    let rig = Rig::new("--max-buffered-size 40MiB").await;
    let reply = json!({"choices": [{"index": 0, "text": "x".repeat(16 * MIB)}]}).to_string();
    let length = reply.len() as u64;
    let gauge = async |name| rig.gateway.metric(name, "").await;
    let mut unread = Vec::new();
    for _ in 0..4 {
        rig.decode[0].once(Act::answers(&reply));
        let mut socket = rig.gateway.connect().await.unwrap();
        socket.write_all(format!("{POST}content-length: 2\r\n\r\n{{}}").as_bytes()).await.unwrap();
        unread.push(socket);
    }
    // Two are held, and the other two are still with their worker.
    until(4, async || rig.decode[0].seen().len()).await;
    until(2, async || gauge("kvgate_buffered_bytes").await / length).await;
    rig.assert_serves("a small one").await;
    until(4, async || gauge("kvgate_requests_open").await).await;
    let read = unread
        .iter_mut()
        .map(async |socket| tokio::io::copy(socket, &mut tokio::io::sink()).await.unwrap());
    assert!(join_all(read).await.iter().all(|&bytes| bytes > length));
    until(0, async || gauge("kvgate_buffered_bytes").await).await;
    rig.until_idle().await;
}

#[tokio::test]
async fn an_http2_client_that_grants_no_window_or_sits_idle_is_cut_off() {
    let rig = Rig::new("--client-timeout 500ms --idle-timeout 500ms").await;
    for window in [0, 100, 1 << 20] {
        let socket = TokioIo::new(rig.gateway.connect().await.unwrap());
        let mut builder = http2::Builder::new(TokioExecutor::new());
        let (mut sender, connection) =
            builder.initial_stream_window_size(window).handshake(socket).await.unwrap();
        let connection = tokio::spawn(connection);
        rig.decode[0].once(Act::UsualThen(Box::new(Act::Events(
            [vec![event(&"x".repeat(9999)); 20], vec![DONE.into()]].concat(),
        ))));
        let request = http::Request::post(format!("{}/v1/completions", rig.gateway.url()));
        let response =
            sender.send_request(request.body(ask_stream("p").to_string()).unwrap()).await.unwrap();
        rig.until_idle().await;
        assert_eq!(response.into_body().collect().await.is_ok(), window > 100);
        until(true, async || connection.is_finished()).await;
    }
}

#[tokio::test]
async fn a_gateway_without_descriptors_refuses_and_blames_no_worker() {
    let rig = Rig::new("--health-check-interval-secs 20ms").await;
    let pid = Pid::from_raw(rig.gateway.pid().cast_signed());
    let mut clients = Vec::new();
    for _ in 0..8 {
        let client = Server::at(&rig.gateway.url());
        assert_eq!(client.get("/health").await.status, 200);
        clients.push(client);
    }
    assert_eq!(rig.gateway.metric("kvgate_worker_healthy", "").await, 2);
    let usual = rustix::process::getrlimit(Resource::Nofile);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
    for reply in join_all(clients.iter().map(|client| client.complete(ask("p")))).await {
        assert!(reply.status == 200 || reply.error() == "503 no_descriptors front", "{reply:?}");
    }
    assert!(rig.gateway.metric("kvgate_requests_total", "no_descriptors").await > 0);
    prlimit(pid, Resource::Nofile, usual).unwrap();
    assert_eq!(rig.gateway.metric("kvgate_worker_breaker_open", "").await, 0);
    rig.assert_serves("p").await;
    assert!(!rig.gateway.log().contains("is down"));
}

#[tokio::test]
async fn a_log_that_nobody_reads_loses_lines_and_stops_no_request() {
    let rig = Rig::new("").await;
    let workers = format!("--prefill {} --decode {}", rig.prefill[0].url(), rig.decode[0].url());
    let mut command =
        kvgate(&format!("serve --port 0 --prometheus-port 0 --log-format json {workers}"));
    let service = Service::start(command.stderr(Stdio::piped())).await.unwrap().unwrap();
    let [metrics, gateway] = [service.metrics, service.url].map(|url| Server::at(&url.to_string()));
    // Each control character takes six bytes of the line.
    let request = json!({"model": "\u{1}".repeat(128)});
    while metrics.get("/metrics").await.body.contains("kvgate_log_lines_dropped_total 0\n") {
        for _ in 0..100 {
            let head = http::Request::post("/tokenize").header("x-request-id", "\"".repeat(256));
            assert_eq!(gateway.send(head, &request).await.rest().await.status, 200);
        }
    }
    assert!(metrics.get("/metrics").await.body.contains("kvgate_log_lines_dropped_total "));
    assert_eq!(gateway.get("/health").await.status, 200);
}
