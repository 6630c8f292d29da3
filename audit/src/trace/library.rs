//! One ELF file of the target: its unwind tables, and its functions' names.
//!
//! Files are read and never mapped, because a mapped file that is truncated would raise SIGBUS
//! here.

use std::{collections::BTreeMap, fs::File, ops::Range, rc::Rc};

use framehop::ExplicitModuleSectionInfo;
use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, NativeEndian,
    UnwindSection, Vendor,
};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

use crate::{procfs::maps::Mapping, text::printable};

/// A library's number in the high 32 bits, and a virtual address in that library in the low 32. The
/// same code thus has the same value wherever it is loaded, and one unwinder serves all processes.
pub(super) type CodeAddress = u64;
pub(super) type Bytes = Rc<[u8]>;
type Table<'a> = EndianSlice<'a, NativeEndian>;

#[derive(Default)]
pub(super) struct Library {
    pub(super) name: String,
    /// Kept open, so that names can be read after the target has gone.
    file: Option<File>,
    /// Each segment's range in the file, and its virtual address.
    segments: Vec<(Range<u64>, u64)>,
    /// `.eh_frame` and its index, with their addresses.
    pub(super) tables: ExplicitModuleSectionInfo<Bytes>,
}

impl Library {
    /// Loads the unwind tables, and subtracts their size from `budget_bytes`. If the file cannot be
    /// read, the library has only its name.
    pub(super) fn load(pid: u32, mapping: &Mapping, budget_bytes: &mut u64) -> Self {
        let mut library = Self { name: mapping.library(), ..Self::default() };
        let Some(file) = mapping.open(pid) else { return library };
        let cache = ReadCache::new(&file);
        let Ok(elf) = object::File::parse(&cache) else { return library };
        let file_range = |(offset, len): (u64, u64)| offset..offset.saturating_add(len);
        library.segments = elf
            .segments()
            .map(|segment| (file_range(segment.file_range()), segment.address()))
            .collect();
        let mut section = |name| {
            let section = elf.section_by_name(name)?;
            *budget_bytes = budget_bytes.checked_sub(section.size())?;
            let addresses = file_range((section.address(), section.size()));
            Some((addresses, Bytes::from(section.data().ok()?)))
        };
        let tables = &mut library.tables;
        (tables.eh_frame_svma, tables.eh_frame) = section(".eh_frame").unzip();
        (tables.eh_frame_hdr_svma, tables.eh_frame_hdr) = section(".eh_frame_hdr").unzip();
        library.file = Some(file);
        library
    }

    /// Converts an offset in the file to the virtual address that its symbols and unwind tables
    /// use.
    pub(super) fn address_of(&self, offset: u64) -> u64 {
        let segment = self.segments.iter().find(|(file_range, _)| file_range.contains(&offset));
        segment
            .map_or(offset, |(file_range, address)| address.wrapping_add(offset - file_range.start))
    }

    /// Names the function at each address, in one pass over the symbols, which are not kept.
    pub(super) fn functions(&self, addresses: impl Iterator<Item = u64>) -> BTreeMap<u64, String> {
        let mut names: BTreeMap<u64, Option<String>> =
            addresses.map(|address| (address, None)).collect();
        let cache = self.file.as_ref().map(ReadCache::new);
        if let Some(elf) = cache.as_ref().and_then(|cache| object::File::parse(cache).ok()) {
            // Exported names first: they are the ones that people know.
            let symbols = elf.dynamic_symbols().chain(elf.symbols());
            for symbol in symbols.filter(|symbol| symbol.kind() == SymbolKind::Text) {
                let extent = symbol.address()..symbol.address().saturating_add(symbol.size());
                for (_, name) in names.range_mut(extent).filter(|(_, name)| name.is_none()) {
                    *name = symbol.name().ok().map(demangle);
                }
            }
        }
        let unnamed = |address| format!("{:#x}", self.function_start(address).unwrap_or(address));
        names.into_iter().map(|(at, name)| (at, name.unwrap_or_else(|| unnamed(at)))).collect()
    }

    /// Finds where the function at `address` starts, from the unwind tables, which stripping keeps.
    fn function_start(&self, address: u64) -> Option<u64> {
        Some(self.frame_description(address)?.2.initial_address())
    }

    /// The entry of `.eh_frame` for the function at `address`, with what is needed to evaluate it.
    pub(super) fn frame_description(
        &self,
        address: u64,
    ) -> Option<(EhFrame<Table<'_>>, BaseAddresses, FrameDescriptionEntry<Table<'_>>)> {
        let tables = &self.tables;
        let bases = BaseAddresses::default()
            .set_eh_frame(tables.eh_frame_svma.as_ref()?.start)
            .set_eh_frame_hdr(tables.eh_frame_hdr_svma.as_ref()?.start);
        let index = EhFrameHdr::new(tables.eh_frame_hdr.as_ref()?, NativeEndian);
        let index = index.parse(&bases, 8).ok()?;
        let mut frames = EhFrame::new(tables.eh_frame.as_ref()?, NativeEndian);
        // This only lets gimli accept the instruction for signed return addresses.
        frames.set_vendor(Vendor::AArch64);
        let entry =
            index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset);
        Some((frames, bases, entry.ok()?))
    }
}

fn demangle(symbol: &str) -> String {
    let rust = rustc_demangle::try_demangle(symbol).ok().map(|name| format!("{name:#}"));
    let cpp = || {
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"))?;
        parsed.demangle_with_options(&options).ok().map(without_template_arguments)
    };
    printable(rust.or_else(cpp).as_deref().unwrap_or(symbol))
}

/// Removes C++ template arguments, which can be pages long. A name with unbalanced brackets, such
/// as `operator<`, is returned unchanged.
fn without_template_arguments(name: String) -> String {
    let mut depth = 0_i32;
    let is_outside = |character: &char| {
        depth -= i32::from(*character == '>');
        let is_outside = depth <= 0;
        depth += i32::from(*character == '<');
        is_outside
    };
    let short = name.chars().filter(is_outside).collect();
    if depth == 0 { short } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_demangled() {
        let names = ["_ZN3c109alloc_cpuEm", "_ZN4core3ptr5write17h0123456789abcdefE", "f", "_Z"];
        assert_eq!(names.map(demangle), ["c10::alloc_cpu", "core::ptr::write", "f", "_Z"]);
        let templates = ["_ZN1aIN1bIiEEE1fIlEEvv", "_ZN1aIiEltEi"];
        assert_eq!(templates.map(demangle), ["a<>::f<>", "a<int>::operator<"]);
    }
}
