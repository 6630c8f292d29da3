//! A process's mappings, from `smaps` or `maps`.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

/// glibc aligns each arena to this size, and reserves all of it.
const ARENA_BYTES: u64 = 64 << 20;
const GUARD_BYTES_MAX: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    Heap,
    #[default]
    Anonymous,
    Stack,
    File,
    Shared,
    Device,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Mapping {
    pub(crate) range: Range<u64>,
    pub(crate) kind: Kind,
    pub(crate) rss: u64,
    pub(crate) pss: u64,
    pub(crate) is_inaccessible: bool,
    pub(crate) code: Option<Box<Code>>,
}

/// Where an executable mapping comes from.
#[derive(Clone, Debug)]
pub(crate) struct Code {
    pub(crate) path: PathBuf,
    pub(crate) inode: u64,
    pub(crate) offset: u64,
}

impl Mapping {
    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// Reads `smaps`. That is slow, because the kernel walks every page table for the sizes.
pub(crate) fn with_sizes(pid: u32) -> io::Result<Vec<Mapping>> {
    parse(BufReader::with_capacity(64 << 10, File::open(format!("/proc/{pid}/smaps"))?))
}

pub(crate) fn without_sizes(pid: u32) -> io::Result<Vec<Mapping>> {
    parse(BufReader::new(File::open(format!("/proc/{pid}/maps"))?))
}

pub(crate) fn containing(mappings: &[Mapping], address: u64) -> Option<&Mapping> {
    let at = mappings.partition_point(|mapping| mapping.range.end <= address);
    mappings.get(at).filter(|mapping| mapping.range.contains(&address))
}

fn parse(mut file: impl BufRead) -> io::Result<Vec<Mapping>> {
    let mut mappings = Vec::<Mapping>::new();
    let mut line = Vec::new();
    while file.read_until(b'\n', &mut line)? > 0 {
        let size = |rest: &[u8]| {
            let digits = rest.trim_ascii().strip_suffix(b" kB").unwrap_or_default();
            integer(digits, 10).unwrap_or(0) << 10
        };
        match (&line[..], mappings.last_mut()) {
            ([b'R', b's', b's', b':', rest @ ..], Some(mapping)) => mapping.rss = size(rest),
            ([b'P', b's', b's', b':', rest @ ..], Some(mapping)) => mapping.pss = size(rest),
            ([b'0'..=b'9' | b'a'..=b'f', ..], _) => {
                if let Some(mapping) = header(line.trim_ascii_end()) {
                    // A mapping that grew or merged between two reads is listed again. The later
                    // entry wins.
                    while mappings.pop_if(|last| last.range.end > mapping.range.start).is_some() {}
                    mappings.push(mapping);
                }
            }
            _ => {}
        }
        line.clear();
    }
    recognize_stacks_and_arenas(&mut mappings);
    Ok(mappings)
}

fn integer(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn header(line: &[u8]) -> Option<Mapping> {
    let mut columns = line.splitn(6, |&byte| byte == b' ');
    let mut ends = columns.next()?.split(|&byte| byte == b'-');
    let range = integer(ends.next()?, 16)?..integer(ends.next()?, 16)?;
    let permissions = columns.next()?;
    let offset = integer(columns.next()?, 16)?;
    let inode = integer(columns.nth(1)?, 10)?;
    let path = columns.next().unwrap_or_default().trim_ascii_start();
    let code = (permissions.get(2) == Some(&b'x') && path.starts_with(b"/"))
        .then(|| Box::new(Code { path: OsStr::from_bytes(path).into(), inode, offset }));
    let kind = kind(path, permissions);
    let is_inaccessible = permissions.starts_with(b"---");
    (!range.is_empty()).then_some(Mapping { range, kind, is_inaccessible, code, rss: 0, pss: 0 })
}

fn kind(path: &[u8], permissions: &[u8]) -> Kind {
    let is_any =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix.as_bytes()));
    match path {
        b"[heap]" => Kind::Heap,
        b"[stack]" => Kind::Stack,
        b"/dev/zero" if permissions.ends_with(b"p") => Kind::Anonymous,
        _ if is_any(&["/dev/shm/", "/dev/zero", "/memfd:", "/SYSV", "[anon_shmem:"]) => {
            Kind::Shared
        }
        _ if is_any(&["/dev/", "anon_inode:"]) => Kind::Device,
        _ if is_any(&["/", "[v"]) => Kind::File,
        _ => Kind::Anonymous,
    }
}

/// Thread stacks and glibc's arenas have no name in `maps`. A stack lies just above its guard page,
/// and an arena just below the inaccessible rest of its 64 MiB reservation.
fn recognize_stacks_and_arenas(mappings: &mut [Mapping]) {
    let is_reserve =
        |mapping: &&Mapping| mapping.is_inaccessible && mapping.kind == Kind::Anonymous;
    for at in 0..mappings.len() {
        let Mapping { range, kind: Kind::Anonymous, is_inaccessible: false, .. } = &mappings[at]
        else {
            continue;
        };
        let below = at.checked_sub(1).map(|at| &mappings[at]).filter(is_reserve);
        let above =
            mappings.get(at + 1).filter(is_reserve).filter(|next| next.range.start == range.end);
        if range.start % ARENA_BYTES == 0
            && above.is_some_and(|reserve| reserve.range.end % ARENA_BYTES == 0)
        {
            mappings[at].kind = Kind::Heap;
        } else if below
            .is_some_and(|guard| guard.range.end == range.start && guard.len() <= GUARD_BYTES_MAX)
        {
            mappings[at].kind = Kind::Stack;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, *};

    #[test]
    fn mappings_get_their_kinds_and_sizes() {
        let text = b"\
1000-2000 r-xp 00003000 08:01 77      /opt/a b/lib\xff.so
Rss:                   8 kB
Pss:                   4 kB
Pss_Dirty:             1 kB
2000-3000 rw-p 00000000 00:00 0       [heap]
3000-4000 ---p 00000000 00:00 0
4000-9000 rw-p 00000000 00:00 0
9000-a000 rw-s 00000000 00:01 5       /dev/zero (deleted)
a000-b000 rw-s 00000000 00:05 6       /dev/infiniband/uverbs0
c000-d000 rw-p 00000000 00:00 0
c000-e000 rw-p 00000000 00:00 0
4000000-4021000 rw-p 00000000 00:00 0
4021000-8000000 ---p 00000000 00:00 0
";
        let mappings = parse(&text[..]).unwrap();
        let kinds: Vec<_> = mappings.iter().map(|mapping| mapping.kind).collect();
        assert_eq!(
            kinds,
            [File, Heap, Anonymous, Stack, Shared, Device, Anonymous, Heap, Anonymous]
        );
        let first = &mappings[0];
        let code = mappings[0].code.as_ref().unwrap();
        assert_eq!((first.rss, first.pss, code.offset, code.inode), (8192, 4096, 0x3000, 77));
        assert_eq!(code.path.as_os_str().as_bytes(), b"/opt/a b/lib\xff.so");
        assert_eq!(containing(&mappings, 0xdfff).map(Mapping::len), Some(0x2000));
        assert!(containing(&mappings, 0xb000).is_none());
        for cut in 0..text.len() {
            assert!(parse(&text[..cut]).unwrap().len() <= mappings.len());
        }
    }
}
