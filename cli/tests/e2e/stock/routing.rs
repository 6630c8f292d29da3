//! Which worker gets what.

use super::*;

#[tokio::test]
async fn several_models_share_a_gateway() {
    let fabric = Fabric::new("nixl");
    let mocks = |role, models: &[&'static str]| {
        models.iter().map(|model| Mock::start(&fabric, role, model)).collect()
    };
    let prefill = mocks("prefill", &["a", "b"]);
    let decode = mocks("decode", &["b", "b", "a"]);
    let rig = Rig::of(Arc::clone(&fabric), prefill, decode, false, "").await;
    let entry = |id| json!({"id": id, "max_model_len": 2048, "owned_by": "vllm"});
    assert_eq!(rig.gateway.get("/v1/models").await.json()["data"], json!([entry("b"), entry("a")]));

    for model in ["a", "a", "b", "b", "b", "b"] {
        assert_eq!(rig.gateway.complete(json!({"model": model, "prompt": "p"})).await.status, 200);
    }
    let models_seen = |mock: &Mock| {
        mock.seen().iter().map(|seen| seen.json["model"].as_str().unwrap().to_owned()).collect()
    };
    let seen: Vec<String> = rig.prefill.iter().chain(&rig.decode).map(models_seen).collect();
    assert_eq!(seen, ["aa", "bbbb", "bb", "bb", "aa"]);
    assert_eq!(rig.gateway.complete(ask("p")).await.error(), "404 unknown_model front");
    assert_eq!(
        rig.gateway.complete(json!({"prompt": "p"})).await.error(),
        "400 invalid_request front"
    );
}

#[tokio::test]
async fn an_adapter_belongs_to_its_base_model() {
    let fabric = Fabric::new("nixl");
    let prefill = vec![Mock::start(&fabric, "prefill", "smol")];
    let decode = Vec::from_iter((0..2).map(|_| Mock::start(&fabric, "decode", "smol")));
    prefill[0].load_adapter("sql");
    decode[1].load_adapter("sql");
    let rig = Rig::of(fabric, prefill, decode, false, "").await;
    for request in [json!({"prompt": "p"}), json!({"prompt": "p", "model": "sql"})] {
        for _ in 0..2 {
            assert_eq!(rig.gateway.complete(&request).await.text(), answer_to("p"));
        }
    }
    assert_eq!([0, 1].map(|index| rig.decode[index].seen().len()), [1, 3]);
}

#[tokio::test]
async fn other_routes_go_to_one_worker_and_admin_routes_to_none() {
    let rig = Rig::new("").await;
    for path in ["/v1/embeddings", "/tokenize", "/v1/messages/count_tokens"] {
        assert_eq!(rig.gateway.post(path, r#"{ "input" : "p" }"#).await.status, 200);
        assert_eq!(
            (&*rig.decode[0].last().path, &*rig.decode[0].last().text),
            (path, r#"{ "input" : "p" }"#)
        );
    }
    for path in [
        "/reset_prefix_cache",
        "/sleep",
        "/flush_cache",
        "/invocations",
        "/v1/load_lora_adapter",
        "/tokenize/../sleep",
        "/metrics",
    ] {
        assert_eq!(rig.gateway.post(path, "{}").await.error(), "404 no_route front");
        assert_eq!(rig.gateway.get(path).await.status, 404);
    }
    assert_eq!((rig.prefill[0].seen().len(), rig.decode[0].seen().len()), (0, 3));
}

#[tokio::test]
async fn every_route_counts_as_load_and_aborts_leak_none() {
    let rig = Rig::start("nixl", [1, 2], false, "--policy power_of_two").await;
    let paths = [
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
    ];
    rig.decode.iter().for_each(|mock| mock.always(|_| Act::Hang));
    let requests = join_all(
        paths.iter().cycle().take(500).map(|path| rig.gateway.post(path, ask("same prefix"))),
    );
    tokio::select! {
        _ = requests => panic!("they were answered"),
        () = until(500, async || rig.decode[0].open() + rig.decode[1].open()) => {
            assert!(rig.decode[0].open().abs_diff(250) < 10);
        }
    }
    rig.until_idle().await;

    rig.decode.iter().for_each(|mock| mock.always(|_| Act::Usual));
    let before = rig.decode[0].seen().len();
    for _ in 0..40 {
        rig.assert_serves("p").await;
    }
    assert!((5..=35).contains(&(rig.decode[0].seen().len() - before)));
}

#[tokio::test]
async fn a_prefill_drains_until_its_leases_have_ended() {
    let rig =
        Rig::start("nixl", [2, 1], false, "--admin-key sesame --vllm-pd-disaggregation").await;
    let admin = async |path: &str, key: &str| {
        let head = http::Request::post(path).header("authorization", format!("Bearer {key}"));
        rig.gateway.send(head, json!({"url": rig.prefill[0].url()})).await.rest().await
    };
    let state = async || rig.gateway.get("/workers").await.json()["workers"][0]["state"].take();
    assert_eq!(admin("/workers/drain", "guess").await.error(), "401 bad_key front");

    let meanwhile = async {
        assert_eq!(admin("/workers/drain", "sesame").await.status, 200);
        join_all(["a", "b", "c"].map(|prompt| rig.assert_serves(prompt))).await;
        assert_eq!((state().await, rig.prefill[0].seen().len()), (json!("draining"), 1));
    };
    rig.decode[0].hold(Act::Usual, rig.assert_serves("holds a lease"), meanwhile).await;
    assert_eq!(state().await, "drained");
    admin("/workers/resume", "sesame").await;
    join_all(["a", "b"].map(|prompt| rig.assert_serves(prompt))).await;
    assert_eq!(rig.prefill[0].seen().len(), 2);

    assert_eq!(
        Rig::new("").await.gateway.post("/workers/drain", "{}").await.error(),
        "403 admin_off front"
    );
}

#[tokio::test]
async fn a_request_leaves_one_log_line_and_its_metrics() {
    let rig = Rig::new("").await;
    let head = http::Request::post("/v1/completions").header("x-request-id", "a\" outcome=forged");
    rig.decode[0].once(Act::UsualThen(Box::new(Act::Events(vec![event("a"), DONE.into()]))));
    rig.gateway.send(head, ask_stream("private words")).await.rest().await;
    rig.until_idle().await;
    rig.gateway.until_logged(" request ").await;
    let log = rig.gateway.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains(" request ")).collect();
    assert!(
        lines.len() == 1
            && lines[0]
                .contains(r#"id="a\" outcome=forged" route=completions outcome=ok status=200"#),
        "{log}"
    );
    assert!(!log.contains("private"));
    for phase in ["queue", "prefill", "handoff", "ttft", "request"] {
        let name = format!("kvgate_{phase}_seconds_count");
        assert_eq!(rig.gateway.metric(&name, "").await, 1, "{phase}");
    }
    for gauge in [
        "allocator_allocated_bytes",
        "allocator_resident_bytes",
        "tasks",
        "connections",
        "worker_healthy",
    ] {
        assert!(rig.gateway.metric(&format!("kvgate_{gauge}"), "").await > 0, "{gauge}");
    }
}
