//! An engine that registers a region for each transfer, and forgets it.

use std::time::Duration;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::{BINARY, mentions, report_of};
use crate::support::{Process, kvgate};

pub(super) const LEAK_BYTES: u64 = 256 << 10;
const PLAN: &str = "version = 1\n[[fault]]\nkind = 'leak_region'\nsize = '256KiB'\nlimit = 1000";

pub(super) struct LeakingCluster {
    pub(super) gateway: Process,
    pub(super) decode: Process,
    _prefill: Process,
    _plan: NamedTempFile,
}

impl LeakingCluster {
    pub(super) async fn start(transport: &str) -> Self {
        let plan = NamedTempFile::new().unwrap();
        std::fs::write(&plan, PLAN).unwrap();
        let engine = format!("engine --sim --port 0 --pool 4MiB --transport {transport}");
        let prefill = Process::start(&format!("{engine} --role prefill")).await;
        let faults = plan.path().display();
        let decode = Process::start(&format!("{engine} --role decode --faults {faults}")).await;
        let gateway =
            Process::gateway(&[prefill.url()], &[decode.url()], "--kv-connector kvtransfer").await;
        Self { gateway, decode, _prefill: prefill, _plan: plan }
    }

    /// Runs an audit under a slow and steady load.
    async fn audit(&self, mut audit: Command) -> Value {
        let load = async {
            let mut ticks = tokio::time::interval(Duration::from_millis(200));
            loop {
                ticks.tick().await;
                self.gateway.complete(json!({"prompt": "a leak", "max_tokens": 1})).await.text();
            }
        };
        tokio::select! {
            report = report_of(&mut audit) => report,
            () = load => unreachable!(),
        }
    }

    async fn assert_found_by_its_ledger(&self, duration: &str) -> Value {
        let audit = format!("audit --json --duration {duration} --pid {}", self.decode.pid());
        let report = self.audit(kvgate(&audit)).await;
        let registered = &report["registered"];
        let first = &report["registered"]["regions"][0];
        assert_eq!(
            json!([report["verdict"], first["owner"], first["length"], first["stranded"]]),
            json!(["growing", "injected-leak", LEAK_BYTES, true]),
            "{report:#}"
        );
        assert_eq!(registered["stranded_bytes"], LEAK_BYTES * first["count"].as_u64().unwrap());
        assert!(mentions(&report["advice"], "injected-leak"), "{report:#}");
        report
    }
}

#[tokio::test]
async fn a_region_that_nothing_holds_is_listed_with_its_owner() {
    LeakingCluster::start("quic").await.assert_found_by_its_ledger("8s").await;
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_a_leaked_registration_is_found_by_the_ledger_and_by_the_kernel_alone() {
    let cluster = LeakingCluster::start("verbs").await;
    let report = cluster.assert_found_by_its_ledger("20s").await;
    let pinned = |report: &Value| report["registered"]["pinned_bytes"].as_u64().unwrap();
    assert!(pinned(&report) > (4 << 20) + report["registered"]["stranded_bytes"].as_u64().unwrap());

    // From another network namespace the ledger is out of reach, so the engine looks like a stock
    // one.
    let mut audit = Command::new("unshare");
    audit.args(["--net", BINARY, "audit", "--json", "--duration", "20s", "--pid"]);
    audit.arg(cluster.decode.pid().to_string()).kill_on_drop(true);
    let stock = cluster.audit(audit).await;
    let regions = stock["registered"]["regions"].as_array().unwrap();
    let leaked = regions.iter().find(|region| region["length"] == LEAK_BYTES).unwrap();
    assert_eq!(
        json!([
            stock["verdict"],
            stock["registered"]["ledgers"],
            leaked["source"],
            leaked["owner"]
        ]),
        json!(["growing", 0, "kernel", "rxe0"]),
        "{stock:#}"
    );
    assert!(leaked["count"].as_u64() > report["registered"]["regions"][0]["count"].as_u64());
    assert!(pinned(&stock) > pinned(&report) && mentions(&stock["blind_spots"], "nsenter"));
}
