//! The leak of UCX's invalidation queue, on real builds of UCX and with no privilege.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Workspace, assert_near, mentions, report_of};

/// The program runs a little longer than the audit, so that the rate it measures covers the whole
/// audit.
const PROGRAM_SECONDS: u32 = 23;
/// Few enough that a busy machine keeps up, so that the rate is steady.
const UNMAPS_PER_SECOND: u32 = 10_000;

/// `scripts/test` installs both versions of UCX, and names their folders in these variables.
async fn workspace() -> Workspace {
    let workspace = Workspace::new().await;
    workspace.shell(
        r#"old=${KVGATE_TEST_UCX_1_20:?} new=${KVGATE_TEST_UCX_1_22:?}
        mkdir old stripped new
        cp -P "$old"/lib/libuc[mpst].so* old
        cp -P "$old"/lib/libuc[mpst].so* stripped
        cp -P "$new"/lib/libuc[mpst].so* new
        strip --strip-all stripped/*.so.0.0.0
        cc -O2 -o ucx_leak "$SOURCES/ucx_leak.c" -I"$old/include" -Lold -lucp -lucs -Wl,-rpath-link,old
        chmod -R a+rX ucx_leak old stripped new"#,
    )
    .await;
    workspace
}

/// Returns the audit's report, UCX's version, and the growth per minute that the program measured.
async fn audit(workspace: &Workspace, environment: &str) -> (Value, String, f64) {
    let mut program = workspace
        .as_user(&format!("env {environment} ./ucx_leak {PROGRAM_SECONDS} {UNMAPS_PER_SECOND}"));
    let mut program = program.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(program.stdout.take().unwrap()).lines();
    let mut until = async |key: &str| loop {
        let line = lines.next_line().await.unwrap().unwrap();
        if let Some(value) = line.split_whitespace().find_map(|word| word.strip_prefix(key)) {
            break value.to_owned();
        }
    };
    let version = until("ucx=").await;
    let audit = format!("./kvgate audit --json --duration 20s --pid {}", program.id().unwrap());
    let report = report_of(&mut workspace.as_user(&audit)).await;
    (report, version, 1e6 * until("rss_mb_per_min=").await.parse::<f64>().unwrap())
}

#[tokio::test]
#[ignore = "needs UCX 1.20.0 and 1.22"]
async fn the_invalidation_queue_is_named_also_in_stripped_libraries() {
    let workspace = workspace().await;
    let both = tokio::join!(
        audit(&workspace, "LD_LIBRARY_PATH=old"),
        audit(&workspace, "LD_LIBRARY_PATH=stripped")
    );
    for ((report, version, rate), has_names) in [(both.0, true), (both.1, false)] {
        assert_eq!((&*version, &report["verdict"]), ("1.20.0", &json!("growing")), "{report:#}");
        assert_near(&report["growth_bytes_per_min"], rate, 0.15, &report);
        let owner = &report["owners"][0];
        assert_eq!(owner["library"], "libucs.so.0.0.0", "{report:#}");
        assert_eq!(owner["function"], "ucs_mpool_grow", "{report:#}");
        assert!(mentions(&owner["stack"], "ucm_munmap") && mentions(&owner["stack"], "main"));
        assert_eq!(mentions(&owner["stack"], "ucs_rcache_unmapped_callback"), has_names);
        assert!(mentions(&report["advice"], "UCX_RCACHE_MAX_UNRELEASED"), "{report:#}");
        let ucx = json!([
            report["ucx"][0]["version"],
            report["ucx"][0]["has_known_leak"],
            report["ucx"][0]["mitigation"]
        ]);
        assert_eq!(ucx, json!(["1.20.0", true, null]), "{report:#}");
        println!("{} and {} of {rate}", report["growth_bytes_per_min"], owner["bytes_per_min"]);
    }
}

#[tokio::test]
#[ignore = "needs UCX 1.20.0 and 1.22"]
async fn the_invalidation_queue_is_flat_with_the_cure_and_in_a_newer_version() {
    let workspace = workspace().await;
    let (cured, newer) = tokio::join!(
        audit(&workspace, "LD_LIBRARY_PATH=old UCX_RCACHE_MAX_UNRELEASED=1024"),
        audit(&workspace, "LD_LIBRARY_PATH=new"),
    );
    assert!(cured.1 == "1.20.0" && newer.1.starts_with("1.22."));
    assert_eq!(cured.0["ucx"][0]["mitigation"], "UCX_RCACHE_MAX_UNRELEASED=1024");
    assert_eq!(
        json!([newer.0["ucx"][0]["version"], newer.0["ucx"][0]["has_known_leak"]]),
        json!([newer.1, false])
    );
    for (report, ..) in [cured, newer] {
        let findings = json!([report["verdict"], report["owners"], report["advice"]]);
        assert_eq!(findings, json!(["flat", [], []]), "{report:#}");
    }
}
