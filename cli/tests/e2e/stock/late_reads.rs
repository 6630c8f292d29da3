//! Decodes that read their blocks after the lease has run out, and then cache what they read.

use super::*;

const PATHS: [&str; 5] = [
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/inference/v1/generate",
];

/// Sends a request that decode holds while `meanwhile` runs, and then reads the blocks for.
async fn held(
    rig: &Rig,
    path: &str,
    request: &Value,
    meanwhile: impl Future<Output = ()>,
) -> String {
    rig.decode[0].hold(Act::Usual, rig.gateway.post(path, request), meanwhile).await.body
}

async fn read_late(rig: &Rig, path: &str, request: &Value) -> String {
    held(rig, path, request, async { rig.fabric.expire() }).await
}

async fn replica_of(rig: &Rig) -> Process {
    Process::gateway(&[rig.prefill[0].url()], &[rig.decode[0].url()], NO_CHECKS).await
}

#[track_caller]
fn assert_right(body: &str, prompt: &str) {
    let answer = json!(answer_to(prompt)).to_string();
    assert!(body.contains(&answer) && !body.contains("another request"), "{body}");
}

#[tokio::test]
async fn a_late_read_gives_no_answer_then_or_later_on_any_route_or_replica() {
    for shimmed in [false, true] {
        let rig = Rig::start("nixl", [1, 1], shimmed, NO_CHECKS).await;
        let replica = replica_of(&rig).await;
        for (path, stream) in PATHS.into_iter().flat_map(|path| [(path, false), (path, true)]) {
            let prompt = format!("{path} {stream}");
            let mut request = json!({"prompt": prompt, "stream": stream});
            assert_right(&read_late(&rig, path, &request).await, &prompt);
            for gateway in [&replica, &rig.gateway] {
                assert_right(&gateway.post(path, &request).await.body, &prompt);
            }
            // Decode serves this one alone.
            request["n"] = 1.0.into();
            assert_right(&rig.gateway.post(path, &request).await.body, &prompt);
            rig.until_idle().await;
        }
    }
}

#[tokio::test]
async fn without_retries_a_late_read_is_an_error_and_the_operator_is_told() {
    let rig = Rig::new("--disable-retries --health-check-interval-secs 50ms").await;
    // Two scrapes give the count of late reads a start.
    until(true, async || rig.prefill[0].asked_for("/metrics") > 1).await;
    let expiry = async { rig.fabric.expire() };
    let reply = rig.decode[0].hold(Act::Usual, rig.gateway.complete(ask("p")), expiry).await;
    assert_eq!(reply.error(), "502 unconfirmed_read decode");
    until(true, async || rig.gateway.metric("kvgate_late_reads_total", "").await > 0).await;
    rig.gateway.until_logged("after their lease had ended").await;
}

#[tokio::test]
async fn what_a_late_read_cached_stays_unused_after_prefill_and_the_gateway_restart() {
    let rig = Rig::new(NO_CHECKS).await;
    read_late(&rig, PATHS[0], &ask("p")).await;
    rig.fabric.restart_prefill();
    assert_eq!(replica_of(&rig).await.complete(ask("p")).await.text(), answer_to("p"));
}

#[tokio::test]
async fn what_a_late_read_cached_is_not_used_through_another_prefill() {
    let rig = Rig::start("nixl", [2, 1], false, NO_CHECKS).await;
    for _ in 0..2 {
        rig.assert_serves("p").await;
    }
    let salts = rig.decode[0].seen().into_iter().map(|seen| seen.json["cache_salt"].clone());
    let [first, second] = <[Value; 2]>::try_from(Vec::from_iter(salts)).unwrap();
    assert!(first.is_string() && first != second);
}

#[tokio::test]
async fn replicas_share_decodes_cache_and_clients_salts_stay_apart() {
    let rig = Rig::new(NO_CHECKS).await;
    let replica = replica_of(&rig).await;
    let mut salts = Vec::new();
    for (gateway, salt) in [(&rig.gateway, "a"), (&replica, "a"), (&replica, "b")] {
        gateway.complete(json!({"prompt": "p", "cache_salt": salt})).await.text();
        assert_eq!(rig.prefill[0].last().json["cache_salt"], salt);
        salts.push(rig.decode[0].last().json["cache_salt"].clone());
    }
    assert!(salts[0] == salts[1] && salts[1] != salts[2], "{salts:?}");
}

#[tokio::test]
async fn a_request_at_a_stalled_decode_moves_once_its_lease_has_run_out() {
    for dialect in ["nixl", "nixl-push"] {
        let flags = "--health-check-interval-secs 50ms --kv-lease 2s";
        let rig = Rig::start(dialect, [1, 2], false, flags).await;
        rig.decode[0].always(|_| Act::Hang);
        tokio::join!(rig.assert_serves("p"), async {
            until(1, async || rig.decode[0].open()).await;
            rig.fabric.expire();
        });
        assert_eq!(rig.gateway.metric("kvgate_retries_total", "unconfirmed_read").await, 1);
    }
}

#[tokio::test]
async fn a_push_that_its_lease_ran_out_under_gives_no_answer() {
    let rig = Rig::start("nixl-push", [1, 1], false, NO_CHECKS).await;
    let wrong = Act::Reply(200, json!({"choices": [{"text": "another request"}]}).to_string());
    rig.decode[0].hold(wrong, rig.assert_serves("p"), async { rig.fabric.expire() }).await;
}

