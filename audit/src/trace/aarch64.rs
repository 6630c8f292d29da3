//! Unwinds aarch64 stacks by `.eh_frame`.
//!
//! `framehop` is not used here, because it cannot parse the tables of functions that sign their
//! return address. Distributions for Grace hosts build all their libraries that way.

use std::collections::HashMap;

use gimli::{AArch64, CfaRule, Register, RegisterRule, UnwindContext};

use super::{
    library::{CodeAddress, Library},
    record::Registers,
};

/// A signed return address has its signature in the bits above these.
const ADDRESS_MASK: u64 = (1 << 48) - 1;
const RULES_MAX: usize = 1 << 16;

/// How to restore the caller's registers at one instruction.
#[derive(Clone, Copy)]
struct Rule {
    /// The caller's stack pointer is this register plus `offset`.
    base: Register,
    offset: i64,
    /// Where the frame pointer is saved, from the caller's stack pointer.
    saved_fp: Option<i64>,
    /// Where the return address is saved. If it is not, it is still in the link register.
    saved_lr: Option<i64>,
}

#[derive(Default)]
pub(super) struct Aarch64 {
    rules: HashMap<CodeAddress, Option<Rule>>,
    context: Box<UnwindContext<usize>>,
}

impl Aarch64 {
    /// Changes `registers` to the caller's, and returns the return address.
    pub(super) fn step(
        &mut self,
        library: Option<&Library>,
        address: CodeAddress,
        registers: &mut Registers,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        if self.rules.len() == RULES_MAX {
            self.rules.clear();
        }
        let look_up = || find_rule(library?, address & u64::from(u32::MAX), &mut self.context);
        let rule = (*self.rules.entry(address).or_insert_with(look_up))?;
        let base = if rule.base == AArch64::SP { registers.sp } else { registers.fp };
        registers.sp = base.checked_add_signed(rule.offset)?;
        let saved = |offset| read(registers.sp.checked_add_signed(offset)?);
        // Only the innermost frame can have its return address in the link register.
        let link_register = std::mem::take(&mut registers.lr);
        let return_address = rule.saved_lr.map_or(Some(link_register), saved)?;
        registers.fp = rule.saved_fp.map_or(Some(registers.fp), saved)?;
        Some(return_address & ADDRESS_MASK)
    }
}

fn find_rule(library: &Library, address: u64, context: &mut UnwindContext<usize>) -> Option<Rule> {
    let (frames, bases, entry) = library.frame_description(address)?;
    let row = entry.unwind_info_for_address(&frames, &bases, context, address).ok()?;
    let &CfaRule::RegisterAndOffset { register: base @ (AArch64::SP | AArch64::X29), offset } =
        row.cfa()
    else {
        return None;
    };
    let saved = |register| match row.register(register) {
        Some(RegisterRule::Offset(offset)) => Some(offset),
        _ => None,
    };
    Some(Rule { base, offset, saved_fp: saved(AArch64::X29), saved_lr: saved(AArch64::X30) })
}

#[cfg(test)]
mod tests {
    use crate::{
        procfs::maps::Mapping,
        trace::{
            record::{self, Arch, Probe, Record},
            unwind::Unwinder,
        },
    };

    const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/recorded/aarch64");
    const CODE: std::ops::Range<u64> = 0x40_0000..0x40_1000;

    #[test]
    fn a_recorded_stack_is_unwound_through_signed_and_frameless_functions() {
        let bytes = std::fs::read(format!("{RECORDED}/record.bin")).unwrap();
        let probe = Probe::SampledFault { period: 1 };
        let Some(Record::Sample(sample)) =
            record::parse(&bytes, Arch::Aarch64, |_| Some(probe)).next()
        else {
            panic!("a sample is expected")
        };
        let words = sample.stack.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        let mut return_addresses =
            words.filter(|word| CODE.contains(&(word & super::ADDRESS_MASK)));
        assert!(return_addresses.any(|address| !CODE.contains(&address)), "none is signed");

        // The program's code is shown to the unwinder as if this process had mapped it.
        let code = format!("{RECORDED}/program");
        let mapping = Mapping { range: CODE, code: Some(code.into()), ..Mapping::default() };
        let mut unwinder = Unwinder::new(Arch::Aarch64);
        unwinder.on_mappings(std::process::id(), &[mapping]);
        let stack = unwinder.unwind(std::process::id(), sample.registers, sample.stack);
        let frames = unwinder.frames(&stack.iter().copied().collect());
        let functions: Vec<_> = stack.iter().map(|address| &*frames[address].function).collect();
        assert_eq!(
            functions,
            ["leaf", "signs_its_return_address", "has_no_frame_pointer", "uses_alloca", "main"]
        );
    }
}
