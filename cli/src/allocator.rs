//! Sets up jemalloc to return memory soon after a burst, and exports its statistics.
#![allow(unsafe_code, reason = "jemalloc reads its options from an exported symbol")]

use metrics::gauge;
use tikv_jemalloc_ctl::{epoch, stats};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

// SAFETY: jemalloc declares this symbol weak, as a pointer to a C string, which this is.
#[unsafe(export_name = "_rjem_malloc_conf")]
static OPTIONS: &[u8; 43] = b"background_thread:true,dirty_decay_ms:1000\0";

pub(crate) fn publish_gauges() {
    // jemalloc caches its statistics, and refreshes them only when the epoch advances.
    if let (Ok(_), Ok(allocated), Ok(resident)) =
        (epoch::advance(), stats::allocated::read(), stats::resident::read())
    {
        gauge!("kvgate_allocator_allocated_bytes").set(allocated as f64);
        gauge!("kvgate_allocator_resident_bytes").set(resident as f64);
    }
}
