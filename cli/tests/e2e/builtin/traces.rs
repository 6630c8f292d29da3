//! Spans, as a collector gets them.

use std::sync::{Arc, Mutex};

use http::{Request, Response};
use http_body_util::BodyExt;
use kvgate_http::{Listener, full};
use tokio_util::sync::CancellationToken;

use super::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

#[tokio::test]
async fn the_spans_of_one_request_arrive_as_one_trace() {
    let listener = Listener::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let spans = Arc::new(Mutex::new(Vec::new()));
    let flags = format!("--otlp-traces-endpoint {} --trace-sample-ratio 0", listener.origin());
    let received = Arc::clone(&spans);
    tokio::spawn(listener.serve(CancellationToken::new(), move |request| {
        let received = Arc::clone(&received);
        async move {
            assert_eq!(request.uri(), "/v1/traces");
            let body: Value =
                serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
            received.lock().unwrap().extend_from_slice(
                body["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap(),
            );
            Response::new(full("{}"))
        }
    }));
    let cluster = Cluster::start("quic", 1, ["", "", "", &flags]).await;
    let request = greedy("private words, enough for a block", 4);
    cluster.gateway.complete(&request).await.text();
    let head =
        Request::post("/v1/completions").header("traceparent", format!("00-{TRACE}-{CALLER}-01"));
    cluster.gateway.send(head, request).await.rest().await.text();
    until(1, async || cluster.gateway.metric("kvgate_traces_total", "sent").await).await;

    let mut spans = spans.lock().unwrap().clone();
    let time = |span: &Value, end: &str| {
        span[format!("{end}TimeUnixNano")].as_str().unwrap().parse::<u64>().unwrap()
    };
    let root = spans.pop().unwrap();
    assert_eq!(
        [&root["name"], &root["traceId"], &root["parentSpanId"]],
        ["request", TRACE, CALLER]
    );
    spans.sort_by_key(|span| (time(span, "start"), time(span, "end")));
    let names: Vec<_> = spans.iter().map(|span| &span["name"]).collect();
    assert_eq!(names, ["queue", "slot", "prefill", "offer", "decode", "transfer"]);
    for span in &spans {
        assert_eq!((&span["traceId"], &span["parentSpanId"]), (&root["traceId"], &root["spanId"]));
        assert!(
            time(&root, "start") <= time(span, "start") && time(span, "start") < time(span, "end"),
            "{span}"
        );
        assert!(!span.to_string().contains("private"));
    }
}
