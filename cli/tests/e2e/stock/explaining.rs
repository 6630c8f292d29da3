//! The log and the metrics explain each request, and nothing changes silently.

use super::*;
use crate::support::{failure_of, file_of, json, json_of, kvgate};

async fn lines(gateway: &Process, message: &str, count: usize) -> Vec<Value> {
    let found = || {
        let log = gateway.log();
        let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        Vec::from_iter(whole.map(json).filter(|line| line["message"] == message))
    };
    until(true, async || found().len() >= count).await;
    found()
}

fn with_key(key: &str) -> http::request::Builder {
    http::Request::post("/v1/completions").header("authorization", format!("Bearer {key}"))
}

#[tokio::test]
async fn a_requests_line_names_each_attempt_and_its_phases_add_up() {
    let flags = "--log-format json --first-token-timeout 1s --client-key sesame name=team-a";
    let rig = Rig::start("nixl", [1, 2], false, flags).await;
    rig.decode[0].once(Act::Hang);
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 203, "completion_tokens": 2}});
    let events = vec![event("a"), event("b"), format!("data: {usage}\n\n{DONE}")];
    rig.decode[1].once(Act::UsualThen(Box::new(Act::Events(events))));
    rig.gateway.send(with_key("sesame"), ask_stream("p")).await.rest().await;

    let line = lines(&rig.gateway, "request", 1).await.remove(0);
    let [failed] = &line["failed_attempts"].as_array().unwrap()[..] else { panic!("{line}") };
    assert_eq!(
        json!([
            failed["prefill"],
            failed["decode"],
            failed["cause"],
            line["decode"],
            line["attempts"]
        ]),
        json!([
            rig.prefill[0].url(),
            rig.decode[0].url(),
            "first_token_timeout",
            rig.decode[1].url(),
            2
        ])
    );
    assert_eq!(
        json!([line["model"], line["key"], line["prompt_tokens"], line["output_tokens"]]),
        json!(["smol", "team-a", 203, 2])
    );
    assert!(
        line["client"].as_str().unwrap().starts_with("127.0.0.1:")
            && failed["ms"].as_f64() > Some(1000.0)
    );
    let phases = ["read_ms", "queue_ms", "failed_ms", "prefill_ms", "handoff_ms", "decode_ms"];
    let sum: f64 = phases.iter().map(|phase| line[phase].as_f64().unwrap()).sum();
    assert!((sum - line["total_ms"].as_f64().unwrap()).abs() < 0.1, "{line}");
    assert!(!rig.gateway.log().contains("sesame"));

    let of_decode = async |name| rig.gateway.metric(name, &rig.decode[1].url()).await;
    assert_eq!(of_decode("kvgate_worker_tokens_total").await, 205);
    for name in ["kvgate_worker_ttft_seconds_count", "kvgate_worker_tpot_seconds_count"] {
        assert_eq!((of_decode(name).await, rig.gateway.metric(name, "smol").await), (1, 1));
    }
}

#[tokio::test]
async fn a_client_cannot_add_a_models_label() {
    let rig = Rig::new("").await;
    rig.gateway.complete(json!({"model": "made up", "prompt": "p"})).await.text();
    until(1, async || rig.gateway.metric("kvgate_requests_total", "ok").await).await;
    assert_eq!(rig.gateway.metric("kvgate_worker_request_seconds_count", "smol").await, 1);
}

#[tokio::test]
async fn refusals_are_logged_at_a_bounded_rate() {
    let rig = Rig::new("--log-format json --client-key sesame").await;
    let sent = std::cell::Cell::new(0);
    until(true, async || {
        let burst = (0..50).map(|_| rig.gateway.send(with_key("guess"), "{}"));
        assert!(join_all(burst).await.iter().all(|reply| reply.status == 401));
        sent.set(sent.get() + 50);
        rig.gateway.log().contains("unlogged_refusals")
    })
    .await;
    let logged = lines(&rig.gateway, "refused", 1).await;
    assert!(
        logged.len() < sent.get()
            && logged[0]["outcome"] == "bad_key"
            && logged[0]["client"].is_string()
    );
    assert!(!rig.gateway.log().contains("guess"));
}

fn workers_file(rig: &Rig, more_of_decode: &str) -> String {
    let entry = |mock: &Mock, role| {
        format!("[[workers]]\nurl = '{}'\nworker_type = '{role}'\n", mock.url())
    };
    format!(
        "version = 1\n{}{}{more_of_decode}",
        entry(&rig.prefill[0], "prefill"),
        entry(&rig.decode[0], "decode")
    )
}

