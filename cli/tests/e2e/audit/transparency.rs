//! An audit changes nothing that its target's system calls and signal handlers can see.

use std::process::Stdio;

use futures_util::future::join_all;
use serde_json::Value;

use super::{Workspace, mentions, report_of};

/// An audit that has not got far enough, as on a busy machine, is repeated for longer.
const DURATIONS: [&str; 2] = ["10s", "30s"];

async fn workspace() -> Workspace {
    let workspace = Workspace::new().await;
    workspace.shell(r#"cc -O2 -Wall -Werror -o calls "$SOURCES/calls.c" -lpthread"#).await;
    workspace
}

/// Audits one way of `calls.c` until the report `is_complete`. The program must notice nothing.
async fn audit_unnoticed(workspace: &Workspace, way: &str, is_complete: impl Fn(&Value) -> bool) {
    let mut program = workspace.command(&format!("./calls {way}"));
    let mut program = program.stderr(Stdio::piped()).spawn().unwrap();
    let audit = format!("./kvgate audit --json --pid {}", program.id().unwrap());
    let mut report = Value::Null;
    for duration in DURATIONS {
        report = report_of(&mut workspace.command(&format!("{audit} --duration {duration}"))).await;
        if program.try_wait().unwrap().is_some() {
            panic!("{way}: {:?}", program.wait_with_output().await.unwrap());
        }
        if is_complete(&report) {
            return;
        }
    }
    panic!("{way}: {report:#}");
}

async fn owners_are_confirmed_unnoticed(ways: &[(&str, &str)]) {
    let workspace = workspace().await;
    let audits = ways.iter().map(|&(way, function)| {
        audit_unnoticed(&workspace, way, move |report| {
            let owner = &report["owners"][0];
            owner["function"] == function && owner["uncertain"] == false
        })
    });
    join_all(audits).await;
}

#[tokio::test]
#[ignore = "needs root, to see the kernel's page faults"]
async fn as_root_calls_that_fill_new_pages_are_not_cut_short() {
    owners_are_confirmed_unnoticed(&[("recv", "leak_in_recv"), ("getrandom", "leak_in_getrandom")])
        .await;
}

#[tokio::test]
async fn a_call_right_after_a_pause_is_not_cut_short_and_no_handler_runs() {
    let ways = [
        ("write", "leak_before_write"),
        ("between-reads", "leak_between_reads"),
        ("handlers", "leak_with_handlers"),
    ];
    owners_are_confirmed_unnoticed(&ways).await;
}

#[tokio::test]
async fn a_signal_that_the_target_ignores_interrupts_no_wait() {
    owners_are_confirmed_unnoticed(&[("ignored", "leak_beside_ignored_signals")]).await;
}

#[tokio::test]
async fn a_thread_is_never_sent_a_signal_that_it_waits_for() {
    let workspace = workspace().await;
    let is_named_without_a_pause = |report: &Value| {
        report["owners"][0]["function"] == "leak_with_blocked_signals"
            && mentions(&report["blind_spots"], "cannot be paused")
    };
    tokio::join!(
        owners_are_confirmed_unnoticed(&[("urgent-blocked", "leak_with_blocked_signals")]),
        audit_unnoticed(&workspace, "all-blocked", is_named_without_a_pause),
    );
}

#[tokio::test]
async fn a_thread_whose_children_end_during_its_reads_is_not_traced() {
    audit_unnoticed(&workspace().await, "children", |report| {
        report["verdict"] == "growing" && mentions(&report["blind_spots"], "cannot be paused")
    })
    .await;
}
