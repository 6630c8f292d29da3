//! The gateway before mocks of stock vLLM and SGLang.

mod clients;
mod configuration;
mod deployments;
mod dialects;
mod discovery;
mod explaining;
mod failure;
mod fidelity;
mod first_token;
mod fleets;
mod forgetting;
mod formats;
mod idle;
mod isolation;
mod kv_events;
mod late_reads;
mod limits;
mod links;
mod mock;
mod models;
mod order;
mod policies;
mod queue;
mod resuming;
mod revisions;
mod routing;
mod sglang;
mod sickness;
mod silence;
mod slow_clients;
mod taps;
mod tenants;
mod vllm;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use kvgate_benches::mock::{Act, DONE, Engine, Fabric, Gate, answer_to, event};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use self::mock::Mock;
use crate::support::{self, Process, until, until_within};

const NO_CHECKS: &str = "--health-check-interval-secs 1h";

struct Rig {
    gateway: Process,
    prefill: Vec<Mock>,
    decode: Vec<Mock>,
    fabric: Arc<Fabric>,
    shims: Vec<Process>,
}

impl Rig {
    /// One worker of each role, on NIXL.
    async fn new(flags: &str) -> Self {
        Self::start("nixl", [1, 1], false, flags).await
    }

    async fn start(
        dialect: &'static str,
        [prefills, decodes]: [usize; 2],
        shimmed: bool,
        flags: &str,
    ) -> Self {
        let fabric = Fabric::new(dialect);
        let prefill = (0..prefills).map(|_| Mock::start(&fabric, "prefill", "smol")).collect();
        let decode = (0..decodes).map(|_| Mock::start(&fabric, "decode", "smol")).collect();
        Self::of(fabric, prefill, decode, shimmed, flags).await
    }

    async fn of(
        fabric: Arc<Fabric>,
        prefill: Vec<Mock>,
        decode: Vec<Mock>,
        shimmed: bool,
        flags: &str,
    ) -> Self {
        let mut shims = Vec::new();
        let mut decode_urls = Vec::new();
        for mock in &decode {
            let shim = format!(
                "shim --port 0 --transport quic --engine {} --pid {}",
                mock.url(),
                std::process::id()
            );
            shims.extend(if shimmed { Some(Process::start(&shim).await) } else { None });
            decode_urls.push(shims.last().map_or_else(|| mock.url(), |shim| shim.url()));
        }
        // A mock is its own bootstrap server.
        let prefill_urls: Vec<_> =
            prefill.iter().map(|mock| format!("{} {}", mock.url(), mock.port())).collect();
        // Most tests count on whose turn it is.
        let policy = if flags.contains("policy") { "" } else { "--policy round_robin" };
        let flags = format!("--kv-connector {} {policy} {flags}", fabric.dialect);
        let gateway = Process::gateway(&prefill_urls, &decode_urls, &flags).await;
        Self { gateway, prefill, decode, fabric, shims }
    }

    /// Waits until no blocks are held, no worker is busy, and the gateway counts nothing.
    async fn until_idle(&self) {
        let held = async || {
            let workers = self.gateway.workers().await;
            let counted = workers.iter().flat_map(|worker| [&worker["load"], &worker["leases"]]);
            let counted: u64 = counted.map(|count| count.as_u64().unwrap()).sum();
            let busy: usize = self.prefill.iter().chain(&self.decode).map(Mock::open).sum();
            (
                self.fabric.held(),
                busy,
                counted,
                self.gateway.metric("kvgate_requests_open", "").await,
            )
        };
        // A mock's lease never runs out by itself.
        until_within(Duration::from_secs(20), (0, 0, 0, 0), held).await;
        assert_eq!(self.fabric.casualties(), [""; 0]);
    }

    /// Sends a request, and drops it once `moment` has come.
    async fn abandon(&self, request: Value, moment: impl Future<Output = ()>) {
        tokio::select! {
            reply = self.gateway.complete(request) => panic!("it was answered: {reply:?}"),
            () = moment => {}
        }
    }

    /// Asserts that a request gets the right answer, from transferred KV.
    async fn assert_serves(&self, prompt: &str) {
        let reply = self.gateway.complete(ask(prompt)).await;
        assert_eq!(reply.text(), answer_to(prompt));
        assert_eq!(reply.json()["system_fingerprint"], "transferred");
    }
}

/// A stream that has had its first token, "a", and the sender of the rest.
async fn open_stream(gateway: &Process, decode: &Mock) -> (support::Stream, mpsc::Sender<String>) {
    let chunks = decode.stream(event("a"));
    (gateway.open("/v1/completions", ask_stream("p")).await, chunks)
}

fn ask(prompt: &str) -> Value {
    json!({"model": "smol", "prompt": prompt, "max_tokens": 8})
}

fn ask_stream(prompt: &str) -> Value {
    json!({"model": "smol", "prompt": prompt, "max_tokens": 8, "stream": true})
}
