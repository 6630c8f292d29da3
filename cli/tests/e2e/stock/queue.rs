//! One queue, whether the slots are the gateway's or a shim's.

use futures_util::{StreamExt, stream::FuturesUnordered};
use rustix::process::Signal;

use super::*;

async fn shim(decode: &Mock, transport: &str, slots: usize) -> Process {
    let engine = format!("--engine {} --pid {}", decode.url(), std::process::id());
    Process::start(&format!("shim --port 0 --transport {transport} --slots {slots} {engine}")).await
}

fn pair() -> (Mock, Mock) {
    let fabric = Fabric::new("nixl");
    (Mock::start(&fabric, "prefill", "smol"), Mock::start(&fabric, "decode", "smol"))
}

async fn queued(gateway: &Process) -> u64 {
    gateway.metric("kvgate_requests_queued", "").await
}

#[tokio::test]
async fn a_small_shim_that_is_full_turns_nobody_away_while_a_large_one_has_room() {
    let fabric = Fabric::new("nixl");
    let prefill = Mock::start(&fabric, "prefill", "smol");
    let small = Mock::start(&fabric, "decode", "smol");
    let large = Mock::start(&fabric, "decode", "smol");
    let shims = [shim(&small, "quic", 1).await, shim(&large, "quic", 16).await];
    let urls = [shims[0].url(), shims[1].url()];
    let gateway = Process::gateway(&[prefill.url()], &urls, "--queue-timeout-secs 2").await;
    let gate = Gate::new();
    for decode in [&small, &large] {
        let gate = gate.clone();
        decode.always(move |_| Act::After(gate.clone()));
    }
    let mut replies: FuturesUnordered<_> =
        (0..8).map(|_| gateway.complete(ask_stream("p"))).collect();
    tokio::select! {
        reply = replies.next() => panic!("{reply:?}"),
        () = until((1, 7), async || (small.open(), large.open())) => gate.cancel(),
    }
    while let Some(reply) = replies.next().await {
        assert_eq!(reply.text(), answer_to("p"));
    }
}

#[tokio::test]
async fn requests_for_one_slot_are_counted_and_served_in_order() {
    for limit in ["the gateway's", "a shim's", "a shim's, which another replica holds"] {
        let (prefill, decode) = pair();
        let shim = shim(&decode, "quic", 1).await;
        let (url, flags) = match limit {
            "the gateway's" => (decode.url(), "--decode-slots 1"),
            _ => (shim.url(), ""),
        };
        let prefills = [prefill.url()];
        let decodes = [url];
        let gateway = Process::gateway(&prefills, &decodes, flags).await;
        let replica = Process::gateway(&prefills, &decodes, flags).await;
        let holder =
            open_stream(if limit.contains("replica") { &replica } else { &gateway }, &decode).await;

        let mut replies = Vec::new();
        for number in 0..30 {
            let client = (*gateway).clone();
            replies
                .push(tokio::spawn(async move { client.complete(ask(&number.to_string())).await }));
            until(number + 1, async || queued(&gateway).await).await;
        }
        drop(holder);
        assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 200));
        let served = decode.seen().into_iter().skip(1).map(|seen| seen.json["prompt"].clone());
        let expected = (0..30).map(|number| json!(number.to_string()));
        assert_eq!(Vec::from_iter(served), Vec::from_iter(expected), "{limit}");
    }
}

async fn a_gateway_that_dies_while_it_waits_takes_no_slot_along(transport: &str) {
    let (prefill, decode) = pair();
    let shim = shim(&decode, transport, 1).await;
    let survivor = Process::gateway(&[prefill.url()], &[shim.url()], "").await;
    let mut doomed = Process::gateway(&[prefill.url()], &[shim.url()], "").await;
    let holder = open_stream(&survivor, &decode).await;
    // The hard case is a slot that comes free just after the shim has seen a waiting gateway go. The
    // shim shows no sign of either, and the outcome must be the same however long the pauses are.
    let pause = || tokio::time::sleep(Duration::from_millis(50));
    let waiting = async || queued(&doomed).await + doomed.metric("kvgate_requests_open", "").await;
    tokio::select! {
        replies = join_all((0..4).map(|_| doomed.complete(ask("p")))) => panic!("{replies:?}"),
        () = async {
            until(4, waiting).await;
            pause().await;
            doomed.signal(Signal::KILL);
        } => {}
    }
    doomed.child.wait().await.unwrap();
    pause().await;
    drop(holder);
    assert_eq!(survivor.complete(ask("p")).await.text(), answer_to("p"));
    until(0, async || shim.metric("kvgate_shim_slots_in_use", "").await).await;
}

async fn a_shim_that_wakes_grants_no_slot_that_was_given_up(transport: &str) {
    let (prefill, decode) = pair();
    let shim = shim(&decode, transport, 8).await;
    let flags = "--transport-timeout 1s --disable-retries --health-check-interval-secs 1h";
    let gateway = Process::gateway(&[prefill.url()], &[shim.url()], flags).await;
    until(200, async || gateway.get("/readiness").await.status).await;
    shim.signal(Signal::STOP);
    let replies = join_all((0..8).map(|_| gateway.complete(ask("p")))).await;
    assert!(replies.iter().all(|reply| reply.error() == "502 shim_failed decode"));
    shim.signal(Signal::CONT);
    // The shim has read all that came before this request.
    until(200, async || gateway.complete(ask("p")).await.status).await;
    until(0, async || shim.metric("kvgate_shim_slots_in_use", "").await).await;
}

crate::builtin::on_each_transport!(
    a_gateway_that_dies_while_it_waits_takes_no_slot_along,
    a_shim_that_wakes_grants_no_slot_that_was_given_up,
);
