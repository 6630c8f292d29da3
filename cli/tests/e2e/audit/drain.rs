//! Decodes that leak toward a limit, under load.

use std::{cell::Cell, fs, time::Duration};

use futures_util::future::join_all;
use serde_json::json;

use super::{Workspace, mentions};
use crate::support::{Process, json, until, until_within};

const LIMIT_BYTES: u64 = 160 << 20;
const ENGINE: &str = "engine --sim --transport quic --pool 16MiB";

/// Starts a shim with its engine. The engine's port must stay free across restarts, so it listens
/// on a random loopback address.
async fn decode(workspace: &Workspace, leaks: bool, flags: &str) -> Process {
    let octet = || rand::random_range(1..255);
    let host = format!("127.{}.{}.{}", octet(), octet(), octet());
    let script = workspace.path(&format!("decode-{host}"));
    let leak =
        if leaks { format!("{} mappings &", workspace.path("leaks")) } else { String::new() };
    let engine = format!("{ENGINE} --role decode --sim-step-time 10ms --host {host} --port 18200");
    fs::write(&script, format!("{leak} exec {} {engine}", workspace.path("kvgate"))).unwrap();
    let shim = Process::start(&format!(
        "shim --port 0 --transport quic --engine {host}:18200 --memory-limit {LIMIT_BYTES} \
         {flags} --report-dir {} -- sh {script}",
        workspace.path("reports")
    ))
    .await;
    until(200, async || shim.get("/health").await.status).await;
    shim
}

/// Streams requests with retries off, until each leaking decode has been restarted and serves
/// again.
async fn serve_through_restarts(workspace: &Workspace, leaks: [bool; 2]) -> Vec<Process> {
    let prefill = Process::start(&format!("{ENGINE} --role prefill --port 0")).await;
    let shims = join_all(leaks.map(|leaks| decode(workspace, leaks, ""))).await;
    let urls: Vec<_> = shims.iter().map(|shim| shim.url()).collect();
    let flags = "--kv-connector kvtransfer --disable-retries";
    let gateway = Process::gateway(&[prefill.url()], &urls, flags).await;
    let request = json!({"prompt": "a leak", "max_tokens": 40, "temperature": 0, "stream": true});
    let expected = gateway.complete(&request).await.text();
    let is_over = Cell::new(false);
    let user = async || {
        while !is_over.get() {
            assert_eq!(gateway.complete(&request).await.text(), expected);
        }
    };
    let restarts = async {
        for (shim, _) in shims.iter().zip(leaks).filter(|&(_, leaks)| leaks) {
            let is_back = async || {
                tokio::time::sleep(Duration::from_millis(100)).await;
                shim.metric("kvgate_shim_restarts_total", "").await > 0
                    && shim.metric("kvgate_shim_slots_in_use", "").await > 0
            };
            until_within(Duration::from_secs(120), true, is_back).await;
        }
        is_over.set(true);
    };
    tokio::join!(join_all([(); 6].map(|()| user())), restarts);
    shims
}

#[tokio::test]
async fn a_decode_that_leaks_is_restarted_before_its_limit_and_no_request_fails() {
    let workspace = Workspace::new().await;
    let shims = serve_through_restarts(&workspace, [true, false]).await;
    assert_eq!(shims[1].metric("kvgate_shim_drains_total", "").await, 0);
    assert_eq!(shims[1].get("/audit").await.json()["processes"].as_array().unwrap().len(), 1);

    let mut saved: Vec<_> = fs::read_dir(workspace.path("reports"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    saved.sort();
    assert!(fs::read_to_string(&saved[0]).unwrap().contains("leak_mappings"));
    let report = json(&fs::read_to_string(&saved[1]).unwrap());
    assert!(report["held_bytes"].as_u64().unwrap() < LIMIT_BYTES, "{report:#}");
    assert!(mentions(&report["owners"][0]["stack"], "leak_mappings"), "{report:#}");
    assert_eq!(report["kinds"]["registered"], 16 << 20);
}

#[tokio::test]
async fn a_drain_that_runs_out_of_time_moves_its_streams() {
    let workspace = Workspace::new().await;
    let prefill = Process::start(&format!("{ENGINE} --role prefill --port 0")).await;
    let shims =
        join_all([true, false].map(|leaks| decode(&workspace, leaks, "--drain-timeout 6s"))).await;
    let urls: Vec<_> = shims.iter().map(|shim| shim.url()).collect();
    let flags = "--kv-connector kvtransfer --policy round_robin --resume-max 1";
    let gateway = Process::gateway(&[prefill.url()], &urls, flags).await;
    let endless =
        json!({"prompt": "a leak", "max_tokens": 15_000, "temperature": 0, "stream": true});
    let mut streams = join_all([(); 2].map(|()| gateway.open("/v1/completions", &endless))).await;
    let mut received = [String::new(), String::new()];
    let mut events_since_the_move = 0;
    while events_since_the_move < 20 {
        for (stream, received) in streams.iter_mut().zip(&mut received) {
            *received += &stream.next().await.unwrap();
        }
        events_since_the_move += gateway.metric("kvgate_resumes_total", "moved").await;
    }
    let words = received.map(|events| {
        let word = |data| json(str::from_utf8(data).unwrap())["choices"][0]["text"].clone();
        Vec::from_iter(kvgate_protocol::sse::data(events.as_bytes()).map(word))
    });
    assert!(words[0].iter().zip(&words[1]).all(|(one, other)| one.is_string() && one == other));
    until(1, async || shims[0].metric("kvgate_shim_drains_total", "").await).await;
    assert_eq!(gateway.metric("kvgate_resumes_total", "").await, 1);
}

#[tokio::test]
async fn a_lone_decode_is_restarted_only_if_the_operator_allows_it() {
    let workspace = Workspace::new().await;
    let prefill = Process::start(&format!("{ENGINE} --role prefill --port 0")).await;
    let cluster = async |flags| {
        let shim = decode(&workspace, true, flags).await;
        let gateway =
            Process::gateway(&[prefill.url()], &[shim.url()], "--kv-connector kvtransfer").await;
        (shim, gateway)
    };
    let ((allowed, gateway), (forbidden, _its_gateway)) =
        tokio::join!(cluster("--force-drain-before 20s"), cluster(""));
    let restarts = async |shim: &Process| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        shim.metric("kvgate_shim_restarts_total", "").await
    };
    until_within(Duration::from_secs(120), 1, async || restarts(&allowed).await).await;
    until(200, async || gateway.complete(json!({"prompt": "again", "max_tokens": 1})).await.status)
        .await;
    until(1, async || forbidden.metric("kvgate_shim_phase", "wants_drain").await).await;
    assert_eq!(restarts(&forbidden).await, 0);
    for entry in fs::read_dir(workspace.path("reports")).unwrap() {
        let path = entry.unwrap().path().with_extension("json");
        assert!(
            json(&fs::read_to_string(path).unwrap())["held_bytes"].as_u64().unwrap() < LIMIT_BYTES
        );
    }
}

#[tokio::test]
async fn two_decodes_that_leak_alike_take_turns() {
    let workspace = Workspace::new().await;
    let shims = serve_through_restarts(&workspace, [true, true]).await;
    for shim in &shims {
        shim.until_logged("asking to drain").await;
    }
}
