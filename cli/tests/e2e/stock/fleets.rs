//! Regular workers, revisions, several dialects, aliases, stored responses, and calls to all engines.

use http::Request;

use super::{discovery::under_load, *};

/// A workers file, in which each mock has its role and these further lines.
pub(super) fn save(file: &tempfile::NamedTempFile, workers: &[(&Mock, &str)]) {
    let entry = |(mock, more): &(&Mock, &str)| {
        let url = mock.url();
        let role = mock.role();
        let port = mock.port();
        format!(
            "[[workers]]\nurl = '{url}'\nworker_type = '{role}'\nbootstrap_port = {port}\n{more}\n"
        )
    };
    std::fs::write(file, format!("version = 1\n{}", String::from_iter(workers.iter().map(entry))))
        .unwrap();
}

pub(super) async fn gateway_of(
    workers: &[(&Mock, &str)],
    flags: &str,
) -> (Process, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    save(&file, workers);
    (Process::serve(&format!("--workers-file {} {flags}", file.path().display())).await, file)
}

pub(super) fn long_prompt() -> String {
    "a river ".repeat(200)
}

#[tokio::test]
async fn regular_workers_get_the_clients_own_bytes_and_keep_a_conversation() {
    let fabric = Fabric::new("nixl");
    let workers = [(); 3].map(|()| Mock::start(&fabric, "regular", "smol"));
    let gateway =
        Process::serve(&format!("--worker-urls {}", workers.each_ref().map(Mock::url).join(" ")))
            .await;
    assert_eq!(gateway.get("/readiness").await.json()["regular"], 3);
    assert_eq!(gateway.get("/v1/models").await.json()["data"][0]["id"], "smol");
    for turns in 1..=4 {
        let request = ask_stream(&long_prompt().repeat(turns));
        assert_eq!(
            gateway.complete(&request).await.text(),
            answer_to(&long_prompt().repeat(turns))
        );
        assert!(workers.iter().any(|worker| {
            worker.seen().pop().is_some_and(|seen| seen.text == *request.to_string())
        }));
    }
    let mut counts = workers.each_ref().map(|worker| worker.seen().len());
    counts.sort_unstable();
    assert_eq!(counts, [0, 0, 4]);

    workers[..2].iter().for_each(|worker| worker.always(|_| Act::status(500)));
    assert_eq!(gateway.complete(ask("p")).await.text(), answer_to("p"));
    let doctor = crate::support::kvgate(&format!(
        "doctor --worker-urls {} {}",
        workers[0].url(),
        workers[2].url()
    ))
    .output()
    .await
    .unwrap();
    let report = String::from_utf8(doctor.stdout).unwrap();
    assert!(
        report.contains(&format!("FAIL {}: 502", workers[0].url()))
            && report.contains(&format!("{}: answered", workers[2].url())),
        "{report}"
    );
}

#[tokio::test]
async fn beside_a_pool_a_regular_worker_takes_what_suits_it() {
    for dialect in ["nixl", "sglang"] {
        let regular = Mock::start(&Fabric::new("nixl"), "regular", "smol");
        regular.on_one_page("/ready", || Act::Reply(200, String::new()));
        let rig =
            Rig::start(dialect, [1, 1], false, &format!("--worker-urls {}", regular.url())).await;
        rig.assert_serves(&long_prompt()).await;
        let samples = json!({"model": "smol", "prompt": long_prompt(), "n": 2});
        for request in [ask("short"), samples] {
            assert_eq!(rig.gateway.complete(request).await.json()["system_fingerprint"], "local");
        }
        assert_eq!(
            [&regular, &rig.prefill[0], &rig.decode[0]].map(|mock| mock.seen().len()),
            [2, 1, 1]
        );
        rig.prefill[0].shut().await;
        assert_eq!(
            rig.gateway.complete(ask(&long_prompt())).await.text(),
            answer_to(&long_prompt())
        );
        assert_eq!(rig.gateway.get("/readiness").await.status, 200);
    }
}

