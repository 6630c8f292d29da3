//! Groups stacks into owners, looking through allocators to the code that asked.

use std::collections::HashMap;

use super::{pages::Share, unwind::Place};
use crate::{Frame, Owner};

const OWNERS_MAX: usize = 10;
/// Stacks that agree in this many frames, from the asking one outwards, have one owner.
const FRAMES_COMPARED: usize = 4;

/// Libraries that only get or fill memory for their callers. `libucm` holds UCX's hooks on `mmap`.
const PLUMBING_LIBRARIES: [&str; 13] = [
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
/// The same, where it is linked into another file.
const PLUMBING_FUNCTIONS: [&str; 6] = ["mmap", "mremap", "syscall", "memcpy", "memmove", "memset"];
const PLUMBING_PREFIXES: [&str; 8] =
    ["__mem", "__rust", "operator new", "std::", "core::", "alloc::", "hashbrown::", "__gnu_cxx::"];
/// Whatever these call is an allocator's own, under whichever name.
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

fn is_plumbing(frame: &Frame) -> bool {
    // Wheels add a hash to the name, as in libucm-1a2b3c4d.so.0.
    let stem = frame.library.split(['.', '-']).next().unwrap_or_default();
    let function = frame.function.trim_start_matches(['<', '&']);
    PLUMBING_LIBRARIES.contains(&stem)
        || PLUMBING_FUNCTIONS.contains(&function)
        || PLUMBING_PREFIXES.iter().any(|prefix| function.starts_with(prefix))
}

/// Where in the stack the code is that asked for the memory.
fn asker(stack: &[&Frame]) -> usize {
    let is_entry = |frame: &&Frame| {
        let mut names = ALLOCATOR_PREFIXES.iter().filter_map(|it| frame.function.strip_prefix(it));
        names.any(|name| ALLOCATOR_ENTRIES.contains(&name))
    };
    let outside = stack.iter().rposition(is_entry).map_or(0, |entry| entry + 1);
    (outside..stack.len()).find(|&at| !is_plumbing(stack[at])).unwrap_or(0)
}

/// The owners of what stayed from a window of `minutes`, largest first.
pub(super) fn rank(shares: &[Share], frames: &HashMap<Place, Frame>, minutes: f64) -> Vec<Owner> {
    let stack_of = |share: &Share| share.stack.iter().filter_map(|it| frames.get(it)).collect();
    let mut groups: HashMap<Vec<&Frame>, Vec<&Share>> = HashMap::new();
    for share in shares {
        let stack: Vec<_> = stack_of(share);
        let asker = asker(&stack);
        let key = stack.into_iter().skip(asker).take(FRAMES_COMPARED).collect();
        groups.entry(key).or_default().push(share);
    }
    let owners = groups.into_iter().filter_map(|(key, shares)| {
        let [older, newer] = [0, 1].map(|half| shares.iter().map(|it| it.bytes[half]).sum::<u64>());
        // A leak keeps its old pages too. Memory that is merely long in use has only new ones.
        let bytes = (older + newer).min(4 * older);
        let heaviest = shares.iter().max_by_key(|share| share.bytes[0] + share.bytes[1])?;
        let (asker, stack): (_, Vec<_>) = (key.first()?, stack_of(heaviest));
        (bytes > 0).then(|| Owner {
            library: asker.library.clone(),
            function: asker.function.clone(),
            pid: heaviest.pid,
            bytes_per_min: bytes as f64 / minutes,
            samples: shares.iter().map(|share| share.samples).sum(),
            stack: stack.into_iter().cloned().collect(),
        })
    });
    let mut owners: Vec<_> = owners.collect();
    owners.sort_by(|a, b| b.bytes_per_min.total_cmp(&a.bytes_per_min));
    let least = owners.first().map_or(0.0, |first| first.bytes_per_min / 100.0);
    owners.retain(|owner| owner.bytes_per_min >= least);
    owners.truncate(OWNERS_MAX);
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_asker_owns_what_its_allocator_touched_and_young_memory_has_no_owner() {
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
        let share = |stack: &[u64], bytes| Share { pid: 1, stack: stack.into(), bytes, samples: 1 };
        let shares =
            [share(&[0, 1, 3], [30, 30]), share(&[5, 6, 2, 3], [20, 20]), share(&[0, 4], [0, 900])];
        let [owner] = &rank(&shares, &frames, 0.5)[..] else { panic!("one owner is expected") };
        assert_eq!((&*owner.library, &*owner.function), ("libcache.so", "remember"));
        assert_eq!((owner.bytes_per_min, owner.samples, owner.stack.len()), (200.0, 2, 3));
    }
}
