//! A process and its descendants.

use std::{cmp::Reverse, fs};

use super::{field, read};

pub(crate) const PROCESSES_MAX: usize = 1024;

/// Columns of `stat`, counted from the one after the name.
const STATE: usize = 0;
const MINOR_FAULTS: usize = 7;
const USER_TIME: usize = 11;
const START_TIME: usize = 19;
const CPU: usize = 36;

/// The start time tells a process from a later one with the same id.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    pid: u32,
    started: u64,
}

impl Identity {
    fn of_living(pid: u32) -> Option<Self> {
        let stat = read(format!("/proc/{pid}/stat"))?;
        let started = column(&stat, START_TIME)?.parse().ok()?;
        (column(&stat, STATE)? != "Z").then_some(Self { pid, started })
    }
}

fn column(stat: &str, index: usize) -> Option<&str> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(index)
}

/// A process stays a member once it was seen, even if its parent ends.
pub(crate) struct Tree(Vec<Identity>);

impl Tree {
    pub(crate) fn new(root: u32) -> Self {
        Self(Identity::of_living(root).into_iter().collect())
    }

    pub(crate) fn pids(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|member| member.pid)
    }

    pub(crate) fn refresh(&mut self) {
        self.0.retain(|&member| Identity::of_living(member.pid) == Some(member));
        let mut visited = 0;
        while let Some(parent) = self.0.get(visited).map(|member| member.pid) {
            for child in children(parent) {
                // The auditor may be a descendant of its target, and is no part of it.
                let is_new = child != std::process::id() && !self.pids().any(|pid| pid == child);
                if is_new && self.0.len() < PROCESSES_MAX {
                    self.0.extend(Identity::of_living(child));
                }
            }
            visited += 1;
        }
    }

    /// The ids of all threads, sorted by their page faults so far, with the most first.
    pub(crate) fn threads(&self) -> Vec<u32> {
        let faults = |pid, thread| thread_counter(pid, thread, MINOR_FAULTS);
        let mut all: Vec<_> = self
            .pids()
            .flat_map(|pid| threads(pid).map(move |thread| (faults(pid, thread), thread)))
            .collect();
        all.sort_unstable();
        all.into_iter().rev().map(|(_, thread)| thread).collect()
    }
}

/// The threads of one process, starting with those that have run longest in user mode.
pub(crate) fn threads_by_cpu_time(pid: u32) -> Vec<u32> {
    let mut threads: Vec<_> = threads(pid).collect();
    threads.sort_by_cached_key(|&thread| Reverse(thread_counter(pid, thread, USER_TIME)));
    threads
}

/// The CPU on which a thread runs, waits to run, or has last run.
pub(crate) fn cpu_of(thread: u32) -> Option<usize> {
    thread_counter(thread, thread, CPU).map(|cpu| cpu as usize)
}

/// The id by which a thread knows itself, which in a container differs from ours for it.
pub(crate) fn own_id(thread: u32) -> Option<u64> {
    let status = read(format!("/proc/{thread}/task/{thread}/status"))?;
    field(&status, "NSpid:")?.split_whitespace().next_back()?.parse().ok()
}

fn thread_counter(pid: u32, thread: u32, index: usize) -> Option<u64> {
    column(&read(format!("/proc/{pid}/task/{thread}/stat"))?, index)?.parse().ok()
}

fn threads(pid: u32) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn children(pid: u32) -> Vec<u32> {
    let lists =
        threads(pid).filter_map(|thread| read(format!("/proc/{pid}/task/{thread}/children")));
    lists.collect::<String>().split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_shift_the_columns() {
        assert_eq!(column("7 (a) Z (b) S 1 2", STATE), Some("S"));
    }
}
