//! Workers that freeze, are slow, or answer only in part.

use super::*;

const QUICK_CHECKS: &str = "--health-check-interval-secs 50ms --health-check-timeout-secs 400ms";

fn freeze(mock: &Mock) {
    mock.always(|_| Act::Hang);
    mock.on_page(|_| Act::Hang);
}

#[tokio::test]
async fn the_requests_of_a_frozen_decode_move_or_fail_once_it_is_down() {
    for (dialect, shimmed) in [("nixl", false), ("nixl", true), ("sglang", false)] {
        let rig = Rig::start(dialect, [1, 2], shimmed, QUICK_CHECKS).await;
        let frozen = &rig.decode[0];
        let (begun, _chunks) = open_stream(&rig.gateway, frozen).await;
        frozen.always(|_| Act::Hang);
        let requests = [ask("p"), ask("p"), ask_stream("p"), ask_stream("p")];
        let (replies, ()) =
            tokio::join!(join_all(requests.map(|request| rig.gateway.complete(request))), async {
                until(3, async || frozen.open()).await;
                freeze(frozen);
            });
        assert!(replies.iter().all(|reply| reply.text() == answer_to("p")));
        assert_eq!(begun.rest().await.error(), "200 worker_down decode");
        assert_eq!(rig.gateway.get("/workers").await.json()["workers"][1]["state"], "down");
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn the_requests_of_a_frozen_prefill_move_in_either_leg() {
    let rig = Rig::start("nixl", [2, 1], false, QUICK_CHECKS).await;
    let frozen = &rig.prefill[0];
    // This decode leg waits for blocks that never come.
    rig.decode[0].once(Act::Hang);
    tokio::join!(rig.assert_serves("handed off"), async {
        until(1, async || rig.decode[0].open()).await;
        frozen.always(|_| Act::Hang);
        tokio::join!(rig.assert_serves("a"), rig.assert_serves("b"), async {
            until(1, async || frozen.open()).await;
            freeze(frozen);
        });
    });
    assert_eq!(rig.gateway.metric("kvgate_retries_total", "worker_down").await, 2);
}

#[tokio::test]
async fn a_worker_that_shuts_down_in_order_keeps_its_open_requests() {
    let rig = Rig::new(QUICK_CHECKS).await;
    let meanwhile = async {
        rig.decode[0].on_page(|_| Act::status(503));
        until(503, async || rig.gateway.get("/readiness").await.status).await;
        rig.decode[0].shut().await;
    };
    rig.decode[0].hold(Act::Usual, rig.assert_serves("p"), meanwhile).await;
}

#[tokio::test]
async fn a_worker_that_serves_stays_in_use_though_its_checks_hang() {
    let rig = Rig::new(QUICK_CHECKS).await;
    let decode = &rig.decode[0];
    decode.on_page(|_| Act::Hang);
    let checks = decode.asked_for("/health");
    while decode.asked_for("/health") < checks + 3 {
        rig.assert_serves("p").await;
    }
}

#[tokio::test]
async fn a_late_answer_to_a_check_counts_even_if_it_is_the_first() {
    let fabric = Fabric::new("nixl");
    let mock = |role| vec![Mock::start(&fabric, role, "smol")];
    let decode = mock("decode");
    let gate = Gate::new();
    let held = gate.clone();
    decode[0].on_page(move |_| Act::After(held.clone()));
    let rig = Rig::of(
        Arc::clone(&fabric),
        mock("prefill"),
        decode,
        false,
        "--health-check-timeout-secs 2s",
    )
    .await;
    assert_eq!(rig.gateway.get("/readiness").await.status, 503);
    gate.cancel();
    until(200, async || rig.gateway.get("/readiness").await.status).await;
    assert_eq!(rig.decode[0].asked_for("/health"), 1);
}

#[tokio::test]
async fn a_worker_whose_models_are_unknown_gets_no_other_models_request() {
    for failing in [[true, true], [false, true], [true, false]] {
        let fabric = Fabric::new("sglang");
        let mocks = |role| Vec::from(["a", "b"].map(|model| Mock::start(&fabric, role, model)));
        let [prefill, decode] = ["prefill", "decode"].map(mocks);
        for (mock, _) in
            [&prefill[1], &decode[1]].into_iter().zip(failing).filter(|&(_, fails)| fails)
        {
            mock.on_one_page("/v1/models", || Act::status(500));
        }
        let rig = Rig::of(Arc::clone(&fabric), prefill, decode, false, NO_CHECKS).await;
        let status =
            async |model| rig.gateway.complete(json!({"model": model, "prompt": "p"})).await.status;
        for _ in 0..4 {
            assert_eq!((status("a").await, status("b").await), (200, 503));
        }
        let pool_b = [&rig.prefill[1], &rig.decode[1]];
        assert!(pool_b.iter().all(|mock| mock.seen().is_empty()));
        pool_b.iter().for_each(|mock| mock.on_page(|_| Act::Usual));
        until(200, async || status("b").await).await;
        assert_eq!([&rig.prefill[0], &rig.decode[0]].map(|mock| mock.seen().len()), [4, 4]);
    }
}

#[tokio::test]
async fn a_new_adapter_is_served_within_two_checks() {
    let fabric = Fabric::new("nixl");
    let mocks = |role| Vec::from(["a", "b"].map(|model| Mock::start(&fabric, role, model)));
    let rig =
        Rig::of(Arc::clone(&fabric), mocks("prefill"), mocks("decode"), false, QUICK_CHECKS).await;
    for mock in [&rig.prefill[1], &rig.decode[1]] {
        mock.load_adapter("sql");
        let checks = mock.asked_for("/health");
        until(true, async || mock.asked_for("/health") >= checks + 2).await;
    }
    assert_eq!(rig.gateway.complete(json!({"model": "sql", "prompt": "p"})).await.status, 200);
    assert!(rig.gateway.get("/v1/models").await.body.contains("sql"));
}

#[tokio::test]
async fn the_list_of_models_does_not_depend_on_one_worker() {
    let rig =
        Rig::start("nixl", [1, 2], false, "--health-check-interval-secs 1h --connect-timeout 1h")
            .await;
    for sickness in [|| Act::Hang, || Act::status(500)] {
        rig.decode[0].on_page(move |_| sickness());
        for _ in 0..4 {
            assert_eq!(rig.gateway.get("/v1/models").await.json()["data"][0]["id"], "smol");
        }
    }
}
