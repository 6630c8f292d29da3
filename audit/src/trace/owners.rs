//! Groups stacks into owners. Allocators are skipped, so the owner is the code that requested
//! memory.

use std::collections::HashMap;

use super::{pages::StackUsage, unwind::CodeAddress};
use crate::{Frame, Owner};

const OWNERS_MAX: usize = 10;
/// Stacks that agree in this many frames, from the requesting frame outwards, have one owner.
const FRAMES_COMPARED: usize = 4;

/// Libraries that only get or fill memory for their callers. `libucm` holds UCX's hooks on `mmap`.
const RUNTIME_LIBRARIES: [&str; 13] = [
    "ld",
    "libc",
    "libc++",
    "libc++abi",
    "libgcc_s",
    "libjemalloc",
    "libmimalloc",
    "libpthread",
    "libstdc++",
    "libtbbmalloc",
    "libtcmalloc",
    "libtcmalloc_minimal",
    "libucm",
];
/// Functions of the same kind, for when they are linked statically into another file.
const RUNTIME_FUNCTIONS: [&str; 6] = ["mmap", "mremap", "syscall", "memcpy", "memmove", "memset"];
const RUNTIME_PREFIXES: [&str; 8] =
    ["__mem", "__rust", "operator new", "std::", "core::", "alloc::", "hashbrown::", "__gnu_cxx::"];
/// The entry points of allocators. Every frame that they call belongs to the allocator too.
const ALLOCATOR_ENTRIES: [&str; 11] = [
    "malloc",
    "calloc",
    "realloc",
    "mallocx",
    "rallocx",
    "memalign",
    "posix_memalign",
    "aligned_alloc",
    "__rust_alloc",
    "__rust_alloc_zeroed",
    "__rust_realloc",
];
const ALLOCATOR_PREFIXES: [&str; 7] = ["", "__libc_", "__rustc::", "_rjem_", "je_", "mi_", "tc_"];

fn is_runtime(frame: &Frame) -> bool {
    // Wheels add a hash to the name, as in libucm-1a2b3c4d.so.0.
    let stem = frame.library.split(['.', '-']).next().unwrap_or_default();
    let function = frame.function.trim_start_matches(['<', '&']);
    RUNTIME_LIBRARIES.contains(&stem)
        || RUNTIME_FUNCTIONS.contains(&function)
        || RUNTIME_PREFIXES.iter().any(|prefix| function.starts_with(prefix))
}

/// The index of the frame that requested the memory.
fn requester(stack: &[&Frame]) -> usize {
    let is_entry = |frame: &&Frame| {
        let mut names =
            ALLOCATOR_PREFIXES.iter().filter_map(|prefix| frame.function.strip_prefix(prefix));
        names.any(|name| ALLOCATOR_ENTRIES.contains(&name))
    };
    let outside = stack.iter().rposition(is_entry).map_or(0, |entry| entry + 1);
    (outside..stack.len()).find(|&at| !is_runtime(stack[at])).unwrap_or(0)
}

/// The owners of the memory that was retained from a window of `minutes`, largest first.
pub(super) fn rank(
    usages: &[StackUsage],
    frames: &HashMap<CodeAddress, Frame>,
    minutes: f64,
) -> Vec<Owner> {
    let stack_of =
        |usage: &StackUsage| usage.stack.iter().filter_map(|address| frames.get(address)).collect();
    let mut groups: HashMap<Vec<&Frame>, Vec<&StackUsage>> = HashMap::new();
    for usage in usages {
        let stack: Vec<_> = stack_of(usage);
        let requester = requester(&stack);
        let key = stack.into_iter().skip(requester).take(FRAMES_COMPARED).collect();
        groups.entry(key).or_default().push(usage);
    }
    let owners = groups.into_iter().filter_map(|(key, usages)| {
        let older: u64 = usages.iter().map(|usage| usage.bytes[0]).sum();
        let newer: u64 = usages.iter().map(|usage| usage.bytes[1]).sum();
        // A leak retains pages from both halves of the window. Memory that lives long but is freed
        // in the end has pages only from the newer half, so the older half caps the estimate.
        let bytes = (older + newer).min(4 * older);
        let heaviest = usages.iter().max_by_key(|usage| usage.bytes[0] + usage.bytes[1])?;
        let requester = key.first()?;
        let stack: Vec<_> = stack_of(heaviest);
        (bytes > 0).then(|| Owner {
            library: requester.library.clone(),
            function: requester.function.clone(),
            pid: heaviest.pid,
            bytes_per_min: bytes as f64 / minutes,
            samples: usages.iter().map(|usage| usage.samples).sum(),
            stack: stack.into_iter().cloned().collect(),
        })
    });
    let mut owners: Vec<_> = owners.collect();
    owners.sort_by(|left, right| right.bytes_per_min.total_cmp(&left.bytes_per_min));
    let least = owners.first().map_or(0.0, |first| first.bytes_per_min / 100.0);
    owners.retain(|owner| owner.bytes_per_min >= least);
    owners.truncate(OWNERS_MAX);
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_requester_owns_what_its_allocator_touched_and_young_memory_has_no_owner() {
        let frames = [
            ("0x9a0", "libc.so.6"),
            ("ucm_mmap", "libucm-1a2b.so.0"),
            ("<alloc::vec::Vec<T>>::push", "server"),
            ("remember", "libcache.so"),
            ("buffer", "server"),
            ("arena_bin_refill", "server"),
            ("_rjem_malloc", "server"),
        ];
        let frame = |(function, library): (&str, &str)| Frame {
            function: function.into(),
            library: library.into(),
        };
        let frames = (0..).zip(frames.map(frame)).collect();
        let usage =
            |stack: &[u64], bytes| StackUsage { pid: 1, stack: stack.into(), bytes, samples: 1 };
        let usages =
            [usage(&[0, 1, 3], [30, 30]), usage(&[5, 6, 2, 3], [20, 20]), usage(&[0, 4], [0, 900])];
        let [owner] = &rank(&usages, &frames, 0.5)[..] else { panic!("one owner is expected") };
        assert_eq!((&*owner.library, &*owner.function), ("libcache.so", "remember"));
        assert_eq!((owner.bytes_per_min, owner.samples, owner.stack.len()), (200.0, 2, 3));
    }
}
