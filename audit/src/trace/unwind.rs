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
    pace::Pace,
    procfs::{
        maps::{self, Mapping},
        tree::PROCESSES_MAX,
    },
};

const FRAMES_MAX: usize = 32;
const LIBRARIES_MAX: usize = 512;
const TABLE_BYTES_MAX: u64 = 256 << 20;

/// A library's number in the high half and an address of its own in the low half. So one unwinder
/// serves all processes, and the same code has the same place wherever it is loaded.
pub(super) type Place = u64;
/// The innermost frame first.
pub(super) type Stack = Rc<[Place]>;
/// Code that comes from no file.
const NOWHERE: Place = 1;

/// One process's executable mappings.
struct Space {
    code: Vec<Mapping>,
    rereading: Pace,
}

pub(super) struct Unwinder {
    unwinder: UnwinderX86_64<Bytes>,
    cache: CacheX86_64,
    spaces: HashMap<u32, Space>,
    /// Numbered from 1.
    libraries: Vec<Library>,
    numbers: HashMap<u64, Vec<(PathBuf, u64)>>,
    budget_bytes: u64,
}

impl Unwinder {
    pub(super) fn new() -> Self {
        Self {
            unwinder: UnwinderX86_64::new(),
            cache: CacheX86_64::new(),
            spaces: HashMap::new(),
            libraries: Vec::new(),
            numbers: HashMap::new(),
            budget_bytes: TABLE_BYTES_MAX,
        }
    }

    pub(super) fn on_mappings(&mut self, pid: u32, mappings: &[Mapping]) {
        if let Some(space) = self.spaces.get_mut(&pid) {
            space.code = mappings.iter().filter(|it| it.code.is_some()).cloned().collect();
        }
    }

    pub(super) fn retain_processes(&mut self, is_alive: impl Fn(u32) -> bool) {
        self.spaces.retain(|&pid, _| is_alive(pid));
    }

    pub(super) fn unwind(&mut self, sample: &Sample<'_>) -> Stack {
        let start = sample.registers;
        let mut registers = UnwindRegsX86_64::new(start.ip, start.sp, start.bp);
        let mut read = |address: u64| {
            let bytes = sample.stack.get(address.checked_sub(start.sp).ok_or(())? as usize..);
            bytes.and_then(<[u8]>::first_chunk).map(|word| u64::from_ne_bytes(*word)).ok_or(())
        };
        let mut places = vec![self.place(sample.pid, start.ip)];
        let mut frame = FrameAddress::from_instruction_pointer(places[0]);
        while places.len() < FRAMES_MAX
            && let Ok(Some(caller @ 1..)) =
                self.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read)
        {
            // A return address may lie past the end of its function. The call does not.
            let call = self.place(sample.pid, caller - 1);
            let Some(next) = FrameAddress::from_return_address(call + 1) else { break };
            places.push(call);
            frame = next;
        }
        while places.len() > 1 && places.pop_if(|place| *place == NOWHERE).is_some() {}
        places.into()
    }

    fn place(&mut self, pid: u32, address: u64) -> Place {
        if self.spaces.len() >= PROCESSES_MAX && !self.spaces.contains_key(&pid) {
            return NOWHERE;
        }
        let new = || Space { code: Vec::new(), rereading: Pace::new(0.05, 0.02) };
        let space = self.spaces.entry(pid).or_insert_with(new);
        // It may lie in a library that was loaded a moment ago.
        if maps::containing(&space.code, address).is_none()
            && let Some(turn) = space.rereading.begin()
        {
            space.code = maps::without_sizes(pid).unwrap_or_default();
            space.code.retain(|mapping| mapping.code.is_some());
            space.rereading.end(turn);
        }
        let Some(mapping @ Mapping { code: Some(code), .. }) =
            maps::containing(&space.code, address)
        else {
            return NOWHERE;
        };
        let known = self.numbers.get(&code.inode).into_iter().flatten();
        let number = match known.into_iter().find(|(path, _)| *path == code.path) {
            Some(&(_, number)) => number,
            None if self.libraries.len() == LIBRARIES_MAX => return NOWHERE,
            None => {
                let library = Library::load(pid, mapping, code, &mut self.budget_bytes);
                let number = self.libraries.len() as u64 + 1;
                let (name, places) = (String::new(), number << 32..(number + 1) << 32);
                let module = Module::new(name, places, number << 32, library.unwind_tables());
                self.unwinder.add_module(module);
                self.libraries.push(library);
                self.numbers.entry(code.inode).or_default().push((code.path.clone(), number));
                number
            }
        };
        let offset = (address - mapping.range.start).wrapping_add(code.offset);
        let own_address = self.libraries[number as usize - 1].address_of(offset);
        u32::try_from(own_address).map_or(NOWHERE, |low| number << 32 | u64::from(low))
    }

    pub(super) fn frames(&self, places: &BTreeSet<Place>) -> HashMap<Place, Frame> {
        let unknown = Frame { function: "?".into(), library: "unknown".into() };
        let mut frames = HashMap::from([(NOWHERE, unknown)]);
        for (library, base) in self.libraries.iter().zip((1..).map(|number: u64| number << 32)) {
            let mut addresses = places.range(base..base + (1 << 32)).map(|it| it - base).peekable();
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

    /// Libraries at which stacks may break off.
    pub(super) fn opaque_libraries(&self) -> impl Iterator<Item = &str> {
        self.libraries.iter().filter(|it| !it.can_unwind()).map(|it| it.name.as_str())
    }
}
