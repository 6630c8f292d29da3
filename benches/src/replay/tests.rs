use std::time::Duration;

use kvgate_scheduler::{Config, PolicyKind, Targets};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;

use super::*;

pub(super) fn line(timestamp: u64, output_length: u64, ids: &[u64]) -> String {
    let request = json!({"timestamp": timestamp, "input_length": ids.len() * 512,
        "output_length": output_length, "hash_ids": ids});
    format!("{request}\n")
}

fn cluster(policy: PolicyKind, prefill_workers: usize) -> Cluster {
    let model = Model {
        prefill_rate: 5120,
        prefill_overhead: Duration::ZERO,
        attention_tokens: None,
        chunk_tokens: None,
        cache_tokens: None,
        decode_cache_tokens: Some(0),
        kv_tokens: None,
        transfer_rate: 512_000,
        step_time: Duration::from_millis(10),
        step_time_per_million: Duration::ZERO,
    };
    let mut scheduler = Config::default();
    scheduler.routing.prefill = policy;
    scheduler.routing.index_bytes = 8 << 20;
    Cluster {
        scheduler,
        shape: Shape { prefill: prefill_workers, decode: 1, regular: 0 },
        engine_load_interval: Some(Duration::from_secs(1)),
        targets: Targets::default(),
        replicas: 1,
        model,
        load: 1.0,
        is_closed_loop: false,
        seed: 1,
    }
}

pub(super) fn parse(text: &str) -> Result<Trace, TraceError> {
    Trace::parse(text, TraceOptions::default())
}

