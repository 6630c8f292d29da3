use kvgate_scheduler::{Config, PolicyKind};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;

use super::*;

fn line(timestamp: u64, output_length: u64, ids: &[u64]) -> String {
    let request = json!({"timestamp": timestamp, "input_length": ids.len() * 512,
        "output_length": output_length, "hash_ids": ids});
    format!("{request}\n")
}

fn cluster(policy: PolicyKind, prefill_workers: usize) -> Cluster {
    let model = Model {
        prefill_tokens_per_s: 5120.0,
        cache_tokens: None,
        transfer_tokens_per_s: 512_000.0,
        step: Duration::from_millis(10),
        step_per_million_tokens: Duration::ZERO,
    };
    let mut scheduler = Config::default();
    scheduler.routing.prefill = policy;
    scheduler.routing.index_bytes = 8 << 20;
    Cluster {
        scheduler,
        prefill_workers,
        decode_workers: 1,
        replicas: 1,
        model,
        load: 1.0,
        seed: 1,
    }
}

fn play(text: &str, cluster: &Cluster) -> Report {
    Simulator::new(&Trace::parse(text).unwrap()).unwrap().run(cluster)
}

#[test]
fn times_follow_the_model() {
    // Each block takes 100 ms to compute and 1 ms to move. The second request queues for 200 ms.
    let trace = line(7000, 5, &[1, 2]) + &line(7000, 3, &[1, 2, 3]);
    let report = play(&trace, &cluster(PolicyKind::RoundRobin, 1));
    let times = [report.ttft_p50_ms, report.ttft_p99_ms, report.tpot_p99_ms];
    assert_eq!(times.map(|time| time.unwrap().round()), [212.0, 313.0, 10.0]);
    assert_eq!(
        (report.prefix_hit_rate, report.ideal_hit_rate, report.requests),
        (Some(0.4), 0.4, 2)
    );

    let mut slower = cluster(PolicyKind::RoundRobin, 1);
    slower.model.step_per_million_tokens = Duration::from_secs(10);
    let report = play(&line(0, 101, &[1, 2]), &slower);
    assert_eq!(report.tpot_p50_ms.map(|time| (time * 100.0).round()), Some(2024.0));
}

#[test]
fn requests_wait_in_the_gateways_queue_for_a_decode_slot() {
    // Each takes 100 ms to compute, 1 ms to move and 100 ms to decode.
    let trace = String::from_iter((1..=4).map(|block| line(0, 10, &[block])));
    let mut cluster = cluster(PolicyKind::RoundRobin, 4);
    assert_eq!(play(&trace, &cluster).ttft_p99_ms.map(f64::round), Some(111.0));
    cluster.scheduler.limits.decode_slots = 1;
    assert_eq!(play(&trace, &cluster).ttft_p99_ms.map(f64::round), Some(714.0));
    cluster.scheduler.limits.queue = 2;
    assert_eq!(play(&trace, &cluster).refused, 1);
    cluster.scheduler.limits.queue_timeout = Duration::from_millis(300);
    assert_eq!(play(&trace, &cluster).refused, 2);
}

#[test]
fn a_full_cache_drops_the_end_of_its_oldest_prompt() {
    let mut cluster = cluster(PolicyKind::RoundRobin, 1);
    cluster.model.cache_tokens = Some(3 * 512);
    let trace = line(0, 1, &[1, 2]) + &line(1, 1, &[3, 4]) + &line(2, 1, &[1, 2, 5, 6]);
    assert_eq!(play(&trace, &cluster).prefix_hit_rate, Some(1.0 / 8.0));
}

/// Conversations of growing length, each under one of three system prompts.
fn conversations() -> String {
    let mut rng = SmallRng::seed_from_u64(3);
    let mut text = String::new();
    let mut ids = 100..;
    for start in (0..400).map(|user| user * 400) {
        let system = rng.random_range(0..3) * 10;
        let mut blocks = Vec::from_iter(system..system + 2);
        for turn in 0..rng.random_range(1..6) {
            blocks.extend(ids.by_ref().take(rng.random_range(1..5)));
            text += &line(start + turn * 20_000, 50, &blocks);
        }
    }
    text
}

