//! What this machine can do for transfers and for audits.

use std::ops::RangeInclusive;

use kvgate_audit::{Audit, Mode, render::size};
use kvgate_rdma::{Device, PathSettings, Selection};
use kvgate_ucx::{Library, Version};
use kvtransfer::KernelView;
use rustix::process::{Resource, getrlimit};

use super::{Finding, transfer_settings, ucx_transfer};

/// These versions queue a record of every `munmap`, without bound, in a process that seldom calls
/// into UCX.
const LEAKY: RangeInclusive<Version> = Version::new(1, 17, 0)..=Version::new(1, 20, u32::MAX);
const LEAK_WORKAROUND: &str = "UCX_RCACHE_MAX_UNRELEASED";
/// Two descriptors for each of a few thousand streams.
const DESCRIPTORS_MIN: u64 = 8192;

pub(super) async fn findings() -> Vec<Finding> {
    let has_workaround = std::env::var(LEAK_WORKAROUND)
        .is_ok_and(|value| value.starts_with(|c: char| c.is_ascii_digit()));
    let device = Device::open(&Selection::default(), None, 0, PathSettings::default());
    let memlock = KernelView::of_process(std::process::id()).memlock_limit_bytes;
    let mut findings = vec![
        ucx(Library::load().map(Library::version), has_workaround),
        match &device {
            Ok(device) => Finding::ok("RDMA", format!("verbs would use {device}")),
            Err(error) => Finding::warn(
                "RDMA",
                error,
                "KV would go over TCP or QUIC, which is slow between machines. On InfiniBand or RoCE, install \
                 libibverbs1 and ibverbs-providers, bring the port up, and give a container /dev/infiniband.",
            ),
        },
        locked_memory(memlock, device.is_ok()),
        descriptors(getrlimit(Resource::Nofile).maximum),
    ];
    if Library::load().is_ok() {
        findings.insert(1, ucx_transfer::finding().await);
    }
    findings.extend(transfer_settings::findings());
    findings.extend(audit().await);
    findings
}

fn ucx(loaded: Result<Version, kvgate_ucx::Error>, has_workaround: bool) -> Finding {
    match loaded {
        Ok(version) if LEAKY.contains(&version) && !has_workaround => Finding::warn(
            "UCX",
            format!("{version} can grow a decode process without end"),
            format!(
                "Start engines that use it with {LEAK_WORKAROUND}=1024, or install UCX 1.22. kvtransfer turns off the cache that leaks."
            ),
        ),
        Ok(version) if LEAKY.contains(&version) => {
            Finding::ok("UCX", format!("{version}, with {LEAK_WORKAROUND} set"))
        }
        Ok(version) => Finding::ok(
            "UCX",
            format!("{version} (NIXL's wheel brings its own: `kvgate audit` checks that)"),
        ),
        Err(error) => Finding::warn(
            "UCX",
            error,
            "kvtransfer will use QUIC, and --transport tcp is faster. For shared memory, RDMA or GPU memory, \
             install UCX, or give the path of its libucp in KVTRANSFER_UCX_LIBRARY.",
        ),
    }
}

fn locked_memory(limit: Option<u64>, has_device: bool) -> Finding {
    match limit.map(size) {
        None => Finding::ok("Locked memory", "no limit"),
        Some(limit) if !has_device => {
            Finding::ok("Locked memory", format!("{limit}, and only RDMA needs more"))
        }
        Some(limit) => Finding::warn(
            "Locked memory",
            format!("{limit}, and RDMA locks an engine's whole KV pool"),
            "Start engines under `ulimit -l unlimited`, or give them CAP_IPC_LOCK.",
        ),
    }
}

fn descriptors(limit: Option<u64>) -> Finding {
    match limit {
        None => Finding::ok("Open files", "no limit"),
        Some(limit @ DESCRIPTORS_MIN..) => Finding::ok("Open files", format!("up to {limit}")),
        Some(limit) => Finding::warn(
            "Open files",
            format!("up to {limit}, and each stream takes two"),
            "Raise the hard limit (`ulimit -Hn`, or LimitNOFILE) for the gateway and the shims.",
        ),
    }
}

/// Audits this process, which shows what an audit of this user's other processes would lack.
async fn audit() -> Vec<Finding> {
    let report =
        async { Audit::start(std::process::id(), Mode::OnDemand.into()).await?.report().await };
    let blind_spots = match report.await {
        Ok(report) => report.blind_spots,
        Err(error) => {
            return vec![Finding::warn("Audit", error, "Mount /proc, without hidepid.")];
        }
    };
    // UCX opens the GPU in this process and allocates nothing, so NVML is right to list nothing.
    let blind_spots = blind_spots.iter().filter(|spot| !spot.contains("NVML lists no memory"));
    // A blind spot that can be fixed names the fix in its second sentence.
    let fixable = blind_spots.filter_map(|spot| spot.split_once(". "));
    let findings: Vec<_> = fixable.map(|(found, fix)| Finding::warn("Audit", found, fix)).collect();
    if findings.is_empty() {
        vec![Finding::ok("Audit", "page faults and mmap calls can be traced")]
    } else {
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leaky_version_without_the_cure_and_a_limit_beside_a_device_are_warned_of() {
        let warns = |minor, has_workaround| {
            ucx(Ok(Version::new(1, minor, 1)), has_workaround).advice.is_some()
        };
        assert_eq!(
            [13, 16, 17, 20, 22].map(|minor| warns(minor, false)),
            [false, false, true, true, false]
        );
        assert!(!warns(20, true));
        let limits = [(None, true), (Some(8 << 20), false), (Some(8 << 20), true)];
        assert_eq!(
            limits.map(|(limit, device)| locked_memory(limit, device).advice.is_some()),
            [false, false, true]
        );
    }
}
