//! Simulated engines behind shims and the gateway.

use std::cell::Cell;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::Signal;

use super::*;

on_each_transport!(
    split_text_equals_one_engines,
    abandoned_requests_strand_nothing,
    a_lease_that_expires_in_mid_read_never_reaches_the_model,
    small_pools_make_requests_wait,
    a_failed_decode_strands_no_lease,
    decode_outlives_its_lenders,
);

const SIM: &str = "--sim --kv-lease 1h --on-transfer-failure fail";

async fn split_text_equals_one_engines(transport: &str) {
    let cluster = Cluster::start(transport, 1, [SIM, SIM, "", ""]).await;
    let both = engine("both", "quic", "--sim").await;
    let mut requests = Vec::from(prompts_of_each_size().map(|prompt| greedy(prompt, 20)));
    requests.extend(
        (0..8).map(|at| with(greedy(format!("question {at}"), 20), json!({"stream": true}))),
    );
    let split = join_all(requests.iter().map(|request| cluster.gateway.complete(request))).await;
    for (request, reply) in requests.iter().zip(&split) {
        assert_eq!(reply.text(), both.complete(request).await.text());
    }
    cluster.until_idle().await;

    let decode = &cluster.decode[0];
    let shim = &cluster.shims[0];
    let bytes = (1 + 1 + 7 + 8) * 16 * 1024;
    assert_eq!(ledger_value(decode, "kv_bytes_read").await, bytes);
    assert_eq!(ledger_value(decode, "prompt_tokens_computed").await, 11);
    assert_eq!(decode.metric("kvtransfer_bytes_total", transport).await, bytes);
    assert_eq!(decode.metric("kvtransfer_duration_seconds_count", "read").await, 11);
    assert_eq!(shim.metric("kvtransfer_registered_bytes", "").await, 64 << 20);
    assert!(shim.metric("kvgate_decode_memory_bytes", "").await > 64 << 20);
    assert_eq!(cluster.gateway.metric("kvgate_ttft_seconds_count", "").await, 8);
    let record = format!("transfer=\"outcome=ok transport={transport}");
    until(11, async || cluster.gateway.log().matches(&record).count()).await;
    let log = cluster.gateway.log();
    assert!(!log.contains("question"), "{log}");
}

async fn abandoned_requests_strand_nothing(transport: &str) {
    let flags = format!("{SIM} --pool 2MiB --sim-token-size 256B");
    let cluster = Cluster::start(transport, 2, [&flags, &flags, "--slots 6", ""]).await;
    let both = engine("both", "quic", "--sim --sim-token-size 256B").await;
    let request =
        |kind: u64| greedy(format!("{kind} ").repeat(1 + kind as usize * 3), 4 + kind % 5);
    let right = join_all((0..40).map(async |kind| both.complete(request(kind)).await.text())).await;

    let usual_time = Cell::new(Duration::from_millis(20));
    let abandoned = Cell::new(0);
    let user = async |seed: u64| {
        let mut rng = StdRng::seed_from_u64(seed);
        for turn in 0..125 {
            let kind = rng.random_range(0..40);
            let start = std::time::Instant::now();
            let reply = cluster
                .gateway
                .complete(with(request(kind), json!({"stream": rng.random::<bool>()})));
            if (seed + turn).is_multiple_of(3) {
                // Leave at a random moment within a request's usual duration, whatever the
                // machine's speed.
                let moment = usual_time.get().mul_f64(rng.random());
                abandoned.update(|count| count + 1);
                drop(tokio::time::timeout(moment, reply).await);
            } else {
                assert_eq!(reply.await.text(), right[kind as usize]);
                usual_time.set(start.elapsed());
            }
        }
    };
    join_all((0..16).map(user)).await;

    cluster.until_idle().await;
    for engine in cluster.prefill.iter().chain(&cluster.decode) {
        assert_eq!(ledger_value(engine, "registered_bytes").await, 2 << 20);
        assert_eq!(ledger_value(engine, "registered_bytes_total").await, 2 << 20);
    }
    let left = cluster.gateway.metric("kvgate_requests_total", "client_left").await;
    let released = cluster.gateway.metric("kvgate_releases_total", "ok").await;
    println!(
        "{transport}: {} abandoned, {left} before their end, {released} leases released",
        abandoned.get()
    );
    assert!(left > 200 && released > 20, "too few were abandoned in time: {left}, {released}");
}

/// Checksums are off, so that the lease alone has to catch it.
async fn a_lease_that_expires_in_mid_read_never_reaches_the_model(transport: &str) {
    let flags = "--sim --verify lease --sim-token-size 128KiB --pool 128MiB --sim-step-time 0";
    let prefill = engine("prefill", transport, &format!("{flags} --kv-lease 1s")).await;
    let decode = engine("decode", transport, flags).await;
    let request = greedy("a".repeat(1000), 4);
    let next_request = greedy("b".repeat(1000), 1);
    let right = prefill.complete(&request).await.text();

    // SIGSTOP has to arrive during the read. If it misses, the answer must still be right.
    for _ in 0..20 {
        let leg = with(request.clone(), json!({"kv_transfer_params": {"do_remote_decode": true}}));
        let handoff =
            json!({"kv_transfer_params": prefill.complete(leg).await.json()["kv_transfer_params"]});
        let read_before = ledger_value(&decode, "kv_bytes_read").await;
        let interfere = async {
            while decode.get("/ledger").await.json()["regions"][0]["holders"]["operation"] == 0 {}
            decode.signal(Signal::STOP);
            until(0, async || ledger_value(&prefill, "leases_open").await).await;
            prefill.complete(&next_request).await.text();
            decode.signal(Signal::CONT);
            std::future::pending().await
        };
        let reply = tokio::select! {
            reply = decode.complete(with(request.clone(), handoff)) => reply,
            () = interfere => unreachable!(),
        };
        decode.signal(Signal::CONT);
        assert_eq!(reply.text(), right);
        let record = reply.header("x-kv-transfer");
        if record.starts_with("outcome=expired") && record.contains("blocks=63") {
            assert_eq!(ledger_value(&decode, "kv_bytes_read").await, read_before);
            return until(0, async || ledger_value(&decode, "blocks_in_use").await).await;
        }
    }
    panic!("no read was caught halfway");
}