#[test]
fn cache_aware_nears_one_cache_and_stays_balanced_alone_and_as_two_replicas() {
    let trace = Trace::parse(&conversations()).unwrap();
    let simulator = Simulator::new(&trace).unwrap();
    let share = |policy, replicas| {
        let report = simulator.run(&Cluster { replicas, ..cluster(policy, 8) });
        assert!(
            report.imbalance.unwrap() <= 1.25 && report.requests == trace.requests(),
            "{report:?}"
        );
        report.prefix_hit_rate.unwrap() / report.ideal_hit_rate
    };
    assert!(share(PolicyKind::RoundRobin, 1) < 0.7);
    for policy in [PolicyKind::CacheAware, PolicyKind::KvAware] {
        let shares = [share(policy, 1), share(policy, 2)];
        assert!(shares[0] >= 0.9 && shares[1] >= 0.85, "{policy:?}: {shares:?}");
    }
}

#[test]
fn a_trace_is_read_as_people_save_it_and_refused_by_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = line(9, 1, &[1]) + "\n" + &line(0, 0, &[1]);
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        text.replace('\n', "\r").into(),
        utf16,
    ] {
        std::fs::write::<_, Vec<u8>>(&file, bytes).unwrap();
        assert_eq!(Trace::read(file.path()).unwrap().ideal_hit_rate(), 0.5);
    }
    for (bad, words) in [
        (
            line(0, 1, &[1]).replace("512", "600"),
            "line 4: 600 tokens are 2 blocks of 512, but hash_ids has 1",
        ),
        (line(0, 1 << 40, &[1]), "line 4: input_length and output_length must be"),
        (line(u64::MAX, 1, &[1]), "line 4: timestamp"),
        ("{}".into(), "line 4: `timestamp` is missing"),
        (line(0, 1, &[1]).replace("512", "512.5"), "line 4: input_length must be a whole number"),
    ] {
        let refusal = Trace::parse(&(text.clone() + &bad)).err().unwrap().to_string();
        assert!(refusal.starts_with(words), "{refusal}");
    }
    assert_eq!(Trace::parse("\n").err().unwrap().to_string(), "it has no requests");
}

#[test]
fn an_array_and_whole_numbers_with_a_point_read_as_the_clean_trace() {
    let lines = [line(0, 5, &[1, 2]), line(900, 3, &[1, 2, 3])];
    let played = |text: &str| serde_json::json!(play(text, &cluster(PolicyKind::CacheAware, 2)));
    let clean = played(&lines.concat());
    assert_eq!(played(&format!("\n[\n{}]\n", lines.join(","))), clean);
    let from_pandas =
        r#"{"timestamp":0.0,"input_length":1024.0,"output_length":5.0,"hash_ids":[1.0,2.0]}"#;
    assert_eq!(played(&format!("{from_pandas}\n{}", lines[1])), clean);
    let refusal = Trace::parse(&format!("[\n{},{{}}]", lines[0].trim_end().to_owned() + "\n"));
    assert_eq!(refusal.err().unwrap().to_string(), "line 3: `timestamp` is missing");
}

#[tokio::test]
async fn modelled_workers_render_ids_that_agree_as_far_as_the_prompts_do() {
    use kvgate_protocol::http::{Client, collect};

    let model = cluster(PolicyKind::CacheAware, 1).model;
    let start = |port| Some((port, workers::Workers::start(port, [1, 0], model, 1.0).ok()?));
    let (port, _workers) = (20_000..28_000).find_map(start).unwrap();
    let client = Client::new(format!("127.0.0.1:{port}").parse().unwrap(), Duration::from_secs(30));

    let mut rendered = Vec::new();
    for request in Trace::parse(&(line(0, 1, &[1, 2]) + &line(1, 1, &[1, 3]))).unwrap().0 {
        let post = http::Request::post("/v1/chat/completions/render");
        let reply = client.send(post.body(request.body("m").into()).unwrap()).await.unwrap();
        let reply = collect(reply.into_body(), 1 << 20).await.unwrap();
        let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap();
        rendered.push(reply["token_ids"].as_array().unwrap().clone());
    }
    let agreeing = std::iter::zip(&rendered[0], &rendered[1]).take_while(|(a, b)| a == b).count();
    assert_eq!((agreeing, rendered[0].len()), (32, 64));
}
