//! The audit names the right owner for each way of leaking.

use serde_json::{Value, json};

use super::{LEAK_RATE, Workspace, assert_near, mentions, report_of};
use crate::support::kvgate;

const AUDIT: &str = "./kvgate audit --json --duration 10s";

async fn audit(workspace: &Workspace, way: &str) -> Value {
    report_of(&mut workspace.as_user(&format!("{AUDIT} -- ./leaks {way}"))).await
}

/// Owners are estimates, and a busy machine costs samples. So their rates get a wider tolerance.
#[track_caller]
fn assert_owner(report: &Value, library: &str, frame: &str) {
    assert_eq!(report["verdict"], "growing", "{report:#}");
    assert_near(&report["growth_bytes_per_min"], LEAK_RATE, 0.15, report);
    let owner = &report["owners"][0];
    assert!(owner["library"] == library && mentions(&owner["stack"], frame), "{report:#}");
    assert_near(&owner["bytes_per_min"], LEAK_RATE, 0.6, report);
    assert_eq!(report["advice"], json!([]));
}

#[tokio::test]
async fn leaks_in_a_late_library_thread_child_and_mremap_get_their_owners() {
    let workspace = Workspace::new().await;
    let (library, thread, child, mremap, unjoined) = tokio::join!(
        audit(&workspace, "library ./libhoard.so"),
        audit(&workspace, "thread"),
        audit(&workspace, "child"),
        audit(&workspace, "mremap"),
        audit(&workspace, "threads"),
    );
    assert_owner(&library, "libhoard.so", "hoard (libhoard.so)");
    assert!(mentions(&library["owners"][0]["stack"], "repeat (leaks)"), "{library:#}");
    assert_owner(&thread, "leaks", "leak_mappings");
    assert_owner(&child, "leaks", "leak_mappings");
    assert_eq!(child["owners"][0]["pid"], child["processes"][1]["pid"]);
    assert_owner(&mremap, "leaks", "leak_by_remapping");
    assert!(mentions(&unjoined["advice"], "Join or detach"), "{unjoined:#}");
}

#[tokio::test]
async fn reused_memory_belongs_to_its_last_writer_or_else_its_owner_is_uncertain() {
    let workspace = Workspace::new().await;
    let mut unpaused = workspace.as_user(&format!("{AUDIT} --no-pause -- ./leaks reused"));
    let (paused, unpaused) = tokio::join!(audit(&workspace, "reused"), report_of(&mut unpaused));
    let findings = |report: &Value| {
        let owner = &report["owners"][0];
        json!([owner["function"], owner["uncertain"], owner["first_touched_by"]])
    };
    let uncertain = json!(["touch_and_free", true, null]);
    assert_eq!(findings(&unpaused), uncertain, "{unpaused:#}");
    let found = json!(["leak_reused", false, "touch_and_free in leaks"]);
    assert_eq!(findings(&paused), found, "{paused:#}");
}

#[tokio::test]
#[ignore = "needs transparent huge pages"]
async fn transparent_huge_pages_get_their_owner_beside_churn() {
    let report = audit(&Workspace::new().await, "transparent-huge").await;
    assert_eq!(report["owners"][0]["function"], "leak_transparent_huge_pages", "{report:#}");
    let growth = report["growth_bytes_per_min"].as_f64().unwrap();
    assert_near(&report["owners"][0]["bytes_per_min"], growth, 0.5, &report);
    assert!(report["transparent_huge_bytes"].as_u64() > Some(8 << 20), "{report:#}");
}

/// Lets the kernel make more explicit huge pages on demand, until it is dropped. That reserves no
/// memory.
struct SurplusHugePages {
    before: String,
}

impl SurplusHugePages {
    const SETTING: &str = "/proc/sys/vm/nr_overcommit_hugepages";

    fn allow(count: u64) -> Self {
        let before = std::fs::read_to_string(Self::SETTING).unwrap();
        std::fs::write(Self::SETTING, (before.trim().parse::<u64>().unwrap() + count).to_string())
            .unwrap();
        Self { before }
    }
}

impl Drop for SurplusHugePages {
    fn drop(&mut self) {
        std::fs::write(Self::SETTING, &self.before).unwrap();
    }
}

