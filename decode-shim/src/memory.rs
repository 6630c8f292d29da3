//! The engine's memory, as metrics: what is resident, and what its ledger says is registered.

use std::fs;

use kvtransfer::Snapshot;
use metrics::gauge;

const PROCESSES_MAX: usize = 1024;

/// Samples the process `pid` and its descendants.
pub(crate) async fn publish(pid: u32) {
    let sample = tokio::task::spawn_blocking(move || {
        let tree = process_tree(pid);
        (tree.iter().filter_map(|&pid| resident_bytes(pid)).sum::<u64>(), tree)
    });
    let (resident, tree) = sample.await.unwrap_or_default();
    gauge!("kvgate_decode_memory_bytes").set(resident as f64);

    // A stock engine has no ledger, and one that has died has none any more.
    let (mut total, mut ledgers) = (Snapshot::default(), 0);
    for pid in tree {
        if let Ok(snapshot) = Snapshot::of_process(pid).await {
            total.merge(snapshot);
            ledgers += 1;
        }
    }
    gauge!("kvgate_decode_ledgers").set(ledgers);
    total.publish();
}

fn process_tree(root: u32) -> Vec<u32> {
    let (mut tree, mut visited) = (vec![root], 0);
    while visited < tree.len().min(PROCESSES_MAX) {
        for thread in
            fs::read_dir(format!("/proc/{}/task", tree[visited])).into_iter().flatten().flatten()
        {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            tree.extend(children.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
        }
        visited += 1;
    }
    tree.truncate(PROCESSES_MAX);
    tree
}

/// PSS, in which a page that processes share counts once. Another user's process shows only RSS.
fn resident_bytes(pid: u32) -> Option<u64> {
    let kibibytes = |file: &str, field: &str| {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(field))?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    Some(kibibytes("smaps_rollup", "Pss:").or_else(|| kibibytes("status", "VmRSS:"))? * 1024)
}
