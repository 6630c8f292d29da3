//! The real model. It is downloaded on the first run.

use super::*;
use crate::support::{capture, json};

const MODEL: &str = "--served-model-name smol --pool 128MiB --on-transfer-failure fail";
/// 30 layers, keys and values, 3 heads of 64 floats, 16 tokens.
const BLOCK_BYTES: u64 = 30 * 2 * 3 * 64 * 4 * 16;

async fn split_text_equals_one_engines_and_vllms(transport: &str) {
    let both = engine("both", "quic", MODEL).await;
    let cluster = Cluster::start(transport, 1, [MODEL, MODEL, "", ""]).await;
    let mut requests = 0;
    let mut blocks = 0;
    let mut count = |reply: &crate::support::Reply| {
        requests += 1;
        blocks += reply.json()["usage"]["prompt_tokens"].as_u64().unwrap().div_ceil(16);
        reply.text()
    };

    for (case, path) in [("identity_0", "/v1/completions"), ("identity_1", "/v1/chat/completions")]
    {
        let ours =
            cluster.gateway.post(path, capture(&format!("{case}/single.request.json"))).await;
        let vllms = json(&capture(&format!("{case}/single.response.body")));
        let choice = &vllms["choices"][0];
        assert_eq!(count(&ours), *choice.get("text").unwrap_or(&choice["message"]["content"]));
        assert_eq!(ours.json()["choices"][0]["finish_reason"], choice["finish_reason"]);
        assert_eq!(ours.json()["usage"]["total_tokens"], vllms["usage"]["total_tokens"]);
    }
    for prompt in prompts_of_each_size() {
        let request = greedy(prompt, 8);
        let split = count(&cluster.gateway.complete(&request).await);
        assert_eq!(split, both.complete(&request).await.text());
    }
    let topics = ["rivers", "bread", "Rome", "the moon", "chess", "rain", "owls", "bridges"];
    let together = topics.map(|topic| greedy(format!("Here is one short fact about {topic}:"), 8));
    let split = join_all(together.iter().map(|request| cluster.gateway.complete(request))).await;
    for (request, reply) in together.iter().zip(&split) {
        assert_eq!(count(reply), both.complete(request).await.text());
    }

    assert_eq!(ledger_value(&cluster.decode[0], "kv_bytes_read").await, blocks * BLOCK_BYTES);
    assert_eq!(ledger_value(&cluster.decode[0], "prompt_tokens_computed").await, requests);
    cluster.until_idle().await;
}

#[tokio::test]
#[ignore = "needs the model"]
async fn on_quic() {
    split_text_equals_one_engines_and_vllms("quic").await;
}

#[tokio::test]
#[ignore = "needs the model and UCX"]
async fn on_ucx() {
    split_text_equals_one_engines_and_vllms("ucx").await;
}
