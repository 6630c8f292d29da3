//! Peers that come and go, as real processes.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{Cluster, NO_EXPIRY, engine, greedy, on_each_transport, with};
use crate::support::{Process, kvgate, until, until_within};

on_each_transport!(a_dead_or_frozen_peer_is_let_go, failed_connections_leave_no_descriptor);

/// Prefills, and returns the request for decode.
pub(super) async fn handed_off(prefill: &Process) -> serde_json::Value {
    let request = greedy("a prompt of more than one block", 3);
    let lend = with(request.clone(), json!({"kv_transfer_params": {"do_remote_decode": true}}));
    let params = prefill.complete(lend).await.json()["kv_transfer_params"].take();
    with(request, json!({"kv_transfer_params": params}))
}

async fn peers(engine: &Process) -> usize {
    engine.get("/ledger").await.json()["peers"].as_array().unwrap().len()
}

pub(super) async fn a_dead_or_frozen_peer_is_let_go(transport: &str) {
    let flags = &format!("--sim --pool 1MiB {NO_EXPIRY} --on-transfer-failure fail");
    let (decode, killed, frozen) = tokio::join!(
        engine("decode", transport, flags),
        engine("prefill", transport, flags),
        engine("prefill", transport, flags),
    );
    for prefill in [&killed, &frozen] {
        decode.complete(handed_off(prefill).await).await.text();
    }
    assert!(peers(&decode).await >= 2);
    killed.signal(Signal::KILL);
    frozen.signal(Signal::STOP);
    until_within(Duration::from_secs(30), 0, async || peers(&decode).await).await;

    frozen.signal(Signal::CONT);
    decode.complete(handed_off(&frozen).await).await.text();
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn a_peer_that_dies_while_ucx_connects_to_it_crashes_nobody() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("reset.so");
    let plan = folder.path().join("plan.toml");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/builtin/programs/reset.c");
    let mut compiler = std::process::Command::new("cc");
    assert!(
        compiler.args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success()
    );
    // Each connection is given up after its first read, so that there are many.
    std::fs::write(&plan, "version = 1\nfault = [{kind = 'queue_pair_error', every = 2}]").unwrap();
    let start = || {
        let mut engine =
            kvgate(&format!("engine --sim --port 0 --transport ucx --faults {}", plan.display()));
        engine.env("LD_PRELOAD", &library);
        Process::of(engine)
    };
    // Port numbers decide which of two UCX peers connects, so let each engine be the listener.
    let (one, other) = tokio::join!(start(), start());
    let broken = async || {
        for [prefill, decode] in [[&one, &other], [&other, &one]] {
            decode.complete(handed_off(prefill).await).await.text();
        }
        (one.log() + &other.log()).matches("a connection is broken").count() >= 10
    };
    until(true, broken).await;
    assert!(one.metric("kvtransfer_transfers_total", "ok").await > 0);
}

/// UCX installs a SIGHUP handler of its own as it loads, which is at the gateway's first UCX peer.
#[tokio::test]
#[ignore = "needs UCX"]
async fn a_gateway_that_has_loaded_ucx_still_reloads_on_sighup() {
    let Cluster { gateway, .. } = &Cluster::start("ucx", 1, ["--sim", "--sim", "", ""]).await;
    gateway.complete(greedy("a prompt", 3)).await.text();
    gateway.signal(Signal::HUP);
    let reloads =
        async || gateway.metrics.get("/metrics").await.body.contains("kvgate_reloads_total{");
    until(true, reloads).await;
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn settings_made_for_nixl_leave_ucx_peers_reachable() {
    for (variable, value) in [("UCX_NET_DEVICES", "mlx5_0:1"), ("UCX_TLS", "sm,self")] {
        let start = |role| {
            let mut engine =
                kvgate(&format!("engine --sim --port 0 --transport ucx --role {role}"));
            engine.env(variable, value);
            Process::of(engine)
        };
        let (prefill, decode) = tokio::join!(start("prefill"), start("decode"));
        let reply = decode.complete(handed_off(&prefill).await).await;
        assert!(reply.header("x-kv-transfer").starts_with("outcome=ok"), "{variable}: {reply:?}");
    }
}

#[tokio::test]
async fn the_gateway_logs_and_counts_the_transfer_of_each_attempt() {
    let plan = NamedTempFile::new().unwrap();
    std::fs::write(&plan, "version = 1\nfault = [{kind = 'flip_bit', limit = 1}]").unwrap();
    let decode = format!("--sim --on-transfer-failure fail --faults {}", plan.path().display());
    let flags = ["--sim", &decode, "", "--log-format json"];
    let Cluster { gateway, .. } = &Cluster::start("quic", 1, flags).await;
    gateway.complete(greedy("a prompt", 3)).await.text();
    gateway.until_logged(r#""attempts":2"#).await;
    let line = gateway.log().lines().map(crate::support::json).find(|line| line["attempts"] == 2);
    let transfer = &line.unwrap()["transfer"];
    assert_eq!([&transfer["earlier"][0]["outcome"], &transfer["outcome"]], ["checksum", "ok"]);
    assert!(transfer["bytes"].as_u64() > Some(0) && transfer["read_ms"].is_number(), "{transfer}");
    for outcome in ["checksum", "ok"] {
        assert_eq!(gateway.metric("kvgate_transfers_total", outcome).await, 1);
    }
    assert_eq!(gateway.metric("kvgate_transfer_bytes_total", "").await, 16 << 10);
}

async fn failed_connections_leave_no_descriptor(transport: &str) {
    let plan = NamedTempFile::new().unwrap();
    std::fs::write(&plan, "version = 1\nfault = [{kind = 'lost_peer', time = '0s'}]").unwrap();
    let flags = format!(
        "--sim --on-transfer-failure fail --log-level error --faults {}",
        plan.path().display()
    );
    let (prefill, decode) =
        tokio::join!(engine("prefill", transport, "--sim"), engine("decode", transport, &flags));
    let descriptors =
        |of: &Process| std::fs::read_dir(format!("/proc/{}/fd", of.pid())).unwrap().count();
    let request = handed_off(&prefill).await;
    let before = [&prefill, &decode].map(descriptors);
    // Each request loses one connection at its claim, and at most one more at its release.
    for _ in 0..1000 {
        assert_eq!(decode.complete(&request).await.status, 500);
    }
    assert!(decode.metric("kvtransfer_faults_injected_total", "lost_peer").await >= 900);
    for (engine, before) in [&prefill, &decode].into_iter().zip(before) {
        until(0, async || peers(engine).await).await;
        // The test's connections for requests and for metrics, and QUIC's one socket for dialling.
        until(true, async || descriptors(engine) <= before + 3).await;
    }
}
