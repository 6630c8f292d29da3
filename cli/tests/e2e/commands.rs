//! The demo, the benchmarks, and what the command line refuses.

use std::{path::Path, process::Stdio};

use kvgate_benches::child;
use rustix::process::Signal;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::support::{
    Process, Server, failure_of, file_of, json, json_of, kvgate, output_of, until,
};

/// A `kvgate` command that cannot load UCX, because it finds an empty `libucp.so.0` first.
fn without_ucx(arguments: &str, folder: &Path) -> Command {
    std::fs::write(folder.join("libucp.so.0"), "").unwrap();
    let mut command = kvgate(arguments);
    command.env("LD_LIBRARY_PATH", folder);
    command
}

fn children_of(pid: u32) -> Vec<String> {
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split_whitespace().map(str::to_owned).collect()
}

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn the_demo_takes_quic_when_no_library_loads_but_never_in_place_of_a_named_one() {
    let folder = tempfile::tempdir().unwrap();
    let report = json_of(without_ucx("demo --sim --json --prompt Hi", folder.path())).await;
    assert_eq!((&report["transport"], &report["kv_bytes"]), (&"quic".into(), &(16 * 1024).into()));
    assert_eq!(report["text"].as_str().unwrap().split_whitespace().count(), 64);

    let stderr = failure_of(without_ucx("demo --sim --json --transport ucx", folder.path())).await;
    assert!(stderr.contains("the ucx transport is not available: cannot load UCX"), "{stderr}");
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn the_demo_takes_ucx_when_it_loads() {
    let ucx = json_of(kvgate("demo --sim --json")).await;
    let quic = json_of(kvgate("demo --sim --json --transport quic")).await;
    assert_eq!((&ucx["transport"], &ucx["text"]), (&"ucx".into(), &quic["text"]));
}

#[tokio::test]
async fn the_demo_names_its_leak_and_keeps_its_answers_right_under_faults() {
    let report = json_of(kvgate("demo --sim --json --transport quic --leak --faults")).await;
    assert!(
        report["faults"]["spoiled"].as_u64() > Some(0) && report["faults"]["wrong_answers"] == 0,
        "{report}"
    );
    assert_eq!(report["leak"]["verdict"], "growing");
    assert!(
        report["leak"]["owner"]["function"].as_str().unwrap().contains("forget_a_buffer"),
        "{report}"
    );
}

#[tokio::test]
async fn there_are_completions_and_a_version() {
    assert!(output_of(kvgate("completions bash")).await.contains("--kv-connector"));
    assert_eq!(
        output_of(kvgate("--version")).await,
        format!("kvgate {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[tokio::test]
async fn the_demo_serves_until_it_is_ended_and_leaves_no_process() {
    for signal in [Signal::INT, Signal::KILL] {
        let mut demo =
            kvgate("demo --sim --transport quic").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
        let curl = loop {
            if let Some(curl) = lines.next_line().await.unwrap().unwrap().strip_prefix("  curl ") {
                break curl.to_owned();
            }
        };
        let (url, body) = curl.split_once("/v1/chat/completions -d ").unwrap();
        assert_eq!(
            Server::at(url).post("/v1/chat/completions", body.trim_matches('\'')).await.status,
            200
        );

        let children = children_of(demo.id().unwrap());
        assert_eq!(children.len(), 4);
        child::signal(&demo, signal).unwrap();
        assert_eq!(demo.wait().await.unwrap().success(), signal == Signal::INT);
        until(false, async || children.iter().any(|pid| is_running(pid))).await;
    }
}

#[tokio::test]
async fn without_the_model_the_demo_says_why_and_what_to_do() {
    let cache = tempfile::tempdir().unwrap();
    let hub = Process::start("engine --sim --port 0 --transport quic").await;
    let mut demo = kvgate("demo");
    demo.env("XDG_CACHE_HOME", cache.path())
        .env("HF_ENDPOINT", hub.url())
        .env("NO_PROXY", "127.0.0.1");
    let stderr = failure_of(demo).await;
    assert!(["config.json", "404", "--sim"].iter().all(|word| stderr.contains(word)), "{stderr}");

    std::fs::write(cache.path().join("config.json"), r#"{"model_type": "gpt2"}"#).unwrap();
    let stderr = failure_of(kvgate(&format!(
        "engine --port 0 --transport quic --model {}",
        cache.path().display()
    )))
    .await;
    assert!(stderr.contains(r#"its type is "gpt2""#), "{stderr}");
}

#[tokio::test]
async fn a_shim_starts_its_engine_and_ends_with_it() {
    let engine = format!("{} engine --sim --port 0 --transport quic", env!("CARGO_BIN_EXE_kvgate"));
    let mut shim =
        Process::start(&format!("shim --port 0 --transport quic --engine 127.0.0.1:1 -- {engine}"))
            .await;
    until(64 << 20, async || shim.metric("kvtransfer_registered_bytes", "").await).await;
    let children = children_of(shim.pid());
    shim.signal(Signal::TERM);
    assert!(shim.child.wait().await.unwrap().success());
    assert!(!is_running(&children[0]));
}

async fn bench_transfer(transport: &str) {
    for verify in ["lease", "checksum"] {
        let shape = "--pool 4MiB --block-size 4KiB --blocks 300 --rounds 3";
        let report = json_of(kvgate(&format!(
            "bench transfer --json --transport {transport} --verify {verify} {shape}"
        )))
        .await;
        assert_eq!((&report["verified"], &report["transport"]), (&true.into(), &transport.into()));
        assert!(
            ["gb_per_s", "cpu_s_per_gb"].iter().all(|name| report[name].as_f64().unwrap() > 0.0)
        );
    }
}

#[tokio::test]
async fn bench_transfer_sweeps_between_two_hosts_under_churn() {
    let mut lender =
        kvgate("bench transfer --listen 127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let mut waiting = String::new();
    BufReader::new(lender.stdout.take().unwrap()).read_line(&mut waiting).await.unwrap();
    let address = waiting.split(' ').next_back().unwrap();
    let plot = tempfile::NamedTempFile::new().unwrap();
    let report = json_of(kvgate(&format!(
        "bench transfer --json --transport quic --connect {address} --pool 1MiB --blocks 8 --rounds 2 \
         --block-size 1KiB,8KiB --concurrency 1,3 --churn 2 --plot {}",
        plot.path().display()
    )))
    .await;
    let figures = |run: &Value| {
        ["block_size", "concurrency", "peers_churned", "leaked"]
            .map(|key| run[key].as_u64().unwrap())
    };
    let runs: Vec<_> = report["runs"].as_array().unwrap().iter().map(figures).collect();
    assert_eq!(runs, [[1024, 1, 6, 0], [1024, 3, 6, 0], [8192, 1, 6, 0], [8192, 3, 6, 0]]);
    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(svg.contains("3 at once") && svg.contains("8.0 KiB"), "{svg}");
    assert!(lender.wait().await.unwrap().success());
}

#[tokio::test]
async fn bench_transfer_on_quic() {
    bench_transfer("quic").await;
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn bench_transfer_on_ucx() {
    bench_transfer("ucx").await;
}

#[tokio::test]
async fn bench_load_counts_tokens_and_failures() {
    let engine = Process::start("engine --sim --port 0 --transport quic").await;
    let load =
        format!("bench load --json --url {} --users 3 --requests 10 --max-tokens 5", engine.url());
    let report = json_of(kvgate(&load)).await;
    let tokens = report["tokens_per_s"].as_f64().unwrap() * report["seconds"].as_f64().unwrap();
    assert_eq!((&report["succeeded"], tokens.round()), (&10.into(), 50.0));
    assert!(
        report["ttft_ms"]["p50"].as_f64().unwrap() < report["total_ms"]["max"].as_f64().unwrap()
    );

    let output = kvgate(&format!("{load} --model other")).output().await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(json(&String::from_utf8_lossy(&output.stdout))["failed"]["HTTP 404"], 10);
}

/// The flags of the examples in vllm-router's README (commit 03e9af5), with loopback for their hosts.
#[tokio::test]
async fn vllm_routers_examples_are_taken_or_refused_by_name() {
    let regular =
        |flags| format!("--worker-urls http://localhost:8080 http://localhost:8081 {flags}");
    let split = |flags| {
        format!(
            "--policy consistent_hash --vllm-pd-disaggregation --prefill http://127.0.0.1:8081 --prefill http://127.0.0.1:8082 \
             --decode http://127.0.0.1:8083 --decode http://127.0.0.1:8084 --host 127.0.0.1 --port 8090 \
             --intra-node-data-parallel-size 1 {flags}"
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let kubeconfig = folder.path().join("config");
    let cluster = "clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}]";
    std::fs::write(
        &kubeconfig,
        format!(
            "{cluster}\ncontexts: [{{name: c, context: {{cluster: c}}}}]\ncurrent-context: c\n"
        ),
    )
    .unwrap();
    for flags in [
        regular("--policy consistent_hash --intra-node-data-parallel-size 8"),
        regular("--prometheus-host 0.0.0.0 --prometheus-port 9000"),
        regular("--request-id-headers x-trace-id x-request-id --worker-startup-timeout-secs 600"),
        split(""),
        split("--kv-connector mooncake"),
        "--service-discovery --selector app=vllm-worker role=inference --service-discovery-namespace default".into(),
    ] {
        let mut command = kvgate(&format!("serve --check {flags}"));
        command.env("KUBECONFIG", &kubeconfig);
        assert_eq!(output_of(command).await, "The settings are good.\n", "{flags}");
    }
    for (flags, name) in [
        (
            "--vllm-pd-disaggregation --vllm-discovery-address 0.0.0.0:30001".into(),
            "--vllm-discovery-address",
        ),
        ("--api-key-validation-urls http://localhost/user".into(), "--api-key-validation-urls"),
        (
            regular("--retry-max-retries 3 --retry-initial-backoff-ms 100"),
            "--retry-initial-backoff-ms",
        ),
        (regular("--cb-failure-threshold 5 --cb-success-threshold 2"), "--cb-failure-threshold"),
        (regular("--policy sticky_least_loaded"), "sticky_least_loaded"),
    ] {
        let stderr = failure_of(kvgate(&format!("serve --check {flags}"))).await;
        assert!(
            stderr.contains(&format!("{name} is a"))
                && stderr.contains("of vllm-router that kvgate does not have: "),
            "{stderr}"
        );
    }
}

#[tokio::test]
async fn a_run_that_fails_keeps_an_earlier_report_and_leaves_no_empty_one() {
    let earlier = file_of("an earlier report");
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("page.html");
    for (command, cause) in [
        ("chaos --url 127.0.0.1:1", "--url needs that router's workers"),
        ("bench fabric", "0 were found"),
        ("audit --pid 4194305", "there is no process"),
    ] {
        for page in [earlier.path(), &absent] {
            let stderr = failure_of(kvgate(&format!("{command} --html {}", page.display()))).await;
            assert!(stderr.contains(cause), "{stderr}");
        }
        assert_eq!(std::fs::read_to_string(&earlier).unwrap(), "an earlier report", "{command}");
        assert!(!absent.exists(), "{command}");
    }
}

#[tokio::test]
async fn refusals_name_their_cause() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let in_use = format!("engine --sim --port {}", taken.local_addr().unwrap().port());
    let serve = |flags| format!("serve --prefill 127.0.0.1:1 --decode 127.0.0.1:1 {flags}");
    for (arguments, words) in [
        (in_use, "(see --port): Address already in use"),
        (serve("--cb-failure-threshold 3"), "--cb-failure-threshold is a flag of vllm-router"),
        (serve("--api-key=secret\u{e9}"), "--api-key: a key is one word"),
        (serve("--admin-key secret --client-key secret"), "must not be a client's key"),
        (serve("--service-discovery"), "go together"),
        ("serve --prefill 127.0.0.1:1".into(), "there is no decode worker"),
        (serve("--client-key secret class=urgent"), "class: expected interactive, default or bulk"),
        (serve("--model-alias a=b a=c"), "a stands for two models"),
        (serve("--cors-allowed-origins example.com"), "such as https://"),
        ("top --url 127.0.0.1:1".into(), "--prometheus-port"),
        ("bench replay --trace /dev/null".into(), "/dev/null: it has no requests"),
        (serve("--prefill 127.0.0.1:2 99999"), "is no port"),
        (serve("--decode ftp://127.0.0.1"), "https://"),
        (serve("--kv-lease 0"), "above zero"),
        (serve("--max-payload-size lots"), "such as 32KiB"),
        ("engine --sim --port 0 --transport quic --pool 1KiB".into(), "smaller than one block"),
        (
            "engine --sim --port 0 --transport quic --transport-host 0.0.0.0".into(),
            "one particular address",
        ),
        ("engine --port 0 --model ../nothing".into(), "neither a folder nor a hub name"),
        ("shim --host 0.0.0.0 --engine 127.0.0.1:1 --pid 1".into(), "--insecure"),
        ("bench transfer --transport quic --pool 1MiB".into(), "must fit the pool"),
        ("bench transfer --listen 192.0.2.1:5600".into(), "allow it with --insecure"),
        (
            "engine --sim --port 0 --transport verbs --rdma-device none".into(),
            "verbs transport is not available",
        ),
        ("engine --sim --faults /dev/null".into(), "`version` is missing"),
        ("chaos --faults no-such-plan".into(), "cannot read the fault plan"),
        ("chaos --html /no/such/page.html".into(), "/no/such/page.html (see --html)"),
        ("bench transfer --plot /no/such/plot.svg".into(), "/no/such/plot.svg (see --plot)"),
        ("bench fabric --plot /no/such/plot.svg".into(), "/no/such/plot.svg (see --plot)"),
        ("bench replay --trace /dev/null --plot /".into(), "/ (see --plot)"),
    ] {
        let stderr = failure_of(kvgate(&arguments)).await;
        assert!(stderr.contains(words) && !stderr.contains("secret"), "{arguments}: {stderr}");
    }
}
