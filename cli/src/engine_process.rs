//! Finds the process that listens on a port. In a pod, a sidecar has no other way to know its
//! engine.

use std::{collections::HashSet, fs, path::PathBuf, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";

/// Polls until a process listens on `port`, and returns its id. There is no timeout, because a
/// model may take very long to load.
pub(crate) async fn wait_for_listener(port: u16) -> u32 {
    if listening_on(port).is_none() {
        tracing::info!(
            "waiting for a process that listens on port {port}, and that we may look into"
        );
    }
    loop {
        match listening_on(port) {
            Some(pid) => return pid,
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

/// Children inherit a socket, so this returns the process that has it open while its parent does
/// not.
fn listening_on(port: u16) -> Option<u32> {
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    let sockets = tables.iter().flat_map(|table| table.lines()).filter_map(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let is_listener =
            columns.get(1)?.ends_with(&format!(":{port:04X}")) && *columns.get(3)? == LISTENING;
        is_listener.then_some(PathBuf::from(format!("socket:[{}]", columns.get(9)?)))
    });
    let sockets = Some(sockets.collect::<HashSet<_>>()).filter(|sockets| !sockets.is_empty())?;
    let has_socket = |pid: &u32| {
        let mut descriptors =
            fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors
            .any(|entry| fs::read_link(entry.path()).is_ok_and(|target| sockets.contains(&target)))
    };
    let pids = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let holders: Vec<u32> = pids.filter(has_socket).collect();
    holders
        .iter()
        .copied()
        .find(|&pid| parent_of(pid).is_some_and(|parent| !holders.contains(&parent)))
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
