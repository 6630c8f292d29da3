//! What a process tree holds at one moment.

use serde::Serialize;

use crate::{Registered, Trend};

/// The accounts of a process tree.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Accounts {
    /// The time since the audit began.
    pub seconds: f64,
    /// Whether every process has ended. The figures are then the last that were seen.
    pub has_ended: bool,
    /// The trend of `held_bytes`, or of what is registered if only that grows.
    #[serde(flatten)]
    pub trend: Trend,
    /// What the kernel cannot take back: anonymous, shared and swapped memory, each page once.
    pub held_bytes: u64,
    /// PSS, by kind of mapping.
    pub kinds: Kinds,
    /// The size of the mappings of devices, which PSS mostly leaves out.
    pub device_mapped_bytes: u64,
    /// Growth within the trend's window for which no owner was found.
    pub unaccounted_bytes: u64,
    /// Whether page faults are being sampled now.
    pub is_tracing: bool,
    /// The memory limit, if there is one.
    pub ceiling: Option<Ceiling>,
    /// Memory that is registered for transfers.
    pub registered: Registered,
    /// Other things that can run out, each for the process that is nearest to its limit.
    pub limits: Vec<Limit>,
    /// The tree, its root first.
    pub processes: Vec<Process>,
}

/// PSS in bytes, partitioned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Kinds {
    /// Mapped files, and private copies of their pages.
    pub files: u64,
    /// Shared memory.
    pub shared: u64,
    /// The stacks of threads.
    pub stacks: u64,
    /// The regions of a ledger, cut out of the mappings that hold them.
    pub registered: u64,
    /// `brk`, and glibc's arenas.
    pub heap: u64,
    /// All other anonymous memory.
    pub anonymous: u64,
}

impl Kinds {
    /// Each kind's name and size, the steadiest first.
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
pub struct Ceiling {
    /// The limit.
    pub limit_bytes: u64,
    /// What counts against it. In a cgroup, that is all its processes' memory but the page cache.
    pub used_bytes: u64,
    /// When it will be reached, if memory is growing.
    pub seconds_left: Option<f64>,
}

/// One process's use of something that can run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Limit {
    /// `mappings`, `pinned_bytes`, `descriptors` or `threads`.
    pub resource: &'static str,
    /// The process.
    pub pid: u32,
    /// How much it uses.
    pub used: u64,
    /// How much it may use, if that is limited.
    pub limit: Option<u64>,
}

impl Limit {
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