#[tokio::test]
async fn while_leases_keep_running_out_decode_computes_the_prompt() {
    let rig = Rig::new(NO_CHECKS).await;
    let fabric = Arc::clone(&rig.fabric);
    rig.decode[0].always(move |_| {
        fabric.expire();
        Act::Usual
    });
    let reply = rig.gateway.complete(ask("p")).await;
    assert_eq!((reply.text(), rig.prefill[0].seen().len()), (answer_to("p"), 2));
}

#[tokio::test]
async fn a_request_that_waits_while_its_lease_is_renewed_is_prefilled_once() {
    let rig = Rig::new("--kv-lease 1s --health-check-interval-secs 100ms").await;
    let scraped_for_over_a_lease = async {
        let scrapes = rig.prefill[0].asked_for("/metrics");
        until(true, async || rig.prefill[0].asked_for("/metrics") > scrapes + 15).await;
    };
    assert_right(&held(&rig, PATHS[0], &ask("p"), scraped_for_over_a_lease).await, "p");
    assert_eq!(rig.prefill[0].seen().len(), 1);
}

#[tokio::test]
async fn an_answer_that_prefill_cannot_confirm_is_dropped() {
    for page in [|| Act::status(500), || Act::Reset, || Act::Reply(200, String::new())] {
        let rig = Rig::new(NO_CHECKS).await;
        let hide_the_expiry = async {
            rig.prefill[0].on_page(move |_| page());
            rig.fabric.expire();
        };
        assert_right(&held(&rig, PATHS[0], &ask("p"), hide_the_expiry).await, "p");
    }
}

#[tokio::test]
async fn without_counters_only_a_prompt_answer_stands_and_nothing_is_shared() {
    let fabric = Fabric::new("nixl");
    let [prefill, decode] = ["prefill", "decode"].map(|role| Mock::start(&fabric, role, "smol"));
    prefill.on_one_page("/metrics", || Act::Reply(200, String::new()));
    let rig = Rig::of(fabric, vec![prefill], vec![decode], false, "--disable-retries").await;
    rig.gateway.until_logged("--disable-log-stats").await;
    for request in [ask("p"), ask_stream("p")] {
        rig.decode[0].once(Act::Hang);
        assert_eq!(rig.gateway.complete(request).await.text(), answer_to("p"));
        assert!(rig.decode[0].last().json["kv_transfer_params"].is_null());
    }
    let seen = rig.decode[0].seen();
    assert_ne!(seen[0].json["cache_salt"], seen[2].json["cache_salt"]);
    rig.until_idle().await;
}

#[tokio::test]
async fn blocks_that_a_decode_may_still_read_are_not_freed_through_another() {
    let rig = Rig::start("nixl", [1, 2], false, NO_CHECKS).await;
    // The first decode is cut off: it has the request, and answers nothing more.
    let front = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let urls = [format!("http://{}", front.local_addr().unwrap()), rig.decode[1].url()];
    let cut = Gate::new();
    let (port, is_cut) = (rig.decode[0].port(), cut.clone());
    let _link = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        let mut kept = Vec::new();
        while let Ok((mut near, _)) = front.accept().await {
            let is_cut = is_cut.clone();
            kept.push(tokio::spawn(async move {
                let mut far = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                is_cut
                    .run_until_cancelled(tokio::io::copy_bidirectional(&mut near, &mut far))
                    .await;
                far
            }));
        }
    }));
    let flags = format!("{NO_CHECKS} --disable-retries --policy round_robin");
    let gateway = Process::gateway(&[rig.prefill[0].url()], &urls, &flags).await;
    rig.decode[0].once(Act::Hang);
    let (reply, ()) = tokio::join!(gateway.complete(ask("p")), async {
        until(1, async || rig.decode[0].open()).await;
        cut.cancel();
    });
    assert_eq!(reply.status, 502);
    until(1, async || gateway.metric("kvgate_releases_total", "").await).await;
    assert_eq!((rig.fabric.held(), rig.decode[1].cleanups().len()), (1, 0));
}

#[tokio::test]
async fn a_turn_that_skips_prefill_finds_the_blocks_of_the_last_unless_they_are_suspect() {
    let flags = format!("{NO_CHECKS} --decode-policy cache_aware --prefill-min-tokens 500");
    let rig = Rig::new(&flags).await;
    let mut prompt = "a long conversation ".repeat(300);
    rig.assert_serves(&prompt).await;
    let salt = rig.decode[0].last().json["cache_salt"].clone();
    for (is_suspect, salt) in [(false, salt), (true, Value::Null)] {
        prompt += "and one more turn";
        if is_suspect {
            rig.fabric.lose_a_lease();
        }
        assert_eq!(rig.gateway.complete(ask(&prompt)).await.text(), answer_to(&prompt));
        assert_eq!(rig.decode[0].last().json["cache_salt"], salt);
    }
    assert_eq!(rig.prefill[0].seen().len(), 1);
}

#[tokio::test]
async fn a_response_whose_id_the_client_knows_beforehand_never_rests_on_a_handoff() {
    let rig = Rig::new("").await;
    for (store, source) in [(true, "local"), (false, "transferred")] {
        let request = json!({"input": "p", "request_id": "resp_mine", "store": store});
        let reply = rig.gateway.post("/v1/responses", request).await;
        assert_eq!(reply.json()["system_fingerprint"], source);
    }
}
