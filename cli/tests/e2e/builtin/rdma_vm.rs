//! Clusters on the Soft-RoCE devices of `scripts/rdma-vm`.

use serde_json::Value;
use tokio::process::Command;

use super::{Cluster, faults, greedy};
use crate::support::{Process, kvgate};

const POOL: u64 = 4 << 20;

/// Checks the answers and the lane, and returns the engines' ledgers.
async fn serves(transport: &str, lane: &str) -> [Value; 2] {
    let on = |device| format!("--rdma-device {device} --transport-timeout 30s");
    let engine = |device| format!("--sim --pool {POOL} --on-transfer-failure fail {}", on(device));
    let cluster =
        Cluster::start(transport, 1, [&engine("rxe0"), &engine("rxe1"), &on("rxe1"), &on("rxe0")])
            .await;
    for prompt in super::prompts_of_each_size() {
        let request = greedy(prompt, 4);
        let reply = cluster.gateway.complete(&request).await;
        assert_eq!(reply.text(), cluster.prefill[0].complete(&request).await.text());
        assert!(reply.header("x-kv-transfer").contains(&format!("lane={lane} ")), "{reply:?}");
    }
    cluster.until_idle().await;
    [cluster.prefill[0].get("/ledger").await.json(), cluster.decode[0].get("/ledger").await.json()]
}

fn lengths(regions: &Value) -> Vec<u64> {
    let mut lengths: Vec<_> = regions
        .as_array()
        .unwrap()
        .iter()
        .map(|region| region["length"].as_u64().unwrap())
        .collect();
    lengths.sort_unstable();
    lengths
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn a_cluster_on_verbs_pins_exactly_what_its_ledgers_list() {
    for ledger in serves("verbs", "rc").await {
        let kernel = &ledger["kernel"];
        assert_eq!(lengths(&kernel["regions"]), [128 << 10, POOL], "{ledger:#}");
        assert_eq!(lengths(&kernel["regions"]), lengths(&ledger["regions"]));
        assert_eq!(kernel["pinned_bytes"], ledger["registered_bytes"]);
        assert_eq!(kernel["unexplained_bytes"], 0);
    }
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn a_cluster_on_ucx_has_its_pools_pinned_for_each_device() {
    for ledger in serves("ucx", "rc_verbs").await {
        let kernel = &ledger["kernel"];
        let pools = lengths(&kernel["regions"]).into_iter().filter(|&len| len == POOL).sum::<u64>();
        assert!(pools >= POOL && kernel["expected_pinned_bytes"] == pools, "{ledger:#}");
        // UCX pins buffers of its own besides.
        assert!(kernel["unexplained_bytes"].as_i64().unwrap() >= 0, "{ledger:#}");
    }
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn ucx_connects_when_its_settings_name_only_rdma() {
    let start = |role| {
        let flags = format!("--sim --pool {POOL} --transport ucx --transport-timeout 30s");
        let mut engine = kvgate(&format!("engine --port 0 --role {role} {flags}"));
        engine.envs([("UCX_NET_DEVICES", "rxe0:1"), ("UCX_TLS", "rc_verbs,ud_verbs")]);
        Process::of(engine)
    };
    let (prefill, decode) = tokio::join!(start("prefill"), start("decode"));
    let reply = decode.complete(faults::handed_off(&prefill).await).await;
    assert!(
        reply.header("x-kv-transfer").starts_with("outcome=ok transport=ucx lane=rc_verbs"),
        "{reply:?}"
    );
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn a_dead_or_frozen_peer_is_let_go_on_verbs() {
    faults::a_dead_or_frozen_peer_is_let_go("verbs").await;
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn a_memlock_refusal_names_the_limit_the_amounts_and_the_cure() {
    let refusal = async |flags: &str| {
        let mut command = Command::new("prlimit");
        command.args([
            "--memlock=67108864",
            "setpriv",
            "--bounding-set=-ipc_lock",
            env!("CARGO_BIN_EXE_kvgate"),
        ]);
        command.args(format!("engine --sim --port 0 {flags}").split(' ')).kill_on_drop(true);
        let output = tokio::time::timeout(crate::support::PATIENCE, command.output()).await;
        String::from_utf8(output.unwrap().unwrap().stderr).unwrap()
    };
    let words = "cannot pin 83886080 more bytes under the memlock limit of 67108864, of which";
    let on_verbs = refusal("--transport verbs --pool 80MiB").await;
    assert!(
        on_verbs.contains(&format!("{words} 0 are in use")) && on_verbs.contains("ulimit -l"),
        "{on_verbs}"
    );
    // It would fit on one device, but UCX pins it for both.
    let on_ucx = refusal("--transport ucx --pool 40MiB").await;
    assert!(on_ucx.contains(words), "{on_ucx}");
}