/// Each revision has a fabric of its own, so a decode that got the other's hand-off would answer wrongly.
#[tokio::test]
async fn a_rollout_under_load_never_pairs_two_revisions_and_fails_no_request() {
    let fabrics = [(); 2].map(|()| Fabric::new("nixl"));
    let [old, new] = fabrics.each_ref().map(|fabric| {
        ["prefill", "prefill", "decode", "decode"].map(|role| Mock::start(fabric, role, "smol"))
    });
    let fleet = |old_ones: &[usize], new_ones: &[usize]| {
        let old = old_ones.iter().map(|&index| (&old[index], "revision = 1"));
        Vec::from_iter(old.chain(new_ones.iter().map(|&index| (&new[index], "revision = 'b'"))))
    };
    let (gateway, file) = gateway_of(&fleet(&[0, 1, 2, 3], &[]), "--disable-retries").await;
    let steps: [(&[usize], &[usize]); 6] = [
        (&[0, 1, 2, 3], &[0]),
        (&[0, 2, 3], &[0, 2]),
        (&[0, 2], &[0, 1, 2]),
        (&[0, 2], &[0, 1, 2, 3]),
        (&[2], &[0, 1, 2, 3]),
        (&[], &[0, 1, 2, 3]),
    ];
    under_load(&gateway, async {
        for (old_ones, new_ones) in steps {
            save(&file, &fleet(old_ones, new_ones));
            let counts = async || {
                let mut workers = gateway.workers().await;
                workers.retain(|worker| worker["state"] == "serving");
                ["1", "b"].map(|name| workers.iter().filter(|it| it["revision"] == name).count())
            };
            until([old_ones.len(), new_ones.len()], counts).await;
            let answered = async || gateway.metric("kvgate_requests_total", "ok").await;
            let before = answered().await;
            until(true, async || answered().await > before + 20).await;
        }
    })
    .await;
    for mocks in [&old, &new] {
        let [first, second, third, fourth] = mocks.each_ref().map(|mock| mock.seen().len());
        assert!(first > 0 && first + second == third + fourth);
    }
    assert_eq!(fabrics.map(|fabric| fabric.held()), [0, 0]);
}

#[tokio::test]
async fn one_gateway_speaks_each_pools_dialect_and_knows_aliases() {
    let [vllm, sglang] = [("nixl", "smol"), ("sglang", "large")].map(|(dialect, model)| {
        let fabric = Fabric::new(dialect);
        ["prefill", "decode"].map(|role| Mock::start(&fabric, role, model))
    });
    let other = "kv_connector = 'SGLang'";
    let workers = [(&vllm[0], ""), (&vllm[1], ""), (&sglang[0], other), (&sglang[1], other)];
    let (gateway, _file) = gateway_of(&workers, "--model-alias gpt-4o=large lost=nothing").await;
    for model in ["smol", "large", "gpt-4o"] {
        let reply = gateway.complete(json!({"model": model, "prompt": model})).await;
        assert_eq!(
            (reply.text(), &reply.json()["system_fingerprint"]),
            (answer_to(model), &json!("transferred"))
        );
    }
    assert_eq!((vllm[1].seen().len(), &sglang[0].last().json["model"]), (1, &json!("large")));
    let listed = gateway.get("/v1/models").await.json();
    assert_eq!(
        Vec::from_iter(listed["data"].as_array().unwrap().iter().map(|model| &model["id"])),
        ["smol", "large", "gpt-4o"]
    );
    assert_eq!(gateway.complete(json!({"model": "lost"})).await.error(), "404 unknown_model front");
}

