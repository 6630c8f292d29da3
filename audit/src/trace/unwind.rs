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
    aarch64::Aarch64,
    library::{Bytes, CodeAddress, Library},
    record::{Arch, Registers},
};
use crate::{
    Frame,
    procfs::{
        maps::{self, Mapping},
        tree::PROCESSES_MAX,
    },
    throttle::Throttle,
};

const FRAMES_MAX: usize = 128;
const LIBRARIES_MAX: usize = 512;
const TABLE_BYTES_MAX: u64 = 256 << 20;

/// The innermost frame first.
pub(super) type Stack = Rc<[CodeAddress]>;
/// Stands for code that is not mapped from a file, such as a JIT's.
const UNKNOWN_CODE: CodeAddress = 1;

/// One process's executable mappings.
struct ProcessCode {
    code: Vec<Mapping>,
    maps_reload: Throttle,
}

impl ProcessCode {
    fn new() -> Self {
        Self { code: Vec::new(), maps_reload: Throttle::new(0.05, 0.02) }
    }
}

pub(super) struct Unwinder {
    arch: Arch,
    x86_64: UnwinderX86_64<Bytes>,
    x86_64_cache: CacheX86_64,
    aarch64: Aarch64,
    processes: HashMap<u32, ProcessCode>,
    /// A library's number is its index here plus 1.
    libraries: Vec<Library>,
    /// The path and the number of each library, by inode.
    numbers: HashMap<u64, Vec<(PathBuf, u64)>>,
    budget_bytes: u64,
}

impl Unwinder {
    pub(super) fn new(arch: Arch) -> Self {
        Self {
            arch,
            x86_64: UnwinderX86_64::new(),
            x86_64_cache: CacheX86_64::new(),
            aarch64: Aarch64::default(),
            processes: HashMap::new(),
            libraries: Vec::new(),
            numbers: HashMap::new(),
            budget_bytes: TABLE_BYTES_MAX,
        }
    }

    pub(super) fn on_mappings(&mut self, pid: u32, mappings: &[Mapping]) {
        self.processes.entry(pid).or_insert_with(ProcessCode::new).code =
            mappings.iter().filter(|mapping| mapping.code.is_some()).cloned().collect();
    }

    pub(super) fn retain_processes(&mut self, is_alive: impl Fn(u32) -> bool) {
        self.processes.retain(|&pid, _| is_alive(pid));
    }

    /// `stack` is a copy of the stack from the stack pointer upwards.
    pub(super) fn unwind(&mut self, pid: u32, start: Registers, stack: &[u8]) -> Stack {
        let read = |address: u64| {
            let bytes = stack.get(address.checked_sub(start.sp)? as usize..)?;
            bytes.first_chunk().copied().map(u64::from_ne_bytes)
        };
        let mut registers = start;
        let mut addresses = vec![self.code_address(pid, start.ip)];
        while addresses.len() < FRAMES_MAX
            && let Some(return_address @ 1..) = self.step(&addresses, &mut registers, read)
        {
            // A return address may lie past the end of its function, so the call's own address is
            // used.
            addresses.push(self.code_address(pid, return_address - 1));
        }
        while addresses.len() > 1
            && addresses.pop_if(|code_address| *code_address == UNKNOWN_CODE).is_some()
        {}
        addresses.into()
    }

    /// Unwinds the last of `addresses`: changes `registers` to its caller's, and returns the return
    /// address.
    fn step(
        &mut self,
        addresses: &[CodeAddress],
        registers: &mut Registers,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        let &address = addresses.last()?;
        if self.arch == Arch::Aarch64 {
            let library = self.libraries.get((address >> 32).wrapping_sub(1) as usize);
            return self.aarch64.step(library, address, registers, read);
        }
        let frame = match addresses {
            [_] => FrameAddress::from_instruction_pointer(address),
            _ => FrameAddress::from_return_address(address + 1)?,
        };
        let mut unwound = UnwindRegsX86_64::new(registers.ip, registers.sp, registers.fp);
        let mut read = |address| read(address).ok_or(());
        let caller =
            self.x86_64.unwind_frame(frame, &mut unwound, &mut self.x86_64_cache, &mut read);
        *registers =
            Registers { ip: unwound.ip(), sp: unwound.sp(), fp: unwound.bp(), ..*registers };
        caller.ok()?
    }

    fn code_address(&mut self, pid: u32, address: u64) -> CodeAddress {
        if self.processes.len() >= PROCESSES_MAX && !self.processes.contains_key(&pid) {
            return UNKNOWN_CODE;
        }
        let process = self.processes.entry(pid).or_insert_with(ProcessCode::new);
        // An unknown address may be in a library that was loaded since the mappings were last read.
        if maps::containing(&process.code, address).is_none()
            && let Some(run) = process.maps_reload.begin()
        {
            process.code = maps::without_sizes(pid).unwrap_or_default();
            process.code.retain(|mapping| mapping.code.is_some());
            process.maps_reload.end(run);
        }
        let Some(mapping @ Mapping { code: Some(path), file: (_, inode), .. }) =
            maps::containing(&process.code, address)
        else {
            return UNKNOWN_CODE;
        };
        let mut known = self.numbers.get(inode).into_iter().flatten();
        let number = match known.find(|(known, _)| known == path) {
            Some(&(_, number)) => number,
            None if self.libraries.len() == LIBRARIES_MAX => return UNKNOWN_CODE,
            None => {
                let library = Library::load(pid, mapping, &mut self.budget_bytes);
                let number = self.libraries.len() as u64 + 1;
                let name = String::new();
                let addresses = number << 32..(number + 1) << 32;
                let module = Module::new(name, addresses, number << 32, library.tables.clone());
                self.x86_64.add_module(module);
                self.libraries.push(library);
                self.numbers.entry(*inode).or_default().push((path.clone(), number));
                number
            }
        };
        let offset = (address - mapping.range.start).wrapping_add(mapping.offset);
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
        let lacking = self.libraries.iter().filter(|library| library.tables.eh_frame.is_none());
        lacking.map(|library| library.name.as_str())
    }
}
