//! Clusters of the built-in engine, on `kvtransfer`.

mod engine;
mod faults;
mod model;
mod rdma_vm;
mod resume;
mod traces;
mod transfers;
mod ucx_versions;

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{Process, Server, until, until_within};

/// Longer than any test, so that a lease that ends was released and did not expire.
const NO_EXPIRY: &str = "--kv-lease 1h";

/// Runs a case, which takes a transport's name, on each transport.
macro_rules! on_each_transport {
    ($($case:ident),* $(,)?) => {
        mod quic {
            $(#[tokio::test]
            async fn $case() {
                super::$case("quic").await;
            })*
        }
        mod tcp {
            $(#[tokio::test]
            async fn $case() {
                super::$case("tcp").await;
            })*
        }
        mod ucx {
            $(#[tokio::test]
            #[ignore = "needs UCX"]
            async fn $case() {
                super::$case("ucx").await;
            })*
        }
    };
}
pub(crate) use on_each_transport;

async fn engine(role: &str, transport: &str, flags: &str) -> Process {
    Process::start(&format!("engine --port 0 --role {role} --transport {transport} {flags}")).await
}

async fn shim(engine: &Process, transport: &str, flags: &str) -> Process {
    let url = engine.url();
    let pid = engine.pid();
    Process::start(&format!(
        "shim --port 0 --engine {url} --pid {pid} --transport {transport} {flags}"
    ))
    .await
}

struct Cluster {
    gateway: Process,
    shims: Vec<Process>,
    prefill: Vec<Process>,
    decode: Vec<Process>,
}

impl Cluster {
    /// `size` engines of each role, with these flags for prefill, decode, the shims and the gateway.
    async fn start(transport: &str, size: usize, flags: [&str; 4]) -> Self {
        let engines =
            |role, flags| join_all((0..size).map(move |_| engine(role, transport, flags)));
        let (prefill, decode) =
            tokio::join!(engines("prefill", flags[0]), engines("decode", flags[1]));
        let shims = join_all(decode.iter().map(|engine| shim(engine, transport, flags[2]))).await;
        let urls = |processes: &[Process]| {
            processes.iter().map(|process| process.url()).collect::<Vec<_>>()
        };
        let gateway_flags = format!("--kv-connector kvtransfer --policy round_robin {}", flags[3]);
        let gateway = Process::gateway(&urls(&prefill), &urls(&shims), &gateway_flags).await;
        // In the VM, a shim's link can take longer to connect than one health check may.
        until(200, async || gateway.get("/readiness").await.status).await;
        Self { gateway, shims, prefill, decode }
    }

    /// Waits until no engine, shim or gateway holds anything.
    async fn until_idle(&self) {
        let held = async || {
            let mut held = Vec::new();
            for engine in self.prefill.iter().chain(&self.decode) {
                held.extend([
                    ledger_value(engine, "leases_open").await,
                    ledger_value(engine, "blocks_in_use").await,
                ]);
            }
            for shim in &self.shims {
                held.push(shim.metric("kvgate_shim_slots_in_use", "").await);
            }
            for gauge in [
                "kvgate_worker_load",
                "kvgate_worker_leases",
                "kvgate_requests_open",
                "kvgate_buffered_bytes",
            ] {
                held.push(self.gateway.metric(gauge, "").await);
            }
            held
        };
        // Less than a shim keeps an offer that nobody uses.
        until_within(Duration::from_secs(20), vec![0; held().await.len()], held).await;
    }
}

async fn ledger_value(engine: &Server, name: &str) -> u64 {
    engine.get("/ledger").await.json()[name].as_u64().unwrap()
}

fn greedy(prompt: impl Into<Value>, max_tokens: u64) -> Value {
    json!({"prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0})
}

fn with(mut request: Value, members: Value) -> Value {
    request.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    request
}

/// Prompts of one token, of exactly one block, and of many, in a vocabulary of any model.
fn prompts_of_each_size() -> [Vec<u64>; 3] {
    [1, 16, 100].map(|len| (0..len).map(|at| 30 + (at * 7 + len) % 200).collect())
}
