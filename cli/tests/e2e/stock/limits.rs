//! Past a limit, a quick and clear refusal.

use super::*;

#[tokio::test]
async fn requests_queue_by_count_and_by_bytes_and_then_get_429() {
    let large = "x".repeat(3000);
    for limit in ["--max-concurrent-requests 1", "--max-payload-size 4KiB --max-buffered-size 4KiB"]
    {
        let rig = Rig::new(&format!("{limit} --queue-size 1")).await;
        let gate = Gate::new();
        rig.decode[0].once(Act::After(gate.clone()));
        tokio::join!(rig.assert_serves(&large), async {
            until(1, async || rig.decode[0].open()).await;
            tokio::join!(rig.assert_serves(&large), async {
                until(1, async || rig.gateway.metric("kvgate_requests_queued", "").await).await;
                let refused = rig.gateway.complete(ask(&large)).await;
                assert_eq!(
                    (refused.error(), refused.header("retry-after")),
                    ("429 queue_full front".into(), "1")
                );
                gate.cancel();
            });
        });
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn a_stream_counts_until_its_end_and_the_queue_has_a_time_limit() {
    let rig = Rig::new("--max-concurrent-requests 1 --queue-timeout-secs 100ms").await;
    let _stream = open_stream(&rig.gateway, &rig.decode[0]).await;
    assert_eq!(rig.gateway.complete(ask("q")).await.error(), "429 queue_timeout front");
    assert_eq!(rig.gateway.metric("kvgate_buffered_bytes", "").await, 0);
}

#[tokio::test]
async fn a_client_that_leaves_the_queue_reaches_no_worker() {
    for limit in ["--max-concurrent-requests 1", "--decode-slots 1"] {
        let rig = Rig::new(limit).await;
        let gate = Gate::new();
        rig.decode[0].once(Act::After(gate.clone()));
        let waiting = async || {
            rig.gateway.metric("kvgate_requests_queued", "").await
                + rig.gateway.metric("kvgate_requests_open", "").await
        };
        tokio::join!(rig.assert_serves("first"), async {
            until(1, async || rig.decode[0].open()).await;
            rig.abandon(ask("queued"), until(2, waiting)).await;
            until(1, waiting).await;
            gate.cancel();
        });
        assert_eq!(rig.prefill[0].seen().len(), 1);
    }
}

#[tokio::test]
async fn large_deep_and_slow_requests_are_refused() {
    let rig = Rig::new("--max-payload-size 64KiB --client-timeout 500ms").await;
    let head = "POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n";
    let chunked =
        format!("{head}transfer-encoding: chunked\r\n\r\n10001\r\n{}", " ".repeat(0x10001));
    for (request, status) in [
        (format!("{head}content-length: 65537\r\n\r\n"), "413"),
        (format!("{head}content-length: 18446744073709551000\r\n\r\n"), "413"),
        (chunked, "413"),
        (format!("{head}content-length: 10\r\n\r\n{{"), "408"),
    ] {
        let reply = rig.gateway.raw(&request).await;
        assert!(
            reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.contains("\"cause\""),
            "{reply}"
        );
    }
    for unfinished in ["", head, "PRI * HTTP/2.0\r\n"] {
        assert!(!rig.gateway.raw(unfinished).await.contains("200"));
    }
    let deep = format!(r#"{{"prompt":{}{}}}"#, "[".repeat(20_000), "]".repeat(20_000));
    for body in [&*deep, "", "{", "[]"] {
        assert_eq!(rig.gateway.complete(body).await.error(), "400 invalid_json front");
    }
    assert!(rig.prefill[0].seen().is_empty());
    rig.until_idle().await;
    rig.assert_serves("p").await;
}
