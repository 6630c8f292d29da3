//! No request, and no KV, reaches another model's worker.

use http::Request;

use super::{
    fleets::{gateway_of, long_prompt, save},
    *,
};
use crate::support::Reply;

fn ask_of(model: &str) -> Value {
    json!({"model": model, "prompt": long_prompt()})
}

fn plain<'a>(mocks: impl IntoIterator<Item = &'a Mock>) -> Vec<(&'a Mock, &'static str)> {
    mocks.into_iter().map(|mock| (mock, "")).collect()
}

/// A prefill and a decode of `a`, and then those of `b`.
fn two_models(dialect: &'static str) -> [Mock; 4] {
    let fabric = Fabric::new(dialect);
    [("prefill", "a"), ("decode", "a"), ("prefill", "b"), ("decode", "b")]
        .map(|(role, model)| Mock::start(&fabric, role, model))
}

async fn until_workers(gateway: &Process, count: usize) {
    until(count, async || gateway.workers().await.len()).await;
}

async fn with_key(gateway: &Process, key: &str, model: &str) -> Reply {
    let head = Request::post("/v1/completions").header("authorization", format!("Bearer {key}"));
    gateway.send(head, ask_of(model)).await.rest().await
}

#[tokio::test]
async fn one_models_prefill_is_never_paired_with_anothers_decode() {
    for dialect in ["sglang", "nixl", "nixl-push", "mooncake"] {
        let mocks = two_models(dialect);
        let flags = format!("--kv-connector {dialect}");
        let (gateway, file) = gateway_of(&plain(&mocks), &flags).await;
        let left = plain([&mocks[0], &mocks[3]]);
        save(&file, &left);
        until_workers(&gateway, 2).await;
        // This replica has never seen the two models whole.
        let (replica, _file) = gateway_of(&left, &flags).await;
        for gateway in [&gateway, &replica] {
            for model in ["a", "b"] {
                assert_eq!(gateway.complete(ask_of(model)).await.status, 503, "{dialect}");
            }
            assert_eq!(gateway.get("/readiness").await.status, 503);
        }
        assert!(mocks.iter().all(|mock| mock.seen().is_empty()));
    }
}

#[tokio::test]
async fn two_models_that_share_a_second_name_are_not_paired_under_it() {
    let mocks = two_models("nixl");
    mocks.iter().for_each(|mock| mock.change(|engine| engine.other_names.push("default")));
    let (gateway, _file) = gateway_of(&plain([&mocks[0], &mocks[3]]), "").await;
    assert_eq!(gateway.complete(ask_of("default")).await.status, 503);

    let (gateway, _file) = gateway_of(&plain(&mocks), "--policy random").await;
    for _ in 0..40 {
        assert_eq!(gateway.complete(ask_of("default")).await.status, 200);
        let [prefill_a, decode_a, ..] = mocks.each_ref().map(|mock| mock.seen().len());
        assert_eq!(prefill_a, decode_a);
    }
    assert!(mocks.iter().all(|mock| !mock.seen().is_empty()));
}

#[tokio::test]
async fn a_worker_that_has_not_said_its_model_is_not_taken_for_anothers() {
    let mut mocks = two_models("sglang");
    let flags = "--kv-connector sglang";
    mocks[3].on_one_page("/v1/models", || Act::status(500));
    let (gateway, _file) = gateway_of(&plain([&mocks[0], &mocks[3]]), flags).await;
    assert_eq!(gateway.complete(ask_of("a")).await.status, 503);

    // The second model is still loading, and SGLang would answer to its name.
    mocks[3].on_page(|_| Act::Usual);
    join_all(mocks[2..].iter().map(Mock::shut)).await;
    let (gateway, _file) = gateway_of(&plain(&mocks), flags).await;
    assert_eq!(gateway.complete(ask_of("b")).await.status, 503);
    assert!(mocks.iter().all(|mock| mock.seen().is_empty()));
    mocks[2..].iter_mut().for_each(Mock::listen);
    until(200, async || gateway.complete(ask_of("b")).await.status).await;
    assert!(mocks[..2].iter().all(|mock| mock.seen().is_empty()));
}

