//! One line of the accounts.

use serde::Serialize;

/// One process of the tree.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its name, or the first word of the title that it has given itself.
    pub name: String,
    /// Its PSS, or its RSS if its mappings cannot be read.
    pub pss_bytes: u64,
    /// Its RSS.
    pub rss_bytes: u64,
    /// Its memory on all GPUs, if NVML lists it.
    pub gpu_bytes: Option<u64>,
}