#[tokio::test]
async fn no_form_of_a_report_holds_the_targets_arguments() {
    let workspace = Workspace::new().await;
    let target = "./leaks cache hunter2 --dsn=hunter2 --pin --hunter2 x -phunter2";
    for flags in ["--json", "--html page.html"] {
        let audit = format!("./kvgate audit --duration 2s {flags} -- {target}");
        let output = workspace.as_user(&audit).output().await.unwrap();
        let page = std::fs::read(workspace.path("page.html")).unwrap_or_default();
        let all = String::from_utf8([output.stdout, output.stderr, page].concat()).unwrap();
        assert!(all.contains("leaks *** --dsn=*** --pin *** -p***"), "{all}");
        assert!(!all.contains("hunter2"), "{all}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn as_root_explicit_huge_pages_get_their_owner_and_a_forecast() {
    let workspace = Workspace::new().await;
    let _pool = SurplusHugePages::allow(200);
    let report = audit(&workspace, "explicit-huge").await;
    assert_eq!(report["growing"], json!(["memory", "hugetlb_bytes"]), "{report:#}");
    assert_eq!(report["owners"][0]["function"], "leak_explicit_huge_pages", "{report:#}");
    assert_near(&report["owners"][0]["bytes_per_min"], LEAK_RATE, 0.5, &report);
    assert_near(&report["kinds"]["hugetlb"], report["held_bytes"].as_f64().unwrap(), 0.2, &report);
    assert!(super::limit(&report, "hugetlb_bytes")["seconds_left"].is_number(), "{report:#}");
}

#[tokio::test]
async fn churn_owns_nothing_and_hides_no_leak() {
    let workspace = Workspace::new().await;
    let beside = audit(&workspace, "beside-churn").await;
    // Churn takes CPU time, so on a busy machine this leak is slower, and its rate is not checked.
    let findings = json!([beside["verdict"], beside["owners"][0]["function"]]);
    assert_eq!(findings, json!(["growing", "leak_mappings"]), "{beside:#}");
    let alone = audit(&workspace, "churn").await;
    assert_eq!((&alone["verdict"], &alone["owners"]), (&json!("flat"), &json!([])), "{alone:#}");
}

#[tokio::test]
async fn a_cache_that_fills_is_a_plateau_and_the_targets_name_stays_text() {
    let workspace = Workspace::new().await;
    let mut audit =
        workspace.as_user("./kvgate audit --duration 10s --html page.html -- ./leaks cache");
    let output = audit.output().await.unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.starts_with("plateau: "), "{text}");
    assert!(text.contains("fill_cache") && text.contains("<b>\u{fffd}[2J"), "{text}");
    let page = std::fs::read_to_string(workspace.path("page.html")).unwrap();
    assert!(
        page.contains("<polygon ")
            && page.contains("</i>anonymous")
            && page.contains("fill_cache (leaks)")
    );
    assert!(
        page.contains("</i>fill_cache in leaks") && page.contains("Z: leaks ***</p>"),
        "{page}"
    );
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>") && !page.contains('\x1b'));
}

#[tokio::test]
#[ignore = "needs root"]
async fn as_root_it_sees_populated_mappings_and_into_another_mount_namespace() {
    let workspace = Workspace::new().await;
    workspace
        .shell(
            r#"mkdir hidden
        echo 'mount -t tracefs none /sys/kernel/tracing && exec "$@"' >with-tracefs
        echo 'mount -t tmpfs none hidden && cp libhoard.so hidden &&
            exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"' >in-hiding"#,
        )
        .await;
    let mut populating =
        workspace.command(&format!("unshare -m sh with-tracefs {AUDIT} -- ./leaks populate"));
    let hidden_target = workspace
        .command("unshare -m sh in-hiding ./leaks library hidden/libhoard.so")
        .spawn()
        .unwrap();
    let pid = hidden_target.id().unwrap();
    let name =
        async || std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap().starts_with("<b>");
    crate::support::until(true, name).await;
    let mut audit_by_pid = workspace.as_user(&format!("{AUDIT} --pid {pid}"));
    let (populated, hidden) =
        tokio::join!(report_of(&mut populating), report_of(&mut audit_by_pid));
    assert_owner(&populated, "leaks", "leak_populated");
    assert!(!mentions(&populated["blind_spots"], "MAP_POPULATE"));
    assert_owner(&hidden, "libhoard.so", "hoard (libhoard.so)");
    assert!(mentions(&hidden["blind_spots"], "MAP_POPULATE"));
}

#[tokio::test]
#[ignore = "needs root"]
async fn as_root_a_target_gives_another_user_sizes_a_verdict_and_the_rights_it_lacks() {
    let workspace = Workspace::new().await;
    let target = workspace.command("./leaks mappings").spawn().unwrap();
    let report =
        report_of(&mut workspace.as_user(&format!("{AUDIT} --pid {}", target.id().unwrap()))).await;
    assert_eq!(
        (&report["verdict"], &report["owners"]),
        (&json!("growing"), &json!([])),
        "{report:#}"
    );
    assert_near(&report["growth_bytes_per_min"], LEAK_RATE, 0.15, &report);
    assert_eq!(report["unowned_bytes_per_min"], report["growth_bytes_per_min"]);
    assert_near(
        &report["kinds"]["anonymous"],
        report["held_bytes"].as_f64().unwrap(),
        0.2,
        &report,
    );
    for words in ["No owners", "cannot be read", "CAP_SYS_PTRACE"] {
        assert!(mentions(&report["blind_spots"], words), "{report:#}");
    }
}

#[tokio::test]
async fn what_cannot_be_audited_is_refused_with_its_cause() {
    for (arguments, cause) in [
        ("audit --pid 4194305", "there is no process 4194305"),
        ("audit -- /no/such/program", "cannot run /no/such/program"),
        ("audit -- false", "the command failed"),
        ("audit --pid 4194305 --html /no/such/page.html", "cannot write /no/such/page.html"),
        ("bench soak --pid 4194305", "there is no process 4194305"),
        ("shim --port 0 --engine 127.0.0.1:1 --pid 4194305", "there is no process 4194305"),
    ] {
        let output = kvgate(arguments).output().await.unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && stderr.contains(cause), "{arguments}: {stderr}");
    }
}
