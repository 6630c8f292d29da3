//! What one tenant or model may reach of another's: stored responses, the prefix cache, and ids.

use std::{collections::HashSet, sync::Mutex};

use http::Request;
use kvgate_gateway::engines::salt_owner;
use rustix::process::Signal;

use super::{tenants::TENANT, *};
use crate::support::{Reply, Server, file_of};

const KEYS: &str = "--client-key a name=ann --client-key b name=bob";
const NOT_FOUND: &str = "404 unknown_response front";

/// `who` is a key, perhaps followed by a slash and the value of the tenant header.
async fn call(gateway: &Server, who: &str, method_and_path: &str, body: &Value) -> Reply {
    let (method, path) = method_and_path.split_once(' ').unwrap();
    let (key, tenant) = who.split_once('/').unwrap_or((who, ""));
    let mut head = Request::builder().method(method).uri(path).header("x-api-key", key);
    if !tenant.is_empty() {
        head = head.header(TENANT, tenant);
    }
    gateway.send(head, body).await.rest().await
}

async fn store(gateway: &Server, who: &str, body: Value) -> String {
    let reply = call(gateway, who, "POST /v1/responses", &body).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.json()["id"].as_str().unwrap().into()
}

/// The status of a fetch, and that of a follow-up.
async fn reach(gateway: &Server, who: &str, id: &str) -> [u16; 2] {
    let follow_up = json!({"input": "more", "previous_response_id": id});
    [
        call(gateway, who, &format!("GET /v1/responses/{id}"), &Value::Null).await.status,
        call(gateway, who, "POST /v1/responses", &follow_up).await.status,
    ]
}

async fn before(worker: &Mock, flags: &str) -> Process {
    Process::serve(&format!("--worker-urls {} {flags}", worker.url())).await
}

fn regular() -> Mock {
    Mock::start(&Fabric::new("nixl"), "regular", "smol")
}

/// A worker with a prefix cache, in which a prompt is found only under the salt that it came with.
fn caching() -> Mock {
    let worker = regular();
    let cache = Mutex::new(HashSet::new());
    worker.always(move |seen| {
        let entry = json!([seen.json["cache_salt"], seen.json["prompt"]]).to_string();
        let cached = if cache.lock().unwrap().insert(entry) { 0 } else { 16 };
        let usage = json!({"prompt_tokens_details": {"cached_tokens": cached}});
        Act::Reply(200, json!({"choices": [], "usage": usage}).to_string())
    });
    worker
}

async fn hits(gateway: &Server, who: &str, salt: Value) -> bool {
    let body = json!({"prompt": "p", "cache_salt": salt});
    let reply = call(gateway, who, "POST /v1/completions", &body).await.json();
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
}

#[tokio::test]
async fn a_follow_up_is_answered_only_by_the_model_that_it_names() {
    let fabric = Fabric::new("nixl");
    let [owner, twin, large] =
        ["smol", "smol", "large"].map(|model| Mock::start(&fabric, "regular", model));
    owner.load_adapter("here");
    twin.load_adapter("elsewhere");
    let others = format!("{} {} --model-alias big=large small=smol", twin.url(), large.url());
    let gateway = before(&owner, &others).await;
    let id = store(&gateway, "", json!({"model": "here", "input": "p"})).await;
    let follow_up = |model| json!({"model": model, "input": "more", "previous_response_id": id});
    for model in ["large", "big", "elsewhere", "unknown"] {
        let reply = gateway.post("/v1/responses", follow_up(model)).await;
        assert_eq!((model, reply.status), (model, 400));
        assert_eq!(reply.error(), "400 wrong_model front");
    }
    assert_eq!([&owner, &twin, &large].map(|worker| worker.seen().len()), [1, 0, 0]);
    for model in ["smol", "small", "here"] {
        assert_eq!(gateway.post("/v1/responses", follow_up(model)).await.status, 200);
    }
    // With one model, any name is the engine's to judge.
    let alone = before(&owner, "").await;
    assert_eq!(alone.post("/v1/responses", follow_up("unknown")).await.status, 200);
}

