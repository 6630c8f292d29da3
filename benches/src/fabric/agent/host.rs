//! What the kernel says of this host's cards, and of this process.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};

use crate::fabric::orders::Facts;

/// Each driver names its RDMA counters in its own way. Counters of errors, drops and congestion
/// contain one of these words.
const TROUBLE: [&str; 14] = [
    "err",
    "discard",
    "drop",
    "down",
    "timeout",
    "retr",
    "out_of",
    "nak",
    "rnr",
    "duplicate",
    "cnp",
    "ecn",
    "wait",
    "overrun",
];
/// The columns of `/proc/net/dev` that count trouble.
const INTERFACE_COLUMNS: [(usize, &str); 4] =
    [(2, "rx_errors"), (3, "rx_dropped"), (10, "tx_errors"), (11, "tx_dropped")];

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn entries(folder: PathBuf) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

pub(super) fn facts() -> Facts {
    let mut facts = Facts {
        // A pod's own name does not say which machine it is on.
        hostname: std::env::var("NODE_NAME").unwrap_or_else(|_| read("/proc/sys/kernel/hostname")),
        kernel: read("/proc/sys/kernel/osrelease"),
        kvgate: env!("CARGO_PKG_VERSION").into(),
        ..Facts::default()
    };
    // Unlike /sys, this file always shows the process's own network namespace.
    for (name, columns) in read("/proc/net/dev").lines().filter_map(|line| line.split_once(':')) {
        let (name, columns) = (name.trim(), Vec::from_iter(columns.split_whitespace()));
        facts.error_counters.extend(INTERFACE_COLUMNS.iter().filter_map(|&(index, counter)| {
            Some((format!("{name} {counter}"), columns.get(index)?.parse().ok()?))
        }));
        let folder = Path::new("/sys/class/net").join(name);
        if folder.join("device").exists() {
            let [state, speed, mtu] = ["operstate", "speed", "mtu"].map(|it| read(folder.join(it)));
            let speed =
                speed.parse().map(|mbit: u32| format!(", {mbit} Mbit/s")).unwrap_or_default();
            facts.devices.insert(name.into(), format!("{state}{speed}, MTU {mtu}"));
        }
    }
    for (device, folder) in entries("/sys/class/infiniband".into()) {
        let firmware = read(folder.join("fw_ver"));
        for (number, port) in entries(folder.join("ports")) {
            let name = format!("{device}:{number}");
            let [state, rate, layer] =
                ["state", "rate", "link_layer"].map(|it| read(port.join(it)));
            let state = state.rsplit(' ').next().unwrap_or_default().to_lowercase();
            let counters = entries(port.join("counters")).chain(entries(port.join("hw_counters")));
            let counters = counters.filter(|(it, _)| TROUBLE.iter().any(|word| it.contains(word)));
            facts.error_counters.extend(counters.filter_map(|(counter, file)| {
                Some((format!("{name} {counter}"), read(file).parse().ok()?))
            }));
            facts.devices.insert(name, format!("{state}, {rate}, {layer}, firmware {firmware}"));
        }
    }
    facts
}

/// The RDMA libraries that this process has loaded. The names of their files hold their versions.
pub(super) fn rdma_libraries() -> BTreeMap<String, String> {
    let maps = read("/proc/self/maps");
    let files = maps.lines().filter_map(|line| line.rsplit_once('/')?.1.split_once(".so."));
    let files = files.filter(|(name, _)| name.starts_with("libibverbs"));
    files.map(|(name, version)| (name.into(), version.into())).collect()
}

/// The memory of a process that the kernel cannot reclaim.
pub(super) fn held_bytes(pid: u32) -> u64 {
    let status = read(format!("/proc/{pid}/status"));
    let kib = |name| status.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
    ["RssAnon:", "RssShmem:", "VmSwap:"].into_iter().filter_map(kib).sum::<u64>() << 10
}

pub(super) fn cpu_time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}
