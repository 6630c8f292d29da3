//! `kvgate chaos`: a short campaign passes, and one that deserves to fail does.

use serde_json::Value;

use crate::support::{json, kvgate};

/// The report, and the complaint if it failed. `plan` is a name, or the text of a file.
async fn chaos(plan: &str, flags: &str) -> (Value, Option<String>) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a plan.toml");
    std::fs::write(&file, plan).unwrap();
    let mut command = kvgate(&format!("chaos --json --seed 1 {flags} --faults"));
    command.arg(if plan.contains('=') { file.as_os_str() } else { plan.as_ref() });
    let output = command.env("TMPDIR", folder.path()).output().await.unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!output.stdout.is_empty(), "{complaint}");
    (
        json(&String::from_utf8_lossy(&output.stdout)),
        (!output.status.success()).then_some(complaint),
    )
}

/// Every phase must have had its fault, and the cluster must have answered in it.
async fn passes(plan: &str, flags: &str) {
    let (report, complaint) = chaos(plan, flags).await;
    assert_eq!(complaint, None, "{report:#}");
    assert_eq!((&report["wrong_answers"], &report["leaked"]), (&0.into(), &0.into()));
    let phases = report["phases"].as_array().unwrap();
    assert_eq!(phases.last().unwrap()["fault"], "all together");
    let has = |phase: &Value, key| phase[key].as_u64().unwrap() > 0;
    assert!(
        phases.iter().all(|it| has(it, "faults_injected") && has(it, "answered")),
        "{report:#}"
    );
}

#[tokio::test]
async fn every_fault_of_the_transport_on_quic() {
    passes("transport", "--transport quic --requests 1600 --users 8").await;
}

#[tokio::test]
async fn every_fault_of_a_process_on_quic() {
    passes("processes", "--transport quic --requests 200 --users 2").await;
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn everything_on_ucx() {
    passes("everything", "--transport ucx --requests 3000 --users 4").await;
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_a_failing_fabric_on_verbs() {
    let flags = "--transport verbs --rdma-device rxe0,rxe1 --requests 120 --users 2 --patience 2s";
    passes("fabric", flags).await;
}

#[tokio::test]
async fn a_flipped_bit_is_a_wrong_answer_once_checksums_are_off() {
    let plan = "version = 1\n[[fault]]\nkind = 'flip_bit'\nevery = 2";
    let flags = "--transport quic --requests 60 --users 2 --verify";
    let (report, complaint) = chaos(plan, &format!("{flags} lease")).await;
    assert!(complaint.unwrap().contains("wrong answers"));
    assert!(report["wrong_answers"].as_u64().unwrap() > 0 && report["leaked"] == 0, "{report:#}");
    assert_eq!(chaos(plan, &format!("{flags} checksum")).await.1, None);
}

#[tokio::test]
async fn a_leaked_region_is_a_leak() {
    let (report, complaint) = chaos("leak", "--transport quic --requests 80 --users 2").await;
    assert!(complaint.unwrap().contains("leaks"));
    assert!(report["leaked"] == report["faults_injected"] && report["leaked"] != 0, "{report:#}");
    let leaks = report["phases"][0]["leaks"].as_object().unwrap();
    assert!(leaks.keys().all(|what| what.starts_with("regions of decode-")), "{leaks:?}");
}
