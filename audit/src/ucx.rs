//! Which UCX a process has loaded, and whether that has the known leak. A wheel such as NIXL's
//! brings its own copy, which may differ from the system's.

use std::{collections::HashMap, ops::RangeInclusive};

use object::{Object, ObjectSection, ObjectSymbol, ReadCache};
use serde::Serialize;

use crate::{
    Process,
    procfs::{
        maps::Mapping,
        memory::{read_memory, read_word},
    },
    text::printable,
};

/// These minor versions of UCX 1 queue every `munmap` of a process that seldom calls into UCX.
const LEAKY_MINORS: RangeInclusive<u32> = 17..=20;
const VARIABLES_MAX: u64 = 4096;
const RODATA_BYTES_MAX: u64 = 16 << 20;

/// A copy of UCX in one process.
#[derive(Clone, Debug, Serialize)]
pub struct Ucx {
    /// The process.
    pub pid: u32,
    /// The path of `libucp`, as the process sees it.
    pub path: String,
    /// Such as `1.20.0`, if the library could be read.
    pub version: Option<String>,
    /// Whether this version has the leak of the registration cache's invalidation queue.
    pub has_known_leak: Option<bool>,
    /// The variable in the process's environment that prevents that leak, with its value.
    pub mitigation: Option<String>,
}

/// Remembers each process's copies, so that a library is read only when it is first seen.
#[derive(Default)]
pub(crate) struct UcxFinder(HashMap<(u32, u64), Ucx>);

impl UcxFinder {
    pub(crate) fn on_mappings(&mut self, pid: u32, mappings: &[Mapping]) {
        for mapping in mappings.iter().filter(|mapping| mapping.is_library("libucp")) {
            let Some(path) = &mapping.code else { continue };
            self.0.entry((pid, mapping.file.1)).or_insert_with(|| {
                let version = version(pid, mapping);
                Ucx {
                    pid,
                    path: printable(&path.to_string_lossy()),
                    version: version.map(|(minor, patch)| format!("1.{minor}.{patch}")),
                    has_known_leak: version.map(|(minor, _)| LEAKY_MINORS.contains(&minor)),
                    mitigation: environment(pid, mappings)
                        .into_iter()
                        .find(|setting| prevents_leak(setting)),
                }
            });
        }
    }

    /// The copies in these processes. Those of other processes are forgotten.
    pub(crate) fn copies(&mut self, processes: &[Process]) -> Vec<Ucx> {
        self.0.retain(|(pid, _), _| processes.iter().any(|process| process.pid == *pid));
        let mut copies: Vec<_> = self.0.values().cloned().collect();
        copies.sort_by_key(|copy| (copy.pid, copy.path.clone()));
        copies
    }
}

/// The minor and patch version. `ucp_get_version_string` returns a constant, which is found in the
/// file: loading the library to call it would run the target's code here.
fn version(pid: u32, mapping: &Mapping) -> Option<(u32, u32)> {
    let cache = ReadCache::new(mapping.open(pid)?);
    let elf = object::File::parse(&cache).ok()?;
    let constants =
        elf.section_by_name(".rodata").filter(|section| section.size() <= RODATA_BYTES_MAX)?;
    constants.data().ok()?.split(|&byte| byte == 0).find_map(|text| {
        // Other constants may lie just before the string, with no zero in between.
        let mut parts = text.rsplitn(3, |&byte| byte == b'.');
        let mut number = || str::from_utf8(parts.next()?).ok()?.parse().ok();
        let patch = number()?;
        let minor = number()?;
        let before = parts.next()?.strip_suffix(b"1")?;
        (!before.ends_with(b".")).then_some((minor, patch))
    })
}

fn prevents_leak(setting: &str) -> bool {
    let Some((name, value)) = setting.split_once('=') else { return false };
    let value = value.to_ascii_lowercase();
    match name {
        "UCX_RCACHE_MAX_UNRELEASED" => value.starts_with(|first: char| first.is_ascii_digit()),
        "UCX_MEM_MMAP_HOOK_MODE" => value == "none",
        "UCX_RCACHE_ENABLE" => ["n", "no", "off", "0"].contains(&&*value),
        _ => false,
    }
}

/// The first 64 bytes of each variable in the process's environment.
///
/// vLLM sets its variables after it has started, and `/proc/PID/environ` does not show those. So
/// that file is used only if the process's memory cannot be read.
fn environment(pid: u32, mappings: &[Mapping]) -> Vec<String> {
    let text = |bytes: &[u8]| printable(&String::from_utf8_lossy(bytes));
    let Some(list) = environ_address(pid, mappings).and_then(|address| read_word(pid, address))
    else {
        let bytes = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        return bytes.split(|&byte| byte == 0).map(text).collect();
    };
    let variable = |pointer| {
        let mut bytes = [0; 64];
        let _ = read_memory(pid, pointer, &mut bytes);
        text(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
    };
    let pointers =
        (0..VARIABLES_MAX).map_while(|index| read_word(pid, list.wrapping_add(8 * index)));
    pointers.take_while(|&pointer| pointer != 0).map(variable).collect()
}

/// The address of `environ`. It is in libc, unless the executable has its own copy.
fn environ_address(pid: u32, mappings: &[Mapping]) -> Option<u64> {
    let executable = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let in_executable = mappings.iter().find(|mapping| mapping.code.as_ref() == Some(&executable));
    let in_libc = mappings.iter().find(|mapping| mapping.is_library("libc"));
    in_executable.into_iter().chain(in_libc).find_map(|mapping| {
        let cache = ReadCache::new(mapping.open(pid)?);
        let elf = object::File::parse(&cache).ok()?;
        let is_environ = |name| matches!(name, Ok("environ" | "__environ"));
        let symbol = elf
            .dynamic_symbols()
            .find(|symbol| !symbol.is_undefined() && is_environ(symbol.name()))?;
        let text = elf.section_by_name(".text")?;
        let text_in_memory =
            mapping.range.start.wrapping_add(text.file_range()?.0).wrapping_sub(mapping.offset);
        Some(text_in_memory.wrapping_sub(text.address()).wrapping_add(symbol.address()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limit_on_the_queue_or_a_disabled_cache_prevents_the_leak() {
        for setting in
            ["UCX_RCACHE_MAX_UNRELEASED=1024", "UCX_MEM_MMAP_HOOK_MODE=NONE", "UCX_RCACHE_ENABLE=n"]
        {
            assert!(prevents_leak(setting), "{setting}");
        }
        for setting in ["UCX_RCACHE_MAX_UNRELEASED=inf", "UCX_RCACHE_ENABLE=try", "OTHER=1024", ""]
        {
            assert!(!prevents_leak(setting), "{setting}");
        }
    }
}
