//! The demo's commentary.

use crate::output;

/// Prints the demo's commentary, unless `--json` was given.
#[derive(Clone, Copy)]
pub(super) struct Narrator {
    pub(super) is_silent: bool,
}

impl Narrator {
    pub(super) fn say(self, text: &str) {
        if !self.is_silent {
            output::text(output::printable(text));
        }
    }
}