#[tokio::test]
async fn no_call_reaches_another_keys_response_through_any_replica() {
    for (dialect, shimmed) in
        [("nixl", false), ("nixl-push", false), ("nixl-push", true), ("mooncake", false)]
    {
        let rig = Rig::start(dialect, [1, 2], shimmed, "--client-key a --client-key b").await;
        let decodes = Vec::from_iter(rig.decode.iter().map(Mock::url));
        let flags = format!("--kv-connector {dialect} --client-key b --client-key a");
        let replica = Process::gateway(&[rig.prefill[0].url()], &decodes, &flags).await;
        for body in [json!({"input": "p"}), json!({"input": "p", "background": true})] {
            let id = store(&rig.gateway, "a", body).await;
            let path = format!("/v1/responses/{id}");
            let follow_up = json!({"input": "more", "previous_response_id": id});
            let calls = [
                format!("GET {path}"),
                format!("GET {path}?stream=true"),
                format!("GET {path}/input_items"),
                format!("POST {path}/cancel"),
                format!("DELETE {path}"),
                "POST /v1/responses".into(),
            ];
            let posts = || rig.decode.iter().map(|decode| decode.seen().len()).sum::<usize>();
            let posts_before = posts();
            for gateway in [&rig.gateway, &replica] {
                for asked in &calls {
                    let reply = call(gateway, "b", asked, &follow_up).await;
                    assert_eq!((dialect, asked, reply.status), (dialect, asked, 404));
                    assert_eq!(reply.error(), NOT_FOUND);
                }
            }
            assert_eq!(posts(), posts_before);
            assert_eq!(reach(&replica, "", &id).await, [401; 2]);
            assert_eq!(reach(&replica, "a", &id).await, [200; 2], "{dialect}");
            assert_eq!(reach(&replica, "b", &id[..37]).await, [404; 2], "{dialect}");
        }
    }
}

#[tokio::test]
async fn an_id_that_a_client_chooses_is_its_own_and_overwrites_no_other() {
    let worker = regular();
    let gateway = before(&worker, KEYS).await;
    let choosing = |id: &str| json!({"input": "p", "request_id": id});
    let chosen = store(&gateway, "a", choosing("mine")).await;
    let given = store(&gateway, "a", json!({"input": "p"})).await;
    for id in ["mine", &chosen, &given] {
        assert_eq!(reach(&gateway, "a", id).await, [200; 2], "{id}");
        assert_eq!(reach(&gateway, "b", id).await, [404; 2], "{id}");
        let stored_as = store(&gateway, "b", choosing(id)).await;
        assert!(stored_as != chosen && stored_as != given, "{id}");
        assert_eq!(reach(&gateway, "a", &stored_as).await, [404; 2], "{id}");
    }
    call(&gateway, "a", "POST /v1/responses/mine/cancel?why=1", &Value::Null).await;
    assert_eq!(worker.last().path, format!("/v1/responses/{chosen}/cancel?why=1"));
}

#[tokio::test]
async fn a_response_that_was_stored_without_a_key_is_reached_only_by_a_sole_tenant() {
    let worker = regular();
    let open = before(&worker, "").await;
    let sole = before(&worker, "--client-key a name=ann --client-key a2 name=ann").await;
    let several = before(&worker, KEYS).await;
    for body in [json!({"input": "p"}), json!({"input": "p", "request_id": "mine"})] {
        let id = store(&open, "", body.clone()).await;
        assert_eq!(reach(&sole, "a", &id).await, [200; 2]);
        assert_eq!(reach(&several, "a", &id).await, [404; 2]);
        assert_eq!(reach(&sole, "a", &store(&several, "b", body).await).await, [404; 2]);
    }
}

#[tokio::test]
async fn a_resumed_stream_keeps_its_salt() {
    let worker = regular();
    let chunk = |prompt: &Value, text, id, end: Value| {
        let choice = json!({"index": 0, "text": text, "token_ids": [id], "prompt_token_ids": prompt, "finish_reason": end});
        format!("data: {}\n\n", json!({"choices": [choice]}))
    };
    let other = regular();
    let urls = format!("{} --resume-max 1 {KEYS}", other.url());
    let gateway = before(&worker, &urls).await;
    for mock in [&worker, &other] {
        mock.always(move |seen| match &*seen.path {
            "/detokenize" => {
                let count = seen.json["tokens"].as_array().unwrap().len();
                Act::Reply(200, json!({"prompt": "x".repeat(count)}).to_string())
            }
            _ if seen.json["prompt"] == "p" => {
                Act::Events(vec![chunk(&json!([7, 8]), "x", 9, Value::Null)])
            }
            _ => {
                Act::Events(vec![chunk(&seen.json["prompt"], "y", 10, "stop".into()), DONE.into()])
            }
        });
    }
    let reply = call(&gateway, "a", "POST /v1/completions", &ask_stream("p")).await;
    assert_eq!(reply.text(), "xy");
    let mut legs = [worker.seen(), other.seen()].concat();
    legs.retain(|leg| leg.path == "/v1/completions");
    let salts = Vec::from_iter(legs.iter().map(|leg| leg.json["cache_salt"].as_str().unwrap()));
    assert_eq!(salts, [salts[0]; 2]);
}

