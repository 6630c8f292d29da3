//! The pauses of an inspection do the target no harm, whatever happens to the auditor.

use std::{fs, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;

use super::Workspace;
use crate::support::until;

/// A field of `/proc/PID/status`.
fn status(pid: u32, key: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    value.unwrap_or_default().to_owned()
}

fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// A target and its audit, once the audit's helper traces the target. Also returns the helper's id.
async fn traced_target(workspace: &Workspace) -> (Child, Child, u32) {
    workspace.shell(r#"cc -O2 -Wall -Werror -o signals "$SOURCES/signals.c""#).await;
    let target = workspace.command("./signals").spawn().unwrap();
    let pid = target.id().unwrap();
    let mut audit = workspace.command(&format!("./kvgate audit --duration 5m --pid {pid}"));
    let audit = audit.stdout(Stdio::null()).spawn().unwrap();
    let helper = std::cell::Cell::new(0);
    let is_traced = async || {
        helper
            .set(status(status(pid, "TracerPid:").parse().unwrap(), "Tgid:").parse().unwrap_or(0));
        helper.get() != 0
    };
    until(true, is_traced).await;
    (target, audit, helper.get())
}

/// Waits until the target has added a megabyte, for which it must get all its own signals.
async fn until_it_runs(pid: u32) {
    let kilobytes = || status(pid, "RssAnon:").parse::<u64>().unwrap();
    let before = kilobytes();
    until(true, async || kilobytes() > before + 1024).await;
}

#[tokio::test]
async fn a_target_keeps_its_signals_and_outlives_a_helper_that_hangs() {
    let workspace = Workspace::new().await;
    let (target, _audit, helper) = traced_target(&workspace).await;
    let pid = target.id().unwrap();
    // The helper is stopped again and again, until it is caught while it traces the target.
    let is_caught = async || {
        send(helper, Signal::STOP);
        until(true, async || status(helper, "State:") == "T").await;
        let is_tracing = status(pid, "TracerPid:") != "0";
        if !is_tracing {
            send(helper, Signal::CONT);
        }
        is_tracing
    };
    until(true, is_caught).await;
    until(true, async || matches!(&*status(helper, "State:"), "" | "Z")).await;
    until_it_runs(pid).await;
}

#[tokio::test]
async fn a_target_can_be_stopped_and_continued_and_outlives_a_killed_auditor() {
    let workspace = Workspace::new().await;
    let (target, mut audit, helper) = traced_target(&workspace).await;
    let pid = target.id().unwrap();
    until_it_runs(pid).await;
    send(pid, Signal::STOP);
    // The state is `t` while it is traced, and must be `T` once the inspection is over.
    until(true, async || status(pid, "State:") == "T").await;
    send(pid, Signal::CONT);
    until_it_runs(pid).await;

    audit.kill().await.unwrap();
    until(true, async || matches!(&*status(helper, "State:"), "" | "Z")).await;
    assert_eq!(status(pid, "TracerPid:"), "0");
    until_it_runs(pid).await;
}
