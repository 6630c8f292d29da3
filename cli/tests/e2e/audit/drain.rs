//! Decodes that leak toward a limit, under load.

use std::{cell::Cell, fs, time::Duration};

use futures_util::future::join_all;
use serde_json::json;

use super::{Lab, mentions};
use crate::support::{Process, json, until, until_within};

const LIMIT_BYTES: u64 = 160 << 20;
const ENGINE: &str = "engine --sim --transport quic --pool 16MiB";

/// A shim and its engine, which needs a port that stays its own across restarts. So it takes a
/// loopback address that nothing else uses.
async fn decode(lab: &Lab, leaks: bool) -> Process {
    let [a, b, c]: [u8; 3] = [(); 3].map(|()| rand::random_range(1..255));
    let (host, script) = (format!("127.{a}.{b}.{c}"), lab.path(&format!("decode-{a}-{b}-{c}")));
    let leak = if leaks { format!("{} mappings &", lab.path("leaks")) } else { String::new() };
    let engine = format!("{ENGINE} --role decode --sim-step-time 10ms --host {host} --port 18200");
    fs::write(&script, format!("{leak} exec {} {engine}", lab.path("kvgate"))).unwrap();
    let shim = Process::start(&format!(
        "shim --port 0 --transport quic --engine {host}:18200 --memory-limit {LIMIT_BYTES} \
         --report-dir {} -- sh {script}",
        lab.path("reports")
    ))
    .await;
    until(200, async || shim.get("/health").await.status).await;
    shim
}

/// Streams without a pause and with no retries, until each that leaks is restarted and has served.
async fn serve_through_restarts(lab: &Lab, leaks: [bool; 2]) -> Vec<Process> {
    let prefill = Process::start(&format!("{ENGINE} --role prefill --port 0")).await;
    let shims = join_all(leaks.map(|leaks| decode(lab, leaks))).await;
    let urls: Vec<_> = shims.iter().map(|shim| shim.url()).collect();
    let flags = "--kv-connector kvtransfer --disable-retries";
    let gateway = Process::gateway(&[prefill.url()], &urls, flags).await;
    let request = json!({"prompt": "a leak", "max_tokens": 40, "temperature": 0, "stream": true});
    let (right, is_over) = (gateway.complete(&request).await.text(), Cell::new(false));
    let user = async || {
        while !is_over.get() {
            assert_eq!(gateway.complete(&request).await.text(), right);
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
    let lab = Lab::new().await;
    let shims = serve_through_restarts(&lab, [true, false]).await;
    assert_eq!(shims[1].metric("kvgate_shim_drains_total", "").await, 0);
    assert_eq!(shims[1].get("/audit").await.json()["processes"].as_array().unwrap().len(), 1);

    let mut saved: Vec<_> =
        fs::read_dir(lab.path("reports")).unwrap().map(|it| it.unwrap().path()).collect();
    saved.sort();
    assert!(fs::read_to_string(&saved[0]).unwrap().contains("leak_mappings"));
    let report = json(&fs::read_to_string(&saved[1]).unwrap());
    assert!(report["held_bytes"].as_u64().unwrap() < LIMIT_BYTES, "{report:#}");
    assert!(mentions(&report["owners"][0]["stack"], "leak_mappings"), "{report:#}");
    assert_eq!(report["kinds"]["registered"], 16 << 20);
}

#[tokio::test]
async fn two_decodes_that_leak_alike_take_turns() {
    let lab = Lab::new().await;
    let shims = serve_through_restarts(&lab, [true, true]).await;
    assert!(shims.iter().all(|shim| shim.log().contains("asking to drain")));
}