fn play(text: &str, cluster: &Cluster) -> Report {
    Simulator::new(&parse(text).unwrap()).unwrap().run(cluster)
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
    slower.model.step_time_per_million = Duration::from_secs(10);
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

fn millis(count: u64) -> Option<Duration> {
    Some(Duration::from_millis(count))
}

#[test]
fn attention_and_decodes_memory_and_cache_change_the_time_to_first_token() {
    // The first request holds its decode from 200 ms to 1,202 ms. The second is computed by 400 ms.
    let trace = line(0, 100, &[1, 2]) + &line(300, 1, &[1, 2, 3]);
    let times = |change: fn(&mut Model)| {
        let mut cluster = cluster(PolicyKind::RoundRobin, 1);
        change(&mut cluster.model);
        let report = play(&trace, &cluster);
        (
            report.ttft_computing_ms.unwrap() * 2.0,
            report.ttft_p99_ms.unwrap().round(),
            report.decode_peak_kv_tokens.unwrap(),
        )
    };
    let is_near = |seen: (f64, f64, u64), right: (f64, f64, u64)| {
        assert!(
            (seen.0 - right.0).abs() < 0.01 && (seen.1, seen.2) == (right.1, right.2),
            "{seen:?}"
        )
    };
    is_near(times(|_| {}), (305.0, 212.0, 2661));
    is_near(times(|model| model.decode_cache_tokens = None), (303.0, 212.0, 2661));
    is_near(times(|model| model.kv_tokens = Some(2000)), (305.0, 915.0, 1537));
    // Their mean contexts are 512 and 1,280 tokens, so they cost 1.5 and 2.25 times as much.
    is_near(times(|model| model.attention_tokens = Some(1024)), (530.0, 312.0, 2661));
}

#[test]
fn a_regular_worker_slows_its_streams_for_a_prompt_and_chunks_delay_that_prompt() {
    // The second prompt takes 400 ms, and comes while the first answer takes 100 steps of 10 ms.
    let trace = line(0, 101, &[1]) + &line(300, 1, &[2, 3, 4, 5]);
    let mut cluster = Cluster {
        shape: Shape { regular: 1, ..Shape::default() },
        ..cluster(PolicyKind::RoundRobin, 0)
    };
    let mut times = |chunk_tokens| {
        cluster.model.chunk_tokens = chunk_tokens;
        let report = play(&trace, &cluster);
        [report.ttft_p99_ms, report.tpot_p99_ms].map(|time| time.unwrap().round())
    };
    assert_eq!([times(None), times(Some(128))], [[410.0, 14.0], [560.0, 14.0]]);
}

#[test]
fn capacity_and_the_smallest_cluster_are_those_of_a_steady_stream() {
    // Ten requests a second, each of which takes a prefill 300 ms.
    let trace = String::from_iter((0..400).map(|index| line(100 * index, 2, &[index, 1, 2])));
    let trace = parse(&trace).unwrap();
    let simulator = Simulator::new(&trace).unwrap();
    let mut cluster = cluster(PolicyKind::RoundRobin, 6);
    cluster.scheduler.routing.regular = PolicyKind::RoundRobin;
    cluster.targets = Targets { ttft: millis(400), tpot: millis(50) };
    let report = simulator.run_at_capacity(&cluster);
    assert!(
        (1.96..2.04).contains(&report.capacity_load.unwrap())
            && report.prefill_utilisation > Some(0.95),
        "{report:?}"
    );
    assert_eq!(
        simulator.smallest_shapes(&cluster),
        [Shape { prefill: 3, decode: 1, regular: 0 }, Shape { regular: 4, ..Shape::default() }]
    );

    let overloaded = simulator.run(&Cluster { load: 3.0, ..cluster.clone() });
    assert!(
        report.overloaded == Some(false)
            && overloaded.overloaded == Some(true)
            && overloaded.goodput < Some(0.1)
    );
    assert!(overloaded.ttft_queueing_ms > Some(3000.0));
    cluster.targets.ttft = millis(200);
    assert_eq!(
        (
            simulator.run_at_capacity(&cluster).capacity_load,
            simulator.smallest_shapes(&cluster).len()
        ),
        (Some(0.0), 0)
    );
}

#[test]
fn decode_takes_prompts_from_a_late_prefill_without_slowing_a_stream_past_its_target() {
    let trace = conversations();
    let mut cluster = cluster(PolicyKind::CacheAware, 2);
    cluster.shape.decode = 16;
    cluster.targets = Targets { ttft: millis(1000), tpot: millis(12) };
    let without = play(&trace, &cluster);
    cluster.scheduler.routing.targets = cluster.targets;
    let with = play(&trace, &cluster);
    assert!(
        with.goodput.unwrap() > without.goodput.unwrap() + 0.1 && with.tpot_p99_ms <= Some(12.0),
        "{with:?} {without:?}"
    );
}

#[test]
fn a_curve_is_fitted_and_one_that_bends_down_becomes_a_line() {
    let points = |of: fn(f64) -> f64| [512.0, 1024.0, 2048.0, 4096.0, 8192.0].map(|x| (x, of(x)));
    let fitted = fit::curve(&points(|x| 0.02 + 1e-4 * x + 3e-9 * x * x));
    assert!(
        std::iter::zip(fitted, [0.02, 1e-4, 3e-9])
            .all(|(seen, right)| (seen / right - 1.0).abs() < 1e-6),
        "{fitted:?}"
    );
    assert!(fit::curve(&points(f64::sqrt))[2] == 0.0);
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
fn cache_aware_nears_one_cache_and_stays_balanced_alone_and_as_eight_replicas() {
    let trace = parse(&conversations()).unwrap();
    let simulator = Simulator::new(&trace).unwrap();
    let share = |policy, replicas| {
        let report = simulator.run(&Cluster { replicas, ..cluster(policy, 8) });
        // Each replica has to learn by itself that the system prompts are shared.
        let imbalance_max = if replicas == 1 { 1.25 } else { 1.6 };
        assert!(
            report.imbalance.unwrap() <= imbalance_max && report.requests == trace.requests(),
            "{report:?}"
        );
        report.prefix_hit_rate.unwrap() / report.ideal_hit_rate
    };
    assert!(share(PolicyKind::RoundRobin, 1) < 0.7);
    for policy in [PolicyKind::CacheAware, PolicyKind::KvAware] {
        let shares = [share(policy, 1), share(policy, 8)];
        assert!(shares[0] >= 0.9 && shares[1] >= 0.95 * shares[0], "{policy:?}: {shares:?}");
    }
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
    let refusal = parse(&format!("[\n{},{{}}]", lines[0].trim_end().to_owned() + "\n"));
    assert_eq!(refusal.err().unwrap().to_string(), "line 3: `timestamp` is missing");
}

#[test]
fn in_a_closed_loop_a_turn_waits_for_the_last_answer_and_the_pause() {
    // The first answer ends at 1,202 ms, and the second takes 111 ms.
    let trace = line(0, 100, &[1, 2]) + &line(300, 1, &[1, 2, 3]);
    let mut cluster =
        Cluster { is_closed_loop: true, load: 2.0, ..cluster(PolicyKind::RoundRobin, 1) };
    cluster.model.decode_cache_tokens = None;
    let report = play(&trace, &cluster);
    assert_eq!(
        (report.sessions_finished, report.session_p50_ms.map(f64::round), report.kv_moved_tokens),
        (Some(1), Some(1613.0), Some(3 * 512))
    );

    // A refused turn comes again, and its wait counts.
    cluster.scheduler.limits.decode_slots = 1;
    cluster.scheduler.limits.queue = 0;
    let report = play(&(line(0, 1, &[1]) + &line(0, 1, &[2])), &cluster);
    assert_eq!((report.refused, report.ttft_p99_ms.map(f64::round)), (0, Some(5111.0)));
}

/// Sessions of 20 turns, whose contexts of 10,000 to 30,000 tokens grow by a block in each turn.
fn agents() -> String {
    let mut rng = SmallRng::seed_from_u64(5);
    let mut text = String::new();
    let mut ids = 0..;
    for session in 0..40 {
        let mut time = session * 15_000;
        let mut blocks = Vec::from_iter(ids.by_ref().take(rng.random_range(20..60)));
        for _ in 0..20 {
            blocks.extend(ids.next());
            text += &line(time, 200, &blocks);
            time += rng.random_range(5000..15_000);
        }
    }
    text
}

#[test]
fn agents_keep_decodes_cache_and_overload_costs_few_good_answers() {
    let trace = parse(&agents()).unwrap();
    let simulator = Simulator::new(&trace).unwrap();
    let mut cluster = Cluster { replicas: 3, ..cluster(PolicyKind::CacheAware, 6) };
    cluster.shape.decode = 6;
    cluster.model.decode_cache_tokens = Some(200_000);
    cluster.model.step_time_per_million = Duration::from_millis(400);
    cluster.targets = Targets { ttft: millis(8000), tpot: millis(80) };
    let mut by_load = cluster.clone();
    by_load.scheduler.routing.decode = PolicyKind::LeastLoad;
    let [kept, spread] = [&cluster, &by_load].map(|it| simulator.run(it).kv_moved_tokens.unwrap());
    assert!(2 * kept < spread, "{kept} {spread}");

    let good_answers = |cluster: &Cluster, load| {
        simulator.run(&Cluster { load, ..cluster.clone() }).good_answers_per_s.unwrap()
    };
    let capacity = simulator.run_at_capacity(&cluster);
    let [load, best] = [capacity.load, capacity.good_answers_per_s.unwrap()];
    assert!(good_answers(&cluster, 3.0 * load) < best / 2.0);
    cluster.scheduler.routing.targets = cluster.targets;
    let admitted = [2.0, 3.0].map(|times| good_answers(&cluster, times * load));
    assert!(admitted[0] >= best && admitted[1] >= 0.8 * best, "{admitted:?} {best}");
}

#[tokio::test]
async fn modelled_workers_render_ids_that_agree_as_far_as_the_prompts_do() {
    use kvgate_http::{Client, collect};

    let model = cluster(PolicyKind::CacheAware, 1).model;
    let modelled = |first_port| workers::Modelled {
        first_port,
        prefills: 1,
        decodes: 0,
        model,
        block_tokens: 512,
        speed: 1.0,
    };
    let start = |port| Some((port, workers::Workers::start(&modelled(port)).ok()?));
    let (port, _workers) = (20_000..28_000).find_map(start).unwrap();
    let client = Client::new(format!("127.0.0.1:{port}").parse().unwrap(), Duration::from_secs(30));

    let mut rendered = Vec::new();
    for request in parse(&(line(0, 1, &[1, 2]) + &line(1, 1, &[1, 3]))).unwrap().requests {
        let post = http::Request::post("/v1/chat/completions/render");
        let reply = client.send(post.body(request.body("m").into()).unwrap()).await.unwrap();
        let reply = collect(reply.into_body(), 1 << 20).await.unwrap();
        let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap();
        rendered.push(reply["token_ids"].as_array().unwrap().clone());
    }
    let agreeing = std::iter::zip(&rendered[0], &rendered[1]).take_while(|(a, b)| a == b).count();
    assert_eq!((agreeing, rendered[0].len()), (32, 64));
}
