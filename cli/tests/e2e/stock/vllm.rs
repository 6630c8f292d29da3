//! What is particular to vLLM: releases that do no harm, and its own members in requests and replies.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;

/// The client leaves when decode has fetched the blocks, and has not yet answered.
async fn leave_after_the_fetch(rig: &Rig) {
    rig.decode[0].once(Act::UsualThen(Box::new(Act::Hang)));
    let fetched = until((1, 0), async || (rig.decode[0].open(), rig.fabric.held()));
    rig.abandon(ask("p"), fetched).await;
    until(1, async || rig.gateway.metric("kvgate_releases_total", "").await).await;
    rig.until_idle().await;
}

#[tokio::test]
async fn clients_that_leave_do_not_stall_mooncakes_senders() {
    for shimmed in [false, true] {
        let rig = Rig::start("mooncake", [1, 1], shimmed, "").await;
        rig.decode[0].always(|_| Act::UsualThen(Box::new(Act::Hang)));
        let fetched = || until((20, 0), async || (rig.decode[0].open(), rig.fabric.held()));
        join_all((0..20).map(|_| rig.abandon(ask("p"), fetched()))).await;
        rig.until_idle().await;
        until(20, async || rig.gateway.metric("kvgate_releases_total", "ok").await).await;
    }
}

#[tokio::test]
async fn with_mooncake_a_request_in_decodes_queue_is_closed_only_once_it_has_its_blocks() {
    let rig = Rig::start("mooncake", [1, 1], false, "").await;
    let (decode, gate) = (&rig.decode[0], Gate::new());
    decode.once(Act::Held(gate.clone(), Box::new(Act::UsualThen(Box::new(Act::Hang)))));
    rig.abandon(ask("p"), until(1, async || decode.open())).await;
    until(true, async || decode.asked_for("/metrics") > 3).await;
    assert_eq!((decode.open(), rig.prefill[0].cleanups().len()), (1, 0));
    gate.cancel();
    rig.until_idle().await;
}

/// A link to `worker` on which the reply to a POST is on its way until the caller closes its side.
async fn link_that_holds_replies(worker: &Mock) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), worker.port());
    let url = format!("http://{}", listener.local_addr().unwrap());
    let relay = move |mut caller: TcpStream| async move {
        let mut worker = TcpStream::connect(("127.0.0.1", port)).await?;
        let (mut asked, mut replied, mut is_held) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
        loop {
            tokio::select! {
                length = caller.read(&mut asked) => match &asked[..length?] {
                    [] => return tokio::io::copy(&mut worker, &mut caller).await,
                    bytes => {
                        is_held |= bytes.starts_with(b"POST");
                        worker.write_all(bytes).await?;
                    }
                },
                length = worker.read(&mut replied), if !is_held => caller.write_all(&replied[..length?]).await?,
            }
        }
    };
    tokio::spawn(async move {
        loop {
            tokio::spawn(relay(listener.accept().await.unwrap().0));
        }
    });
    url
}

#[tokio::test]
async fn with_mooncake_a_request_that_ends_as_it_is_closed_leaves_no_block() {
    let mut rig = Rig::start("mooncake", [1, 1], false, "").await;
    let prefill = format!("{} {}", rig.prefill[0].url(), rig.prefill[0].port());
    let decode = link_that_holds_replies(&rig.decode[0]).await;
    rig.gateway = Process::gateway(&[prefill], &[decode], "--kv-connector mooncake").await;
    rig.abandon(ask("p"), until(1, async || rig.decode[0].seen().len())).await;
    until(1, async || rig.gateway.metric("kvgate_releases_total", "ok").await).await;
    assert_eq!(rig.fabric.held(), 0);
}

#[tokio::test]
async fn a_release_of_blocks_that_decode_has_read_raises_no_alarm() {
    let rig = Rig::new("--health-check-interval-secs 20ms").await;
    until(true, async || rig.prefill[0].asked_for("/metrics") > 0).await;
    leave_after_the_fetch(&rig).await;
    assert_eq!(rig.decode[0].cleanups().len(), 1);
    let scrapes = rig.prefill[0].asked_for("/metrics");
    until(true, async || rig.prefill[0].asked_for("/metrics") > scrapes + 2).await;
    assert_eq!(rig.gateway.metric("kvgate_late_reads_total", "").await, 0);
}

#[tokio::test]
async fn decodes_own_handoff_reaches_no_client_and_the_operator_is_told() {
    let rig = Rig::new("").await;
    let params = json!({"remote_host": "10.0.0.7", "remote_block_ids": [1]});
    let reply = json!({"choices": [{"index": 0, "text": "a"}], "kv_transfer_params": params});
    rig.decode[0].once(Act::answers(&reply));
    rig.decode[0].once(Act::Events(vec![format!("data: {reply}\n\n{DONE}")]));
    for request in [ask("p"), ask_stream("p")] {
        let reply = rig.gateway.complete(request).await;
        assert!(reply.text() == "a" && !reply.body.contains("10.0.0.7"), "{reply:?}");
    }
    rig.gateway.until_logged("turn bidirectional_kv_xfer off").await;
}

#[tokio::test]
async fn only_tools_that_the_engine_runs_itself_skip_prefill() {
    let rig = Rig::new("").await;
    for (kind, source) in [
        ("function", "transferred"),
        ("custom", "transferred"),
        ("namespace", "transferred"),
        ("code_interpreter", "local"),
    ] {
        let request = json!({"input": "p", "tools": [{"type": kind}]});
        let reply = rig.gateway.post("/v1/responses", request).await;
        assert_eq!(reply.json()["system_fingerprint"], source, "{kind}");
    }
}

#[tokio::test]
async fn a_request_that_the_model_cannot_serve_is_not_run_again() {
    let rig = Rig::new("").await;
    rig.decode[0].once(Act::status(501));
    assert_eq!(rig.gateway.complete(ask("p")).await.status, 501);
    assert_eq!(rig.decode[0].seen().len(), 1);
}

#[tokio::test]
async fn a_whole_reply_that_the_engine_aborted_is_run_again() {
    let rig = Rig::new("").await;
    let by_choice = json!({"choices": [{"index": 0, "text": "half", "finish_reason": "abort"}]});
    for (path, aborted) in [
        ("/v1/completions", by_choice.clone()),
        ("/v1/chat/completions", by_choice),
        ("/v1/messages", json!({"type": "message", "content": [{"text": "half"}]})),
        ("/v1/responses", json!({"status": "completed", "output": [{"text": "half"}]})),
    ] {
        let (request, abort) =
            (rig.gateway.post(path, ask("p")), async { rig.fabric.count_abort() });
        let reply = rig.decode[0].hold(Act::answers(aborted), request, abort).await;
        assert_eq!(reply.text(), answer_to("p"), "{path}");
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn requests_that_vllm_leaves_open_as_it_shuts_down_move_on() {
    let rig = Rig::start("nixl", [1, 2], false, "--health-check-interval-secs 50ms").await;
    let stopping = &rig.decode[0];
    stopping.once(Act::UsualThen(Box::new(Act::Hang)));
    tokio::join!(rig.assert_serves("p"), async {
        until(1, async || stopping.open()).await;
        stopping.shut().await;
    });
    assert_eq!(rig.gateway.metric("kvgate_retries_total", "worker_down").await, 1);
}
