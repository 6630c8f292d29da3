//! Turns registers and a copy of the stack into frames, by `.eh_frame`.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    rc::Rc,
};

use framehop::{
    FrameAddress, Module, Unwinder as _,
    x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64},
};

use super::{
    library::{Bytes, Library},
    record::Sample,
};
use crate::{
    Frame,
    procfs::{
        maps::{self, Mapping},
        tree::PROCESSES_MAX,
    },
    throttle::Throttle,
};

const FRAMES_MAX: usize = 32;
const LIBRARIES_MAX: usize = 512;
const TABLE_BYTES_MAX: u64 = 256 << 20;

/// A library's number in the high 32 bits, and a virtual address in that library in the low 32. The
/// same code thus has the same value wherever it is loaded, and one unwinder serves all processes.
pub(super) type CodeAddress = u64;
/// The innermost frame first.
pub(super) type Stack = Rc<[CodeAddress]>;
/// Stands for code that is not mapped from a file, such as a JIT's.
const UNKNOWN_CODE: CodeAddress = 1;

/// One process's executable mappings.
struct ProcessCode {
    code: Vec<Mapping>,
    maps_reload: Throttle,
}

pub(super) struct Unwinder {
    unwinder: UnwinderX86_64<Bytes>,
    cache: CacheX86_64,
    processes: HashMap<u32, ProcessCode>,
    /// A library's number is its index here plus 1.
    libraries: Vec<Library>,
    numbers: HashMap<u64, Vec<(PathBuf, u64)>>,
    budget_bytes: u64,
}

impl Unwinder {
    pub(super) fn new() -> Self {
        Self {
            unwinder: UnwinderX86_64::new(),
            cache: CacheX86_64::new(),
            processes: HashMap::new(),
            libraries: Vec::new(),
            numbers: HashMap::new(),
            budget_bytes: TABLE_BYTES_MAX,
        }
    }

    pub(super) fn on_mappings(&mut self, pid: u32, mappings: &[Mapping]) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.code =
                mappings.iter().filter(|mapping| mapping.code.is_some()).cloned().collect();
        }
    }

    pub(super) fn retain_processes(&mut self, is_alive: impl Fn(u32) -> bool) {
        self.processes.retain(|&pid, _| is_alive(pid));
    }

    pub(super) fn unwind(&mut self, sample: &Sample<'_>) -> Stack {
        let start = sample.registers;
        let mut registers = UnwindRegsX86_64::new(start.ip, start.sp, start.bp);
        let mut read = |address: u64| {
            let bytes = sample.stack.get(address.checked_sub(start.sp).ok_or(())? as usize..);
            bytes.and_then(<[u8]>::first_chunk).map(|word| u64::from_ne_bytes(*word)).ok_or(())
        };
        let mut addresses = vec![self.code_address(sample.pid, start.ip)];
        let mut frame = FrameAddress::from_instruction_pointer(addresses[0]);
        while addresses.len() < FRAMES_MAX
            && let Ok(Some(caller @ 1..)) =
                self.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read)
        {
            // A return address may lie past the end of its function, so the call's own address is
            // used.
            let call = self.code_address(sample.pid, caller - 1);
            let Some(next) = FrameAddress::from_return_address(call + 1) else { break };
            addresses.push(call);
            frame = next;
        }
        while addresses.len() > 1
            && addresses.pop_if(|code_address| *code_address == UNKNOWN_CODE).is_some()
        {}
        addresses.into()
    }

    fn code_address(&mut self, pid: u32, address: u64) -> CodeAddress {
        if self.processes.len() >= PROCESSES_MAX && !self.processes.contains_key(&pid) {
            return UNKNOWN_CODE;
        }
        let new = || ProcessCode { code: Vec::new(), maps_reload: Throttle::new(0.05, 0.02) };
        let process = self.processes.entry(pid).or_insert_with(new);
        // An unknown address may be in a library that was loaded since the mappings were last read.
        if maps::containing(&process.code, address).is_none()
            && let Some(run) = process.maps_reload.begin()
        {
            process.code = maps::without_sizes(pid).unwrap_or_default();
            process.code.retain(|mapping| mapping.code.is_some());
            process.maps_reload.end(run);
        }
        let Some(mapping @ Mapping { code: Some(code), .. }) =
            maps::containing(&process.code, address)
        else {
            return UNKNOWN_CODE;
        };
        let known = self.numbers.get(&code.inode).into_iter().flatten();
        let number = match known.into_iter().find(|(path, _)| *path == code.path) {
            Some(&(_, number)) => number,
            None if self.libraries.len() == LIBRARIES_MAX => return UNKNOWN_CODE,
            None => {
                let library = Library::load(pid, mapping, code, &mut self.budget_bytes);
                let number = self.libraries.len() as u64 + 1;
                let name = String::new();
                let addresses = number << 32..(number + 1) << 32;
                let module = Module::new(name, addresses, number << 32, library.unwind_tables());
                self.unwinder.add_module(module);
                self.libraries.push(library);
                self.numbers.entry(code.inode).or_default().push((code.path.clone(), number));
                number
            }
        };
        let offset = (address - mapping.range.start).wrapping_add(code.offset);
        let own_address = self.libraries[number as usize - 1].address_of(offset);
        u32::try_from(own_address).map_or(UNKNOWN_CODE, |low| number << 32 | u64::from(low))
    }

    pub(super) fn frames(&self, wanted: &BTreeSet<CodeAddress>) -> HashMap<CodeAddress, Frame> {
        let unknown = Frame { function: "?".into(), library: "unknown".into() };
        let mut frames = HashMap::from([(UNKNOWN_CODE, unknown)]);
        for (library, base) in self.libraries.iter().zip((1..).map(|number: u64| number << 32)) {
            let mut addresses =
                wanted.range(base..base + (1 << 32)).map(|address| address - base).peekable();
            if addresses.peek().is_some() {
                frames.extend(library.functions(addresses).into_iter().map(
                    |(address, function)| {
                        (base + address, Frame { function, library: library.name.clone() })
                    },
                ));
            }
        }
        frames
    }

    /// The libraries that have no unwind tables. A stack may end early at one of their frames.
    pub(super) fn libraries_without_tables(&self) -> impl Iterator<Item = &str> {
        self.libraries
            .iter()
            .filter(|library| !library.can_unwind())
            .map(|library| library.name.as_str())
    }
}
