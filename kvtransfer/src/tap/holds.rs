//! The requests whose blocks an engine holds for its peers. It has no I/O.

use std::collections::HashMap;

/// At this many, the older half is forgotten, and reads of those requests are refused.
const HOLDS_MAX: usize = 65_536;

#[derive(Default)]
pub(super) struct Holds {
    by_request: HashMap<String, Hold>,
    begun: u64,
    /// Requests that ended under a write, and whose writes have ended since.
    freed: Vec<String>,
}

struct Hold {
    number: u64,
    writes: u32,
    /// Whether the engine is waiting to free the blocks.
    has_ended: bool,
}

impl Holds {
    pub(super) fn len(&self) -> usize {
        self.by_request.len()
    }

    pub(super) fn begin(&mut self, request: String) {
        if self.by_request.len() >= HOLDS_MAX {
            let newer_half = self.begun - HOLDS_MAX as u64 / 2;
            self.by_request.retain(|_, hold| hold.number > newer_half || hold.writes > 0);
        }
        self.begun += 1;
        let hold = Hold { number: self.begun, writes: 0, has_ended: false };
        self.by_request.entry(request).or_insert(hold);
    }

    pub(super) fn is_held(&self, request: &str) -> bool {
        self.by_request.contains_key(request)
    }

    /// The engine wants to free these requests' blocks. Returns those that it may free now, with
    /// those that had to wait earlier.
    pub(super) fn end(&mut self, requests: Vec<String>) -> Vec<String> {
        for request in requests {
            match self.by_request.get_mut(&request) {
                Some(hold) if hold.writes > 0 => hold.has_ended = true,
                _ => {
                    self.by_request.remove(&request);
                    self.freed.push(request);
                }
            }
        }
        std::mem::take(&mut self.freed)
    }

    /// Whether the blocks may be written to a peer. If so, they are held until [`Self::end_write`].
    pub(super) fn begin_write(&mut self, request: &str) -> bool {
        self.by_request.get_mut(request).map(|hold| hold.writes += 1).is_some()
    }

    pub(super) fn end_write(&mut self, request: &str) {
        let Some(hold) = self.by_request.get_mut(request) else { return };
        hold.writes -= 1;
        if hold.writes == 0 && hold.has_ended {
            self.by_request.remove(request);
            self.freed.push(request.to_owned());
        }
    }
}