#[tokio::test]
async fn any_replica_finds_a_stored_response() {
    for dialect in ["nixl", "nixl-push"] {
        let rig = Rig::start(dialect, [1, 3], false, "").await;
        let decodes = Vec::from_iter(rig.decode.iter().rev().map(Mock::url));
        let replica = Process::gateway(
            &[rig.prefill[0].url()],
            &decodes,
            &format!("--kv-connector {dialect} --client-key k"),
        )
        .await;
        let requests = [
            json!({"input": "p"}),
            json!({"input": "p", "background": true}),
            json!({"input": "p", "background": true, "request_id": "mine"}),
        ];
        for (request, owner) in requests.into_iter().zip(&rig.decode) {
            let id = rig.gateway.post("/v1/responses", request).await.json()["id"].take();
            let path = format!("/v1/responses/{}", id.as_str().unwrap());
            let follow_up = json!({"input": "more", "previous_response_id": id});
            for _ in 0..3 {
                assert_eq!(replica.status("POST /v1/responses", "k", &follow_up).await, Some(200));
            }
            assert_eq!(replica.status(&format!("GET {path}"), "k", "").await, Some(200));
            assert_eq!(replica.status(&format!("GET {path}"), "", "").await, Some(401));
            for call in [format!("POST {path}/cancel"), format!("DELETE {path}")] {
                owner.once(Act::Reply(202, "{}".into()));
                assert_eq!(replica.status(&call, "k", "").await, Some(202));
            }
            let asked = rig.decode.iter().filter(|decode| decode.asked_for(&path) > 0).count();
            assert!(id == "mine" || asked == 1, "{id} took a search");
        }
        assert_eq!(
            rig.gateway.get("/v1/responses/resp_1").await.error(),
            "404 unknown_response front"
        );
        assert_eq!(
            rig.gateway.get("/v1/responses/..%2F..%2Fmetrics").await.error(),
            "404 no_route front"
        );
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn an_admin_call_reaches_every_engine_and_reports_each_result() {
    let vllm = Mock::start(&Fabric::new("nixl"), "regular", "smol");
    let sglang = Mock::start(&Fabric::new("sglang"), "regular", "large");
    let workers = [(&vllm, ""), (&sglang, "kv_connector = 'sglang'")];
    let (gateway, _file) = gateway_of(&workers, "--admin-key sesame --api-key engines").await;
    let call = async |path: &str, body: &str| {
        gateway
            .send(Request::post(path).header("authorization", "Bearer sesame"), body)
            .await
            .rest()
            .await
    };
    assert_eq!(gateway.status("POST /flush_cache", "wrong", "").await, Some(401));

    vllm.once(Act::Reply(200, r#"{"success": false}"#.into()));
    sglang.once(Act::Reply(200, "Cache flushed.".into()));
    let reply = call("/reset_prefix_cache?reset_external=true", "").await;
    let results = reply.json()["results"].take();
    assert_eq!(
        (reply.status, &results[0]["ok"], &results[1]["reply"]),
        (502, &json!(false), &json!("Cache flushed."))
    );
    assert_eq!(
        [vllm.last().path, sglang.last().path],
        ["/reset_prefix_cache?reset_external=true", "/flush_cache?reset_external=true"]
    );

    vllm.once(Act::Reply(200, "Success".into()));
    assert_eq!(call("/v1/load_lora_adapter?model=smol", r#"{"lora_name":"a"}"#).await.status, 200);
    let seen = vllm.last();
    assert_eq!(
        (&*seen.text, seen.header("authorization"), sglang.seen().len()),
        (r#"{"lora_name":"a"}"#, "Bearer engines", 1)
    );
}

#[tokio::test]
async fn browsers_may_call_from_the_allowed_origins_only() {
    let rig = Rig::new(
        "--client-key k --cors-allowed-origins https://Chat.example/ http://localhost:3000",
    )
    .await;
    for (origin, allowed) in
        [("https://chat.example", "https://chat.example"), ("https://chat.example.evil", "")]
    {
        let preflight = Request::options("/v1/completions")
            .header("origin", origin)
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization");
        let reply = rig.gateway.send(preflight, "").await.rest().await;
        assert_eq!((reply.status, reply.header("access-control-allow-origin")), (204, allowed));
        assert_eq!(reply.header("access-control-allow-headers").is_empty(), allowed.is_empty());
        for (key, status) in [("Bearer k", 200), ("", 401)] {
            let request = Request::post("/v1/completions")
                .header("origin", origin)
                .header("authorization", key);
            let reply = rig.gateway.send(request, ask("p")).await.rest().await;
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (status, allowed)
            );
        }
    }
}

#[tokio::test]
async fn a_model_with_no_worker_has_gauges_that_ask_for_one() {
    let (gateway, _file) = gateway_of(&[], "--expect-model large").await;
    assert_eq!(gateway.metric("kvgate_pool_workers_wanted", "large").await, 0);
    assert_eq!(gateway.complete(json!({"model": "large"})).await.status, 503);
    let wanted = gateway.scrape().await;
    assert_eq!(
        wanted.by("kvgate_pool_workers_wanted", "role"),
        [("decode", 1.0), ("prefill", 1.0), ("regular", 1.0)]
    );
    assert_eq!(wanted.by("kvgate_pool_workers_wanted", "model"), [("large", 3.0)]);
}
