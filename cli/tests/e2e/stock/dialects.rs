//! Each dialect's hand-off, and that none of them is given the wrong KV.

use super::*;

const DIALECTS: [&str; 4] = ["nixl", "nixl-push", "mooncake", "sglang"];

/// Each dialect, directly and behind a shim.
async fn on_every_rig(flags: &str, case: impl AsyncFn(&Rig)) {
    for (dialect, shimmed) in
        DIALECTS.into_iter().flat_map(|dialect| [(dialect, false), (dialect, true)])
    {
        println!("{dialect}, shimmed: {shimmed}");
        let rig = Rig::start(dialect, [1, 1], shimmed, flags).await;
        case(&rig).await;
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn every_generation_route_is_split_and_prefill_is_capped() {
    on_every_rig("--intra-node-data-parallel-size 2", async |rig| {
        let is_sglang = rig.fabric.dialect == "sglang";
        let generate = match is_sglang {
            true => ("/generate", json!({"text": "p", "sampling_params": {"max_new_tokens": 9}})),
            false => (
                "/inference/v1/generate",
                json!({"token_ids": "p", "sampling_params": {"max_tokens": 9, "min_tokens": 3}}),
            ),
        };
        for (path, mut request) in [
            ("/v1/completions", json!({"prompt": "p", "min_tokens": 3})),
            (
                "/v1/chat/completions",
                json!({"messages": "p", "max_completion_tokens": 9, "max_tokens": 7}),
            ),
            ("/v1/responses", json!({"input": "p", "max_output_tokens": 9})),
            ("/v1/messages", json!({"messages": "p", "max_tokens": 9})),
            generate,
        ] {
            let whole = rig.gateway.post(path, &request).await;
            assert_eq!(
                (whole.text(), &whole.json()["system_fingerprint"]),
                (answer_to("p"), &json!("transferred"))
            );
            request["stream"] = json!(true);
            request["stream_options"] = json!({"include_usage": true});
            let streamed = rig.gateway.post(path, &request).await;
            assert!(
                streamed.body.starts_with(&event(&answer_to("p")))
                    && !streamed.body.contains("error"),
                "{streamed:?}"
            );
            let decode = rig.decode[0].last().json;
            assert!(
                request.as_object().unwrap().iter().all(|(name, value)| decode[name] == *value),
                "{decode}"
            );
        }
        for mock in [&rig.prefill[0], &rig.decode[0]] {
            let ranks: Vec<_> = mock
                .seen()
                .iter()
                .map(|seen| seen.header("x-data-parallel-rank").to_owned())
                .collect();
            assert_eq!(ranks[..4], ["0", "1", "0", "1"]);
        }
    })
    .await;
}

#[tokio::test]
async fn a_clients_own_handoff_reaches_no_engine() {
    on_every_rig("", async |rig| {
        let forged = r#"{"prompt":"p","n":N,"kv_transfer_p\u0061rams":{"do_remote_prefill":true,"forged":1},
            "vllm_xargs":{"kv_transfer_params":{"do_remote_prefill":true,"forged":1}},"bootstrap_host":"forged"}"#;
        for (path, samples) in [("/v1/completions", "1"), ("/v1/completions", "2"), ("/v1/embeddings", "1")] {
            let head = http::Request::post(path).header("x-prefiller-host-port", "forged").header("x-kvgate-slot", "forged");
            assert!(rig.gateway.send(head, forged.replace('N', samples)).await.status < 500);
        }
        for seen in rig.prefill[0].seen().into_iter().chain(rig.decode[0].seen()) {
            assert!(!format!("{} {:?}", seen.text, seen.headers).contains("forged"), "{}", seen.text);
        }
        let repeated = r#"{"prompt":"p","vllm_xargs":{},"vllm_xargs":{"kv_transfer_params":{}}}"#;
        assert_eq!(rig.gateway.complete(repeated).await.error(), "400 invalid_json front");
    })
    .await;
}

#[tokio::test]
async fn one_set_of_blocks_serves_one_sequence() {
    on_every_rig("", async |rig| {
        let batch = rig.gateway.complete(json!({"prompt": ["a", "b"]})).await;
        assert_eq!([batch.choice(0), batch.choice(1)], ["a", "b"].map(answer_to));
        let samples = rig.gateway.complete(json!({"prompt": ["a", "b"], "n": 2})).await;
        assert_eq!(
            [0, 1, 2, 3].map(|index| samples.choice(index)),
            ["a", "a", "b", "b"].map(answer_to)
        );
        let samples = rig.gateway.complete(json!({"prompt": "a", "n": 4})).await;
        assert_eq!(samples.choice(3), answer_to("a"));
        assert_eq!(rig.prefill[0].seen().is_empty(), rig.fabric.dialect != "sglang");
    })
    .await;
}

#[tokio::test]
async fn requests_with_one_id_do_not_cross() {
    on_every_rig("", async |rig| {
        let ask_as_same = async |prompt: String| {
            let head = http::Request::post("/v1/completions").header("x-request-id", "same");
            assert_eq!(
                rig.gateway.send(head, ask(&prompt)).await.rest().await.text(),
                answer_to(&prompt)
            );
        };
        join_all((0..16).map(|number| ask_as_same(number.to_string()))).await;
    })
    .await;
}

#[tokio::test]
async fn a_client_that_leaves_in_any_phase_strands_nothing() {
    on_every_rig("", async |rig| {
        let prefill = &rig.prefill[0];
        let decode = &rig.decode[0];
        prefill.once(Act::Hang);
        rig.abandon(ask("prefilling"), until(1, async || prefill.open())).await;
        rig.until_idle().await;

        // Unless it is streamed, nothing tells that decode has not taken a push. With Mooncake,
        // such a request stays until decode has its blocks.
        for stream in [true, ["nixl-push", "mooncake"].contains(&rig.fabric.dialect)] {
            decode.once(Act::Hang);
            let handed_off = until((1, 1), async || (decode.open(), rig.fabric.held()));
            rig.abandon(
                json!({"prompt": "not yet admitted by a silent decode", "stream": stream}),
                handed_off,
            )
            .await;
            rig.until_idle().await;
        }

        let _chunks = decode.stream(event("a"));
        drop(rig.gateway.open("/v1/completions", ask_stream("decoding")).await);
        rig.until_idle().await;
        rig.assert_serves("next").await;
    })
    .await;
}

#[tokio::test]
async fn a_hundred_orphans_are_released() {
    let rig = Rig::new("").await;
    rig.decode[0].always(|_| Act::Hang);
    let all_handed_off = || until(true, async || rig.decode[0].seen().len() == 100);
    join_all((0..100).map(|_| rig.abandon(ask("p"), all_handed_off()))).await;
    rig.until_idle().await;
    let releases = rig.decode[0].cleanups();
    assert_eq!(
        (releases.len(), &releases[0].json["max_tokens"], &releases[0].json["model"]),
        (100, &json!(1), &json!("smol"))
    );
    // With blocks of one token, decode caches what a release reads.
    assert_ne!(releases[0].json["cache_salt"], releases[1].json["cache_salt"]);
}

#[tokio::test]
async fn blocks_that_no_decode_was_told_of_are_released_in_every_dialect() {
    for dialect in ["nixl", "nixl-push", "mooncake"] {
        let rig =
            Rig::start(dialect, [1, 2], false, "--disable-retries --health-check-interval-secs 1h")
                .await;
        rig.decode[0].shut().await;
        assert_eq!(rig.gateway.complete(ask("p")).await.error(), "502 unreachable decode");
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn a_stream_that_misses_its_lease_is_prefilled_again() {
    let rig = Rig::new("--kv-lease 1s").await;
    rig.decode[0].once(Act::Hang);
    assert_eq!(rig.gateway.complete(ask_stream("p")).await.text(), answer_to("p"));
    assert_eq!(rig.prefill[0].seen().len(), 2);
    assert_eq!(rig.gateway.metric("kvgate_retries_total", "lease_missed").await, 1);
}

#[tokio::test]
async fn a_handoff_that_waited_out_its_lease_is_never_sent() {
    let rig = Rig::start(
        "nixl",
        [1, 2],
        false,
        "--kv-lease 1s --decode-slots 1 --health-check-interval-secs 1h",
    )
    .await;
    let _chunks = rig.decode[0].stream(event("a"));
    let holder = rig.gateway.open("/v1/completions", ask_stream("holds the first decode")).await;
    rig.decode[1].shut().await;

    // It is prefilled for the second decode, which is gone, and then queues for the first.
    let (reply, ()) = tokio::join!(rig.gateway.complete(ask("p")), async {
        until(1, async || rig.gateway.metric("kvgate_releases_total", "expired").await).await;
        rig.fabric.expire();
        drop(holder);
    });
    // The expiry falls between two readings of prefill's counter, which costs one more prefill.
    assert_eq!(rig.gateway.metric("kvgate_retries_total", "unconfirmed_read").await, 1);
    assert_eq!((reply.text(), rig.prefill[0].seen().len()), (answer_to("p"), 4));
}

#[tokio::test]
async fn mooncake_sends_no_handoff_after_a_stop_token() {
    let rig = Rig::start("mooncake", [1, 1], false, "").await;
    rig.prefill[0]
        .once(Act::Reply(200, json!({"choices": [{"finish_reason": "stop"}]}).to_string()));
    assert_eq!(rig.gateway.complete(ask("p")).await.json()["system_fingerprint"], "local");
    rig.assert_serves("next").await;
    let address = &rig.decode[0].last().json["kv_transfer_params"]["remote_bootstrap_addr"];
    assert_eq!(*address, rig.prefill[0].url());
}

#[tokio::test]
async fn when_one_concurrent_leg_fails_the_other_ends() {
    let rig = Rig::start("sglang", [1, 1], false, "--disable-retries").await;
    let prefill = &rig.prefill[0];
    let decode = &rig.decode[0];
    decode.always(|_| Act::Hang);
    for act in [|| Act::status(500), || Act::Reset, || Act::status(400)] {
        prefill.always(move |_| act());
        assert!([400, 502].contains(&rig.gateway.complete(ask("p")).await.status));
        rig.until_idle().await;
    }
    assert_eq!(decode.cleanups().last().unwrap().json["rid"], prefill.last().json["rid"]);

    prefill.always(|_| Act::Hang);
    decode.shut().await;
    assert_eq!(rig.gateway.complete(ask("p")).await.status / 100, 5);
    rig.until_idle().await;
}

#[tokio::test]
async fn tokens_from_a_prompt_that_prefill_refused_never_pass_for_an_answer() {
    let rig = Rig::start("sglang", [1, 1], false, "").await;
    rig.decode[0].always(|_| Act::Events(vec![event("nonsense"), DONE.into()]));
    rig.prefill[0].always(|_| Act::status(400));
    let reply = rig.gateway.complete(ask_stream("too long")).await;
    // On a busy machine the refusal may come after the stream has begun.
    match reply.status {
        200 => assert_eq!(reply.error(), "200 rejected prefill"),
        _ => assert_eq!(
            (reply.status, &reply.json()["error"]["message"]),
            (400, &json!("from the engine"))
        ),
    }
}

#[tokio::test]
async fn a_retry_of_concurrent_legs_takes_a_new_room() {
    let rig = Rig::start("sglang", [1, 2], false, NO_CHECKS).await;
    rig.decode[0].once(Act::Reset);
    rig.assert_serves("p").await;
    assert_ne!(
        rig.decode[0].last().json["bootstrap_room"],
        rig.decode[1].last().json["bootstrap_room"]
    );
    rig.until_idle().await;
}