#[tokio::test]
async fn a_response_with_a_chosen_id_is_found_among_many_workers() {
    let fabric = Fabric::new("nixl");
    let workers = Vec::from_iter((0..70).map(|_| Mock::start(&fabric, "regular", "smol")));
    let urls = Vec::from_iter(workers[1..].iter().map(Mock::url)).join(" ");
    let gateway = before(&workers[0], &format!("{urls} --policy round_robin")).await;
    for number in 0..workers.len() {
        let id = store(&gateway, "", json!({"input": "p", "request_id": number.to_string()})).await;
        assert_eq!(gateway.get(&format!("/v1/responses/{id}")).await.status, 200, "{id}");
    }
}

#[tokio::test]
async fn a_named_keys_responses_and_cache_outlive_its_rotation_and_pass_to_no_other() {
    let worker = regular();
    let file = tempfile::NamedTempFile::new().unwrap();
    let save = |keys| std::fs::write(&file, format!("version = 1\nclient_key = {keys}")).unwrap();
    save("['gone', 'b', 'old name=ann']");
    let gateway = before(&worker, &format!("--config {}", file.path().display())).await;
    let stored = async |who| {
        let id = store(&gateway, who, json!({"input": "p"})).await;
        (id, worker.last().json["cache_salt"].take())
    };
    let [gone, b, old] = [stored("gone").await, stored("b").await, stored("old").await];

    save("['b', 'new name=ann']");
    gateway.signal(Signal::HUP);
    until([200; 2], async || reach(&gateway, "new", &old.0).await).await;
    assert_eq!(reach(&gateway, "b", &b.0).await, [200; 2]);
    assert_eq!(reach(&gateway, "b", &gone.0).await, [404; 2]);
    assert_eq!([stored("new").await.1, stored("b").await.1], [old.1.clone(), b.1]);
    // Another release must compute the same, or an upgrade would lose responses and empty the caches.
    assert_eq!(old.1, "bfd96b1c181e60bf687a7450ee6c9c0c");
}

#[tokio::test]
async fn tenants_that_a_header_names_are_kept_apart_as_keys_are() {
    for (keys, tenants) in [("", &["/x", "/y", ""][..]), (KEYS, &["a/x", "a/y", "b/x", "a"])] {
        let flags = format!("--trust-tenant-header {keys}");
        let [storing, caching] = [regular(), caching()];
        let [stores, caches] = [before(&storing, &flags).await, before(&caching, &flags).await];
        for owner in tenants {
            let id = store(&stores, owner, json!({"input": "p"})).await;
            for who in tenants {
                let status = if who == owner { 200 } else { 404 };
                assert_eq!(reach(&stores, who, &id).await, [status; 2], "{who} at {owner}");
            }
            assert!(!hits(&caches, owner, Value::Null).await, "{owner}");
            assert!(hits(&caches, owner, Value::Null).await, "{owner}");
        }
    }
}

#[tokio::test]
async fn tenants_are_not_merged_by_smgs_header_or_by_a_reload() {
    let worker = regular();
    let file = file_of("version = 1\ntrust_tenant_header = true");
    let gateway = before(&worker, &format!("--config {}", file.path().display())).await;
    let head = Request::post("/v1/completions").header("x-smg-tenant-id", "x");
    let reply = gateway.send(head, ask("p")).await.rest().await;
    assert!(reply.status == 400 && reply.body.contains("--tenant-header-name"), "{reply:?}");
    std::fs::write(&file, "version = 1").unwrap();
    gateway.until_logged("it has no trust_tenant_header").await;
}

#[tokio::test]
async fn a_tenant_hits_only_its_own_cache_whatever_salt_it_gives() {
    let worker = caching();
    let [gateway, replica] = [before(&worker, KEYS).await, before(&worker, KEYS).await];
    assert!(!hits(&gateway, "a", Value::Null).await);
    let anns_salt = worker.last().json["cache_salt"].take();
    assert!(hits(&replica, "a", Value::Null).await);
    assert!(!hits(&gateway, "a", json!("own")).await);
    assert!(hits(&replica, "a", json!("own")).await);
    for salt in [Value::Null, anns_salt, json!("own"), json!(["own"])] {
        assert!(!hits(&gateway, "b", salt.clone()).await, "{salt}");
    }
    for salt in [json!(1), json!([]), json!([null]), json!(vec![""; 20_000])] {
        let reply = call(&gateway, "b", "POST /v1/completions", &json!({"cache_salt": salt})).await;
        assert_eq!(reply.error(), "400 invalid_request front");
    }
}

#[tokio::test]
async fn keys_may_share_a_cache_and_still_keep_their_responses() {
    let worker = caching();
    let keys = "--client-key a cache=team --client-key b cache=team --client-key c name=team";
    let gateway = before(&worker, &format!("{keys} --trust-tenant-header")).await;
    for (who, is_hit) in [("a", false), ("b", true), ("b/x", true), ("c", false)] {
        assert_eq!(hits(&gateway, who, Value::Null).await, is_hit, "{who}");
    }
    let worker = regular();
    for flags in [keys, &format!("{KEYS} --tenant-cache shared")] {
        let gateway = before(&worker, flags).await;
        let id = store(&gateway, "a", json!({"input": "p"})).await;
        assert_eq!(reach(&gateway, "b", &id).await, [404; 2]);
    }
    assert!(worker.last().json.get("cache_salt").is_none());
}

