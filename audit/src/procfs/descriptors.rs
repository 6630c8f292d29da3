//! A process's open files, and the shared memory behind them.

use std::{
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use crate::text::printable;

const TMPFS_MAGIC: u32 = 0x0102_1994;
const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;
/// The most descriptors of one process that are looked at.
const DESCRIPTORS_MAX: usize = 1 << 17;

/// A file's device and inode.
pub(crate) type FileId = (u64, u64);

/// An open file that lives in memory. Its pages are in no process's RSS unless they are mapped.
pub(crate) struct MemoryFile {
    pub(crate) id: FileId,
    pub(crate) path: String,
    pub(crate) bytes: u64,
}

pub(crate) fn count(pid: u32) -> Option<u64> {
    let path = format!("/proc/{pid}/fd");
    // Since Linux 6.2 the folder's size is the count, which saves listing it.
    match fs::metadata(&path).ok()?.len() {
        0 => Some(fs::read_dir(path).ok()?.count() as u64),
        count => Some(count),
    }
}

/// The open files in `/dev/shm`, memfds, and deleted files on any tmpfs.
pub(crate) fn memory_files(pid: u32) -> impl Iterator<Item = MemoryFile> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    entries.take(DESCRIPTORS_MAX).filter_map(|entry| memory_file(&entry.path()))
}

fn memory_file(descriptor: &Path) -> Option<MemoryFile> {
    // The name is checked first, which spares a `stat` of every socket and of every file on NFS.
    let target = fs::read_link(descriptor).ok()?;
    let name = target.as_os_str().as_bytes();
    if !name.starts_with(b"/dev/shm/") && !name.ends_with(b" (deleted)") {
        return None;
    }
    let file_system = rustix::fs::statfs(descriptor).ok()?.f_type as u32;
    let metadata = fs::metadata(descriptor).ok()?;
    (metadata.is_file() && [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&file_system)).then(|| {
        MemoryFile {
            id: (metadata.dev(), metadata.ino()),
            path: printable(&target.to_string_lossy()),
            bytes: metadata.blocks() * 512,
        }
    })
}
