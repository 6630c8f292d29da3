//! Each version of UCX that the manual names and conda-forge has.

use std::{env, path::Path, process::Output};

use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::support::{json, kvgate};

/// Runs a command on one UCX, and returns its JSON. UCX must have nothing to complain of.
async fn run(folder: &Path, arguments: &str) -> Value {
    let mut command = kvgate(&format!("{arguments} --json"));
    let output = command.env("LD_LIBRARY_PATH", folder.join("lib")).output().await.unwrap();
    let Output { status, stdout, stderr } = output;
    let [stdout, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let complaints = ["UCX  WARN", "UCX  ERROR", "Caught signal"];
    let has_complaint = complaints.iter().any(|it| stdout.contains(it) || stderr.contains(it));
    assert!(
        status.success() && !has_complaint,
        "{folder:?}: {arguments}: {status}\n{stdout}{stderr}"
    );
    json(&stdout)
}

async fn check(folder: &Path) {
    let name = folder.file_name().unwrap().to_str().unwrap();
    let version = name.strip_prefix("ucx-").unwrap();
    let minor: u32 = version.split('.').nth(1).unwrap().parse().unwrap();
    let lane = if minor >= 16 { "cma" } else { "tcp" };

    let demo = run(folder, "demo --sim").await;
    assert!(demo["transport"] == "ucx" && demo["lane"] == lane, "{version}: {demo}");
    assert_ne!(demo["text"], "");

    let flags = "--transport ucx --pool 8MiB --block-size 64KiB --blocks 64 --rounds 2 --churn 1";
    let transfer = run(folder, &format!("bench transfer {flags}")).await;
    assert_eq!(transfer["lane"], lane, "{version}: {transfer}");

    let doctor = run(folder, "doctor").await;
    let found = |subject: &str| {
        let mut findings = doctor["findings"].as_array().unwrap().iter();
        findings.find(|finding| finding["subject"] == subject).unwrap()["found"].as_str().unwrap()
    };
    assert!(found("UCX").starts_with(version), "{doctor}");
    assert_eq!(found("UCX on loopback"), format!("a block moved on lane {lane}"));
}

/// `scripts/test` installs the versions, and lists their folders as in `PATH`.
#[tokio::test]
#[ignore = "needs conda-forge's builds of UCX"]
async fn the_demo_a_transfer_and_the_doctor_work_on_each_version() {
    let folders = env::var_os("KVGATE_TEST_UCX_VERSIONS").unwrap();
    let checks = stream::iter(env::split_paths(&folders));
    checks.for_each_concurrent(2, async |folder| check(&folder).await).await;
}

#[tokio::test]
#[ignore = "needs UCX"]
async fn the_doctor_says_when_a_library_loads_and_cannot_transfer() {
    let mut doctor = kvgate("doctor");
    let output = doctor.env("UCX_SOCKADDR_TLS_PRIORITY", "none").output().await.unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("warn UCX on loopback: a transfer failed"), "{text}");
}