#[tokio::test]
async fn every_leg_of_every_route_has_the_tenants_salt() {
    let common = ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"];
    for (dialect, own) in [("nixl", "/inference/v1/generate"), ("sglang", "/generate")] {
        let rig = Rig::start(dialect, [1, 1], false, KEYS).await;
        let mut salts = HashSet::new();
        for who in ["a", "b"] {
            for path in common.into_iter().chain([own]) {
                let reply = call(&rig.gateway, who, &format!("POST {path}"), &ask("p")).await;
                assert_eq!(reply.status, 200, "{path}: {reply:?}");
            }
            let samples = json!({"prompt": "p", "n": 2});
            assert_eq!(call(&rig.gateway, who, "POST /v1/completions", &samples).await.status, 200);
            let legs = [rig.prefill[0].seen(), rig.decode[0].seen()].concat();
            salts.extend(legs.iter().map(|leg| salt_owner(leg.json["cache_salt"].as_str())));
        }
        assert!(salts.len() == 2 && !salts.contains(&salt_owner(None)), "{salts:?}");
    }
}

#[tokio::test]
async fn a_route_whose_engine_ignores_the_salt_is_refused_while_caches_must_stay_apart() {
    let worker = regular();
    for (engine, flags, path, status) in [
        ("vllm", KEYS.to_owned(), "/v2/embed", 400),
        ("vllm", KEYS.to_owned(), "/v1/embeddings", 200),
        ("sglang", KEYS.to_owned(), "/v1/embeddings", 400),
        ("sglang", KEYS.to_owned(), "/tokenize", 200),
        ("vllm", "--client-key a".into(), "/v2/embed", 200),
        ("vllm", "--client-key a --trust-tenant-header".into(), "/v2/embed", 400),
        ("vllm", format!("{KEYS} --tenant-cache best_effort"), "/v2/embed", 200),
    ] {
        let models = json!({"data": [{"id": "smol", "owned_by": engine}]}).to_string();
        worker.on_one_page("/v1/models", move || Act::Reply(200, models.clone()));
        let gateway = before(&worker, &flags).await;
        let reply = call(&gateway, "a", &format!("POST {path}"), &json!({"input": "p"})).await;
        assert_eq!(reply.status, status, "{flags} {path}: {reply:?}");
        match status {
            200 => assert_eq!(worker.last().json["cache_salt"].is_string(), path != "/tokenize"),
            _ => assert_eq!(reply.error(), "400 unsalted_route front"),
        }
    }
}

#[tokio::test]
async fn the_ids_of_media_and_of_requests_name_nothing_of_another_tenants() {
    let worker = regular();
    let gateway = before(&worker, KEYS).await;
    let part = json!({"type": "image_url", "uuid": "x"});
    let tool_use = json!({"type": "tool_use", "input": {"uuid": "x"}});
    for (path, body, id) in [
        (
            "/v1/chat/completions",
            json!({"messages": [{"content": [part]}]}),
            "/messages/0/content/0/uuid",
        ),
        ("/v1/responses", json!({"input": [{"output": [part]}]}), "/input/0/output/0/uuid"),
        ("/v1/score", json!({"data_1": {"content": [part]}}), "/data_1/content/0/uuid"),
        ("/inference/v1/generate", json!({"content_parts": [part]}), "/content_parts/0/uuid"),
        (
            "/inference/v1/generate",
            json!({"features": {"mm_hashes": {"image": ["x"]}}}),
            "/features/mm_hashes/image/0",
        ),
        ("/generate", json!({"rid": "x"}), "/rid"),
        ("/generate", json!({"rid": ["y", "x"]}), "/rid/1"),
    ] {
        let mut ids = Vec::new();
        for (key, spelling) in [("a", "uuid"), ("a", r"\u0075uid"), ("b", "uuid")] {
            let text = body.to_string().replace("uuid", spelling);
            assert_eq!(gateway.status(&format!("POST {path}"), key, text).await, Some(200));
            ids.push(worker.last().json.pointer(id).unwrap().clone());
        }
        assert!(ids[0] == ids[1] && ids[0] != ids[2] && ids[0] != "x", "{id}: {ids:?}");
    }
    let body = json!({"messages": [{"uuid": "x", "content": [tool_use]}]});
    call(&gateway, "a", "POST /v1/messages", &body).await;
    assert_eq!(worker.last().json["messages"], body["messages"]);
}
