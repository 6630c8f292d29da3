//! What a process tree holds at one moment.

use serde::Serialize;

use crate::{Registered, Trend};

/// The memory accounts of a process tree: what it holds, its limits, and the trend.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Accounts {
    /// The time since the audit began.
    pub seconds: f64,
    /// Whether every process has ended. The figures are then the last that were seen.
    pub has_ended: bool,
    /// The trend of `held_bytes`, or of registered memory if only that grows.
    #[serde(flatten)]
    pub trend: Trend,
    /// Memory that the kernel cannot reclaim: anonymous, shared and swapped. Each page counts once.
    pub held_bytes: u64,
    /// PSS, by kind of mapping.
    pub kinds: PssByKind,
    /// The size of the mappings of devices, which PSS mostly leaves out.
    pub device_mapped_bytes: u64,
    /// Growth within the trend's window for which no owner was found.
    pub unaccounted_bytes: u64,
    /// Whether page faults are being sampled now.
    pub is_tracing: bool,
    /// The memory limit, if there is one.
    #[serde(rename = "ceiling")]
    pub memory_limit: Option<MemoryLimit>,
    /// Memory that is registered for transfers.
    pub registered: Registered,
    /// Other things that can run out, each for the process that is nearest to its limit.
    pub limits: Vec<ResourceUsage>,
    /// The processes of the tree, starting with its root.
    pub processes: Vec<Process>,
}

/// PSS in bytes, by kind of mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PssByKind {
    /// Mapped files, and private copies of their pages.
    pub files: u64,
    /// Shared memory.
    pub shared: u64,
    /// The stacks of threads.
    pub stacks: u64,
    /// The regions in a `kvtransfer` ledger. They are subtracted from the mappings that contain
    /// them.
    pub registered: u64,
    /// `brk`, and glibc's arenas.
    pub heap: u64,
    /// All other anonymous memory.
    pub anonymous: u64,
}

impl PssByKind {
    /// Each kind's name and size. The kinds that change least come first, to lie lowest in a plot.
    pub fn named(&self) -> [(&'static str, u64); 6] {
        [
            ("files", self.files),
            ("shared", self.shared),
            ("stacks", self.stacks),
            ("registered", self.registered),
            ("heap", self.heap),
            ("anonymous", self.anonymous),
        ]
    }

    /// The whole PSS.
    pub fn total(&self) -> u64 {
        self.named().iter().map(|(_, bytes)| bytes).sum()
    }
}

/// A memory limit, and how near it is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MemoryLimit {
    /// The limit.
    pub limit_bytes: u64,
    /// The usage that counts against the limit. For a cgroup, that is its charge less the page
    /// cache.
    pub used_bytes: u64,
    /// The time until the limit is reached, if memory is growing.
    pub seconds_left: Option<f64>,
}

/// One process's use of something that can run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ResourceUsage {
    /// `mappings`, `pinned_bytes`, `descriptors` or `threads`.
    pub resource: &'static str,
    /// The process.
    pub pid: u32,
    /// How much it uses.
    pub used: u64,
    /// How much it may use, if that is limited.
    pub limit: Option<u64>,
}

impl ResourceUsage {
    pub(crate) fn share_used(&self) -> f64 {
        self.used as f64 / self.limit.unwrap_or(u64::MAX).max(1) as f64
    }
}

/// One process of the tree.
#[derive(Clone, Debug, Serialize)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its name.
    pub name: String,
    /// Its PSS, or its RSS if its mappings cannot be read.
    pub pss_bytes: u64,
    /// Its RSS.
    pub rss_bytes: u64,
}
