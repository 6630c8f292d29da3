//! Growth that does not show in RSS.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{LEAK_RATE, Workspace, assert_near, limit, mentions, report_of};

async fn audit(workspace: &Workspace, way: &str) -> Value {
    report_of(
        &mut workspace.as_user(&format!("./kvgate audit --json --duration 8s -- ./leaks {way}")),
    )
    .await
}

#[tokio::test]
async fn shared_memory_behind_descriptors_is_growth() {
    let report = audit(&Workspace::new().await, "shared-files").await;
    assert_eq!(report["growing"], json!(["memory", "descriptors"]), "{report:#}");
    assert_near(&report["growth_bytes_per_min"], LEAK_RATE, 0.25, &report);
    assert_near(
        &report["kinds"]["shared_unmapped"],
        report["held_bytes"].as_f64().unwrap(),
        0.1,
        &report,
    );
    assert!(
        mentions(&report["advice"], "behind descriptors")
            && mentions(&report["advice"], "/dev/shm/"),
        "{report:#}"
    );
}

#[tokio::test]
async fn mappings_descriptors_and_threads_grow_with_a_time_until_their_limit() {
    let workspace = Workspace::new().await;
    let cases = [
        ("untouched", "mappings", 3000.0),
        ("descriptors", "descriptors", 3000.0),
        ("running-threads", "threads", 600.0),
    ];
    let reports = join_all(cases.map(|(way, ..)| audit(&workspace, way))).await;
    for (report, (_, resource, per_min)) in reports.iter().zip(cases) {
        assert!(
            report["verdict"] == "growing" && mentions(&report["growing"], resource),
            "{report:#}"
        );
        let usage = limit(report, resource);
        assert_near(&usage["growth_per_min"], per_min, 0.25, report);
        // Only the number of threads may have no limit.
        if resource != "threads" || !usage["limit"].is_null() {
            let room = usage["limit"].as_f64().unwrap() - usage["used"].as_f64().unwrap();
            assert_near(&usage["seconds_left"], 60.0 * room / per_min, 0.35, report);
        }
    }
}

#[tokio::test]
async fn a_leak_that_is_too_slow_to_see_is_below_the_rate_that_the_report_states() {
    let workspace = Workspace::new().await;
    let mut text = workspace.as_user("./kvgate audit --duration 8s -- ./leaks slowly");
    let (report, text) = tokio::join!(audit(&workspace, "slowly"), text.output());
    assert_eq!(report["verdict"], "flat", "{report:#}");
    assert!(report["detectable_bytes_per_min"].as_f64().unwrap() > 1.2 * f64::from(1 << 20));
    let text = String::from_utf8(text.unwrap().stdout).unwrap();
    assert!(text.starts_with("flat: ") && text.contains("could not see growth below "), "{text}");
}