#[tokio::test]
async fn the_adapter_of_a_model_that_has_gone_is_not_answered_by_another() {
    let mocks = two_models("sglang");
    mocks[2..].iter().for_each(|mock| mock.load_adapter("sql"));
    let (gateway, file) = gateway_of(&plain(&mocks), "--kv-connector sglang").await;
    // SGLang's own way to name it is the second.
    let statuses = async || {
        let replies = ["sql", "b:sql"].map(|model| gateway.complete(ask_of(model)));
        Vec::from_iter(join_all(replies).await.iter().map(|reply| reply.status))
    };
    assert_eq!(statuses().await, [200; 2]);
    save(&file, &plain(&mocks[..2]));
    until_workers(&gateway, 2).await;
    assert_eq!(statuses().await, [503; 2]);
}

#[tokio::test]
async fn a_name_that_no_prefill_lists_is_served_without_one() {
    let fabric = Fabric::new("nixl");
    let mocks = ["prefill", "decode", "regular"].map(|role| Mock::start(&fabric, role, "smol"));
    for mock in &mocks[1..] {
        mock.load_adapter("sql");
        mock.change(|engine| engine.other_names.push("small"));
    }
    mocks.iter().for_each(Mock::check_model_names);
    for workers in [&mocks[..], &mocks[..2]] {
        let (gateway, _file) = gateway_of(&plain(workers), "").await;
        for model in ["sql", "small"] {
            assert_eq!(gateway.complete(ask_of(model)).await.text(), answer_to(&long_prompt()));
        }
    }
    assert_eq!(mocks.each_ref().map(|mock| mock.seen().len()), [0, 2, 2]);
}

#[tokio::test]
async fn models_are_told_apart_with_the_key_that_clients_bring() {
    for dialect in ["sglang", "nixl"] {
        let mocks = two_models(dialect);
        mocks.iter().for_each(|mock| mock.change(|engine| engine.api_key = Some("k")));
        let flags = format!("--kv-connector {dialect} --policy round_robin");
        let (gateway, _file) = gateway_of(&plain(&mocks), &flags).await;
        assert_eq!(gateway.get("/readiness").await.status, 200);
        let list = Request::get("/v1/models").header("authorization", "Bearer k");
        let listed = gateway.send(list, "").await.rest().await.json();
        assert_eq!(listed["data"].as_array().unwrap().len(), 2);
        assert_eq!(with_key(&gateway, "wrong", "a").await.status, 401);
        assert_eq!(gateway.complete(ask_of("a")).await.status, 401);

        let models = ["a", "a", "b", "a", "b", "b"];
        let replies = join_all(models.map(|model| with_key(&gateway, "k", model))).await;
        assert!(replies.iter().all(|reply| reply.text() == answer_to(&long_prompt())));
        for (mock, model) in mocks.iter().zip(["a", "a", "b", "b"]) {
            let asked = Vec::from_iter(mock.seen().iter().map(|seen| seen.json["model"].clone()));
            assert_eq!(asked, [model; 3]);
        }
        assert_eq!(with_key(&gateway, "k", "c").await.error(), "404 unknown_model front");
        // The key that the checks have borrowed lets no other client in.
        assert_eq!(with_key(&gateway, "wrong", "a").await.status, 401);
    }
}

#[tokio::test]
async fn each_model_may_have_its_own_key_and_a_key_may_change() {
    let mocks = two_models("sglang");
    mocks.iter().for_each(|mock| mock.change(|engine| engine.api_key = Some(engine.model)));
    let flags = "--kv-connector sglang --health-check-interval-secs 50ms";
    let (gateway, _file) = gateway_of(&plain(&mocks), flags).await;
    assert_eq!(with_key(&gateway, "a", "b").await.status, 401);
    for model in ["a", "b"] {
        assert_eq!(with_key(&gateway, model, model).await.status, 200);
    }
    for mock in &mocks[..2] {
        mock.change(|engine| (engine.model, engine.api_key) = ("c", Some("new")));
    }
    until(200, async || with_key(&gateway, "new", "c").await.status).await;
    assert_eq!(with_key(&gateway, "new", "a").await.status, 503);
    assert_eq!(mocks.each_ref().map(|mock| mock.seen().len()), [2, 2, 1, 1]);
}
