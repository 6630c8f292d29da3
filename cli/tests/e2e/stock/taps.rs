//! Engines that have the tap. The taps are real, and the mocks call them as the Python adapters do.

use std::net::Ipv4Addr;

use kvtransfer::{
    Address, Ledger, TransportKind,
    tap::{Share, Tap},
};

use super::*;

fn tap() -> (Tap, Address) {
    let tap = Tap::new(&Ledger::new(0)).unwrap();
    let address = tap.listen(Ipv4Addr::LOCALHOST.into()).unwrap();
    (tap, address)
}

/// A transfer of 100 bytes. Its record goes to `keeper`.
fn transfer(request: &str, keeper: &Address) {
    let agent = kvtransfer::tap::Agent::new(&tap().0, TransportKind::Nixl, "tcp");
    let mut transfer = agent.transfer("peer", "a.py:1", None, &[]);
    transfer.begin(Some(request.into()), Some(keeper.clone()));
    transfer.end(true, &[Share { request: Some(request.into()), bytes: 100, pieces: 1 }]);
}

async fn until_bytes(rig: &Rig, bytes: u64) {
    until(bytes, async || rig.gateway.metric("kvgate_transfer_bytes_total", "").await).await;
}

/// Prefill's hand-offs name a tap at each of two ranks.
fn tap_prefill(rig: &Rig, addresses: [Address; 2]) {
    rig.prefill[0].always(move |seen| {
        let request = seen.header("x-request-id");
        let taps = json!({"request": request, "addresses": addresses, "confirms": true});
        let params = json!({"do_remote_prefill": true, "remote_engine_id": "p", "kv_taps": taps});
        Act::Reply(200, json!({"kv_transfer_params": params}).to_string())
    });
}

#[tokio::test]
async fn late_reads_are_left_to_the_taps_only_while_decode_leaves_records() {
    let rig = Rig::new(&format!("{NO_CHECKS} --engine-load-interval 0")).await;
    let [(_first, read_from), (_second, unused)] = [tap(), tap()];
    tap_prefill(&rig, [read_from.clone(), unused]);
    let answer = || Act::Reply(200, json!({"choices": [{"text": "a"}]}).to_string());
    // Returns whether a decode without the tap would act on the hand-off, and whether the leg had
    // the salt that guards against late reads.
    let ask_once = async |count| {
        assert_eq!(rig.gateway.complete(ask("p")).await.status, 200);
        until(count, async || rig.gateway.metric("kvgate_requests_total", "").await).await;
        let body = rig.decode[0].last().json;
        let params = &body["kv_transfer_params"];
        assert_ne!(
            params["do_remote_prefill"] == true,
            params["do_confirmed_remote_prefill"] == true
        );
        (params["do_remote_prefill"] == true, body["cache_salt"].is_string())
    };
    rig.decode[0].always(move |seen| {
        transfer(seen.header("x-request-id"), &read_from);
        answer()
    });
    assert_eq!([ask_once(1).await, ask_once(2).await], [(true, true), (false, false)]);
    until_bytes(&rig, 200).await;
    rig.decode[0].always(move |_| answer());
    assert_eq!([ask_once(3).await, ask_once(4).await], [(false, false), (true, true)]);
}

#[tokio::test]
async fn a_client_that_leaves_before_its_first_token_still_has_its_record() {
    let rig = Rig::new(NO_CHECKS).await;
    let [(_first, read_from), (_second, unused)] = [tap(), tap()];
    tap_prefill(&rig, [read_from.clone(), unused]);
    rig.decode[0].always(move |seen| {
        transfer(seen.header("x-request-id"), &read_from);
        Act::Hang
    });
    tokio::select! {
        _ = rig.gateway.complete(ask("p")) => panic!("decode never answers"),
        () = until(1, async || rig.decode[0].open()) => {}
    }
    until_bytes(&rig, 100).await;
}

#[tokio::test]
async fn the_records_of_writes_come_from_the_tap_that_the_bootstrap_server_names() {
    for (dialect, name) in
        [("mooncake", "/kv_transfer_params/transfer_id"), ("sglang", "/bootstrap_room")]
    {
        let rig = Rig::start(dialect, [1, 1], false, "--health-check-interval-secs 20ms").await;
        let (_collector, address) = tap();
        let page = json!({"address": address}).to_string();
        rig.prefill[0].on_one_page("/kvtransfer/tap", move || Act::Reply(200, page.clone()));
        let checks = || rig.prefill[0].asked_for("/kvtransfer/tap");
        let before = checks();
        until(true, async || checks() > before + 1).await;
        rig.decode[0].always(move |seen| {
            let request = seen.json.pointer(name).unwrap().to_string();
            transfer(request.trim_matches('"'), &address);
            Act::Usual
        });
        assert_eq!(rig.gateway.complete(ask("p")).await.status, 200);
        until_bytes(&rig, 100).await;
    }
}
