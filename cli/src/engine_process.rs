//! Finds the process that listens on a port. In a pod, a sidecar has no other way to know its engine.

use std::{collections::HashSet, fs, path::PathBuf, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const LISTENING: &str = "0A";

/// A model may take very long to load, so the wait is left to whoever started us.
pub(crate) async fn wait_for(port: u16) -> u32 {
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

/// Children inherit the socket, so it is the holder whose parent is none.
fn listening_on(port: u16) -> Option<u32> {
    let tables =
        ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/net/{it}")).unwrap_or_default());
    let sockets = tables.iter().flat_map(|table| table.lines()).filter_map(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let is_ours =
            columns.get(1)?.ends_with(&format!(":{port:04X}")) && *columns.get(3)? == LISTENING;
        is_ours.then_some(PathBuf::from(format!("socket:[{}]", columns.get(9)?)))
    });
    let sockets = Some(sockets.collect::<HashSet<_>>()).filter(|it| !it.is_empty())?;
    let holds = |pid: &u32| {
        let mut descriptors =
            fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.any(|it| fs::read_link(it.path()).is_ok_and(|target| sockets.contains(&target)))
    };
    let pids = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter_map(|it| it.file_name().to_str()?.parse().ok());
    let holders: Vec<u32> = pids.filter(holds).collect();
    holders.iter().copied().find(|&pid| parent_of(pid).is_some_and(|it| !holders.contains(&it)))
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
