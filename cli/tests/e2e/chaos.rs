//! `kvgate chaos` passes on a correct cluster, and fails on wrong answers and on leaks.

use serde_json::Value;

use crate::support::{json, kvgate};

/// Runs a campaign, and returns its report and, if it failed, its stderr. `plan` is the name of a
/// built-in plan, or the text of a plan file.
async fn chaos(plan: &str, flags: &str) -> (Value, Option<String>) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a plan.toml");
    std::fs::write(&file, plan).unwrap();
    let mut command = kvgate(&format!("chaos --json --seed 1 {flags} --faults"));
    command.arg(if plan.contains('=') { file.as_os_str() } else { plan.as_ref() });
    // A setting of the user's own gateway must not reach the campaign's.
    command.env("KVGATE_CLIENT_KEY", "sesame");
    let output = command.env("TMPDIR", folder.path()).output().await.unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!output.stdout.is_empty(), "{stderr}");
    let report = json(&String::from_utf8_lossy(&output.stdout));
    if let Some(logs) = report["logs"].as_str() {
        print_gateways_troubles(logs);
    }
    (report, (!output.status.success()).then_some(stderr))
}

/// The report does not say why a request failed, and the logs are deleted with the test's folder.
fn print_gateways_troubles(logs: &str) {
    let mut files = std::fs::read_dir(logs).unwrap().flatten();
    let file = files.find(|file| file.file_name().to_string_lossy().starts_with("gateway"));
    let log = std::fs::read_to_string(file.unwrap().path()).unwrap();
    for line in log.lines().filter(|line| !line.contains(r#""outcome":"ok""#)).take(200) {
        eprintln!("{line}");
    }
}

/// Also checks that each phase injected at least one fault and answered at least one request.
async fn assert_campaign_passes(plan: &str, flags: &str) -> Value {
    let (report, stderr) = chaos(plan, flags).await;
    assert_eq!(stderr, None, "{report:#}");
    assert_eq!((&report["wrong_answers"], &report["leaked"]), (&0.into(), &0.into()));
    assert!(report["logged"].as_u64() > Some(0) && report["unexplained"] == 0, "{report:#}");
    let phases = report["phases"].as_array().unwrap();
    // In any one phase, each request may have left a frozen worker before it is marked down.
    if phases.iter().any(|phase| phase["fault"] == "drop_packets at prefill") {
        assert!(phases.iter().any(|phase| phase["longest_wait_ms"].is_number()), "{report:#}");
    }
    assert_eq!(phases.last().unwrap()["fault"], "all together");
    let has = |phase: &Value, key| phase[key].as_u64().unwrap() > 0;
    assert!(
        phases.iter().all(|phase| has(phase, "faults_injected") && has(phase, "answered")),
        "{report:#}"
    );
    report
}

#[tokio::test]
async fn every_fault_of_the_transport_on_quic() {
    assert_campaign_passes("transport", "--transport quic --requests 1600 --users 8").await;
}

#[tokio::test]
async fn every_fault_of_the_transport_on_tcp_with_several_readers() {
    assert_campaign_passes("transport", "--transport tcp --requests 1600 --users 8 --readers 3")
        .await;
}

#[tokio::test]
async fn streams_outlive_their_decodes() {
    let plan = "version = 1\nevent = [{kind = 'kill', where = 'decode', times = 3}, {kind = 'kill', where = 'shim'}]";
    // The decode that is left must meet every time limit, while other tests take the cores.
    let report = assert_campaign_passes(
        plan,
        "--transport quic --requests 100 --users 8 --resume --readers 2 --patience 1s",
    )
    .await;
    assert!(report["resumed"].as_u64() > Some(0), "{report:#}");
}

#[tokio::test]
async fn every_fault_of_a_process_on_quic() {
    assert_campaign_passes("processes", "--transport quic --requests 200 --users 2").await;
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn everything_on_ucx() {
    assert_campaign_passes("everything", "--transport ucx --requests 3000 --users 4").await;
}

#[tokio::test]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_a_failing_fabric_on_verbs() {
    let flags = "--transport verbs --rdma-device rxe0,rxe1 --requests 120 --users 2 --patience 2s";
    assert_campaign_passes("fabric", flags).await;
}

#[tokio::test]
async fn a_flipped_bit_is_a_wrong_answer_once_checksums_are_off() {
    let plan = "version = 1\n[[fault]]\nkind = 'flip_bit'\nevery = 2";
    let flags = "--transport quic --requests 60 --users 2 --verify";
    let (report, stderr) = chaos(plan, &format!("{flags} lease")).await;
    assert!(stderr.unwrap().contains("wrong answers"));
    assert!(report["wrong_answers"].as_u64().unwrap() > 0 && report["leaked"] == 0, "{report:#}");
    assert_eq!(chaos(plan, &format!("{flags} checksum")).await.1, None);
}

#[tokio::test]
async fn a_leaked_region_is_a_leak() {
    let (report, stderr) = chaos("leak", "--transport quic --requests 80 --users 2").await;
    assert!(stderr.unwrap().contains("leaks"));
    assert!(report["leaked"] == report["faults_injected"] && report["leaked"] != 0, "{report:#}");
    let leaks = report["phases"][0]["leaks"].as_object().unwrap();
    assert!(leaks.keys().all(|what| what.starts_with("regions of decode-")), "{leaks:?}");
}

#[tokio::test]
async fn stock_engines_that_read_late_give_no_wrong_answer() {
    let (report, stderr) = chaos("stock", "--kv-connector nixl --requests 480 --users 8").await;
    assert_eq!(stderr, None, "{report:#}");
    assert_eq!(report["skipped"], serde_json::json!(["drop_message", "repeat_message"]));
    let phases = report["phases"].as_array().unwrap();
    assert_eq!(phases.len(), 6);
    for phase in phases {
        let counts = ["faults_injected", "answered", "logged"].map(|key| phase[key].as_u64());
        assert!(
            counts.iter().all(|&count| count > Some(0)) && phase["recovery_ms"].is_u64(),
            "{phase}"
        );
    }
}

#[tokio::test]
async fn a_drill_finds_corrupt_answers_and_nothing_without_faults() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("drill.html");
    let flags = format!("--kv-connector nixl --requests 40 --html {}", page.display());
    let flip = "version = 1\nfault = [{kind = 'flip_bit', limit = 2}]";
    let (report, stderr) = chaos(flip, &flags).await;
    assert!(stderr.is_some_and(|text| text.contains("wrong answers")), "{report:#}");
    assert!(report["wrong_answers"].as_u64() <= report["faults_injected"].as_u64(), "{report:#}");
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("<h1 class=\"failed\">") && page.contains("<td>flip_bit</td>"), "{page}");

    let (report, stderr) = chaos("version = 1", &flags).await;
    assert_eq!((stderr, &report["failed"], &report["unjudged"]), (None, &0.into(), &0.into()));
}