#[tokio::test]
async fn a_reload_never_turns_keys_off_and_says_what_it_changed() {
    let rig = Rig::new("").await;
    let start = format!(
        "version = 1\nprefill = '{}'\ndecode = '{}'\n",
        rig.prefill[0].url(),
        rig.decode[0].url()
    );
    let file = file_of(format!("{start}client_key = 'sesame'\nmetrics_key = 'other'"));
    let gateway =
        Process::serve(&format!("--log-format json --config {}", file.path().display())).await;
    for (kept, missing) in
        [("metrics_key = 'other'", "no client_key"), ("client_key = 'sesame'", "no metrics_key")]
    {
        std::fs::write(&file, format!("{start}{kept}")).unwrap();
        gateway.until_logged(missing).await;
        assert_eq!(gateway.complete(ask("p")).await.status, 401);
    }
    std::fs::write(
        &file,
        format!("{start}client_key = 'secret'\nmetrics_key = 'other'\nqueue_size = 5"),
    )
    .unwrap();
    assert_eq!(
        lines(&gateway, "the settings are reloaded", 1).await[0]["changed"],
        "client_key, queue_size"
    );
}

#[tokio::test]
async fn the_check_finds_all_that_a_start_would() {
    let broken = file_of("version = 1\n[[workers]]\nurl = 'a'\nworker_type = 'decoder'");
    for (flags, words) in [
        ("--workers-file /no/such.toml".to_owned(), "/no/such.toml: cannot read it"),
        (format!("--workers-file {}", broken.path().display()), "line 4: unknown value `decoder`"),
        ("--host 192.0.2.1".to_owned(), "cannot listen on 192.0.2.1"),
        ("--port 29000".to_owned(), "are the same"),
        ("--record-trace /no/such/trace.jsonl".to_owned(), "cannot write to --record-trace"),
    ] {
        let refusal =
            failure_of(kvgate(&format!("serve --check --prefill a --decode b {flags}"))).await;
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[tokio::test]
async fn drains_are_logged_and_a_workers_file_can_state_one() {
    let rig = Rig::new("").await;
    let file = file_of(workers_file(&rig, "drained = true"));
    let flags = "--log-format json --admin-key sesame";
    let gateway =
        Process::serve(&format!("{flags} --workers-file {}", file.path().display())).await;
    let state = async || gateway.get("/workers").await.json()["workers"][1]["state"].take();
    assert_eq!(state().await, "drained");
    std::fs::write(&file, workers_file(&rig, "")).unwrap();
    until(json!("serving"), state).await;
    assert_eq!(lines(&gateway, "a decode worker is resumed", 1).await[0]["by"], "its source");

    let head = http::Request::post("/workers/drain").header("authorization", "Bearer sesame");
    let reply = gateway.send(head, json!({"url": rig.decode[0].url()})).await.rest().await.json();
    let warning = reply["warning"].as_str().unwrap();
    assert!(warning.contains("the last available decode worker"));
    assert_eq!(lines(&gateway, warning, 1).await[0]["level"], "WARN");
    assert_eq!(lines(&gateway, "a decode worker is drained", 2).await[1]["by"], "the admin route");
}

#[tokio::test]
async fn doctor_finds_workers_where_serve_does_and_ignores_the_limits_for_clients() {
    let rig = Rig::start("sglang", [1, 1], false, "").await;
    let workers = file_of(workers_file(&rig, "").replacen(
        "worker_type",
        &format!("bootstrap_port = {}\nworker_type", rig.prefill[0].port()),
        1,
    ));
    let workers_path = workers.path().display();
    let settings = file_of(format!(
        "version = 1\nkv_connector = 'sglang'\nclient_key = 'k'\nclient_rate_limit = '1/h'\n\
         workers_file = '{workers_path}'"
    ));
    for flags in [
        format!("--config {}", settings.path().display()),
        format!("--kv-connector sglang --workers-file {workers_path}"),
    ] {
        let report = json_of(kvgate(&format!("doctor --json {flags}"))).await;
        let last = report["findings"].as_array().unwrap().last().unwrap();
        assert!(last["found"].as_str().unwrap().starts_with("handed off"), "{report}");
    }
}

#[tokio::test]
async fn a_recorded_trace_holds_no_text_and_stops_at_its_size() {
    let file = file_of("");
    let rig =
        Rig::new(&format!("--record-trace {} --record-trace-size 1KiB", file.path().display()))
            .await;
    for turn in 1..=20 {
        rig.assert_serves(&"private ".repeat(300 * turn.min(3))).await;
    }
    rig.gateway.until_logged("has reached --record-trace-size").await;
    let trace = std::fs::read_to_string(&file).unwrap();
    assert!((750..=1024).contains(&trace.len()) && !trace.contains("private"), "{trace}");
    let requests = Vec::from_iter(trace.lines().map(json));
    let [first, second] = [0, 1].map(|index| requests[index]["text_ids"].as_array().unwrap());
    assert_eq!((first.len(), second.len(), &requests[0]["input_length"]), (2, 3, &json!(203)));
    assert_eq!(
        requests[0]["hash_ids"].as_array().unwrap().len(),
        1,
        "the engine counts 203 tokens"
    );
    assert!(first[0] == second[0] && first[1] != second[1]);
}