async fn small_pools_make_requests_wait(transport: &str) {
    let flags = format!("{SIM} --pool 128KiB");
    let cluster = Cluster::start(transport, 1, [&flags, &flags, "", ""]).await;
    let both = engine("both", "quic", "--sim").await;
    let requests: Vec<_> = (0..24).map(|at| greedy(format!("{at:>90}"), 10)).collect();
    let split = join_all(requests.iter().map(|request| cluster.gateway.complete(request))).await;
    for (request, reply) in requests.iter().zip(split) {
        assert_eq!(reply.text(), both.complete(request).await.text());
    }
    cluster.until_idle().await;
}

async fn a_failed_decode_strands_no_lease(transport: &str) {
    let mut cluster =
        Cluster::start(transport, 1, [SIM, SIM, "", "--health-check-interval-secs 1h"]).await;
    cluster.decode.pop().unwrap().child.kill().await.unwrap();
    assert_eq!(
        cluster.gateway.complete(greedy("hello", 4)).await.error(),
        "502 engine_failed decode"
    );
    assert!(ledger_value(&cluster.prefill[0], "prompt_tokens_computed").await > 0);
    cluster.until_idle().await;
}

async fn decode_outlives_its_lenders(transport: &str) {
    let decode = engine("decode", transport, SIM).await;
    for round in 0..3 {
        let mut prefill = engine("prefill", transport, SIM).await;
        let request = greedy(format!("round {round}"), 1);
        let lent = prefill
            .complete(with(
                request.clone(),
                json!({"kv_transfer_params": {"do_remote_decode": true}}),
            ))
            .await;
        let handoff = json!({"kv_transfer_params": lent.json()["kv_transfer_params"]});
        assert_eq!(decode.complete(with(request, handoff)).await.text(), lent.text());
        prefill.child.kill().await.unwrap();
    }
    until(json!([]), async || decode.get("/ledger").await.json()["peers"].take()).await;
}

#[tokio::test]
async fn a_shims_slots_hold_for_all_gateways() {
    let cluster = Cluster::start("quic", 1, [SIM, SIM, "--slots 1", ""]).await;
    let flags = "--kv-connector kvtransfer --queue-timeout-secs 300ms";
    let second =
        Process::gateway(&[cluster.prefill[0].url()], &[cluster.shims[0].url()], flags).await;
    let endless = with(greedy("a", 60_000), json!({"stream": true}));
    let holder = cluster.gateway.open("/v1/completions", endless).await;

    assert_eq!(second.complete(greedy("b", 1)).await.error(), "429 no_slot decode");
    assert_eq!(cluster.shims[0].complete(greedy("b", 1)).await.error(), "429 no_slot decode");
    assert_eq!(
        ledger_value(&cluster.prefill[0], "prompt_tokens_computed").await,
        1,
        "the slot comes first"
    );
    let (waited, ()) = tokio::join!(cluster.gateway.complete(greedy("b", 1)), async {
        until(1, async || cluster.gateway.metric("kvgate_requests_queued", "").await).await;
        drop(holder);
    });
    assert_eq!(waited.status, 200);
}

#[tokio::test]
async fn a_shim_takes_handoffs_from_its_link_alone() {
    let cluster = Cluster::start("quic", 1, [SIM, SIM, "", ""]).await;
    let leg = with(greedy("a", 1), json!({"kv_transfer_params": {"do_remote_decode": true}}));
    let handoff = json!({"kv_transfer_params": cluster.prefill[0].complete(leg).await.json()["kv_transfer_params"]});
    assert_eq!(cluster.shims[0].complete(with(greedy("a", 1), handoff)).await.status, 200);
    assert_eq!(ledger_value(&cluster.decode[0], "kv_bytes_read").await, 0);

    let guess = http::Request::post("/v1/completions").header("x-kvgate-slot", "guess");
    assert_eq!(
        cluster.shims[0].send(guess, greedy("a", 1)).await.rest().await.error(),
        "503 slot_expired decode"
    );
}

#[tokio::test]
async fn a_restarted_shim_is_described_again() {
    let mut cluster =
        Cluster::start("quic", 1, [SIM, SIM, "", "--health-check-interval-secs 50ms"]).await;
    let mut old = cluster.shims.pop().unwrap();
    old.child.kill().await.unwrap();
    until(503, async || cluster.gateway.get("/readiness").await.status).await;

    let port = old.url().rsplit(':').next().unwrap().to_owned();
    let decode = &cluster.decode[0];
    let _new = Process::start(&format!(
        "shim --port {port} --transport quic --engine {} --pid {}",
        decode.url(),
        decode.pid()
    ))
    .await;
    until(200, async || cluster.gateway.get("/readiness").await.status).await;
    assert!(
        cluster
            .gateway
            .complete(greedy("a", 1))
            .await
            .header("x-kv-transfer")
            .starts_with("outcome=ok")
    );
}
