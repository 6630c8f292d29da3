//! An audit changes nothing that its target's system calls and signal handlers can see.

use std::process::Stdio;

use futures_util::future::join_all;
use serde_json::Value;

use super::{Workspace, report_of};

/// An audit that has not got far enough, as on a busy machine, is repeated for longer.
const DURATIONS: [&str; 2] = ["10s", "30s"];

/// Audits one way of `calls.c` until its owner is confirmed. The program must notice nothing.
async fn audit_unnoticed(workspace: &Workspace, way: &str, function: &str) {
    let mut program = workspace.command(&format!("./calls {way}"));
    let mut program = program.stderr(Stdio::piped()).spawn().unwrap();
    let audit = format!("./kvgate audit --json --pid {}", program.id().unwrap());
    let mut report = Value::Null;
    for duration in DURATIONS {
        report = report_of(&mut workspace.command(&format!("{audit} --duration {duration}"))).await;
        if program.try_wait().unwrap().is_some() {
            panic!("{way}: {:?}", program.wait_with_output().await.unwrap());
        }
        let owner = &report["owners"][0];
        if owner["function"] == function && owner["uncertain"] == false {
            return;
        }
    }
    panic!("{way}: {report:#}");
}

async fn owners_are_confirmed_unnoticed(ways: &[(&str, &str)]) {
    let workspace = Workspace::new().await;
    workspace.shell(r#"cc -O2 -Wall -Werror -o calls "$SOURCES/calls.c" -lpthread"#).await;
    join_all(ways.iter().map(|(way, function)| audit_unnoticed(&workspace, way, function))).await;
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
async fn a_signal_that_the_target_ignores_cuts_no_call_short_in_any_thread() {
    let ways = [
        ("ignored-wait", "leak_before_wait"),
        ("ignored-write", "leak_before_write"),
        ("ignored-recv", "leak_after_recv"),
        ("ignored-elsewhere", "leak_beside_recv"),
    ];
    owners_are_confirmed_unnoticed(&ways).await;
}

#[tokio::test]
async fn a_thread_that_waits_for_every_signal_gets_none() {
    owners_are_confirmed_unnoticed(&[("all-blocked", "leak_with_blocked_signals")]).await;
}
