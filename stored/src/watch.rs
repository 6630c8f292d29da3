//! Notices that files have changed.

use std::path::PathBuf;

/// Some files, and what they held. Comparing their content also sees a file that is replaced, or
/// reached by a link, as those of a mounted `ConfigMap` or `Secret` are.
pub struct Watch {
    paths: Vec<PathBuf>,
    /// At the last change that was reported.
    known: Vec<Option<Vec<u8>>>,
    /// At the last poll.
    last: Vec<Option<Vec<u8>>>,
}

impl Watch {
    /// Call this before reading the files, so that a change in between is seen.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let paths = Vec::from_iter(paths);
        let known = read(&paths);
        Self { paths, last: known.clone(), known }
    }

    /// The files that it watches.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Whether they have changed. A change counts only when two polls in a row agree, since a file
    /// that is half written may still parse.
    pub fn poll(&mut self) -> bool {
        let now = read(&self.paths);
        let has_changed = now == self.last && now != self.known;
        if has_changed {
            self.known.clone_from(&now);
        }
        self.last = now;
        has_changed
    }

    /// Takes what the last poll saw as known.
    pub fn accept(&mut self) {
        self.known.clone_from(&self.last);
    }
}

/// A pipe cannot be read twice, so it is left alone.
fn read(paths: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    let content = |path: &PathBuf| path.is_file().then(|| std::fs::read(path).ok()).flatten();
    paths.iter().map(content).collect()
}
