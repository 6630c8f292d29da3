//! The code to which growth is attributed.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

/// Code that makes the tree grow.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Owner {
    /// The file of the innermost frame that is not an allocator's or the C library's.
    pub library: String,
    /// That frame's function.
    pub function: String,
    /// The process in which it grows most.
    pub pid: u32,
    /// How fast it adds memory that stays resident.
    pub bytes_per_min: f64,
    /// How many samples that estimate rests on.
    pub samples: u64,
    /// The stack that added most memory, with the innermost frame first.
    pub stack: Vec<Frame>,
    /// Its Python stack, with the innermost frame first. It is empty if there is none, or none was
    /// read.
    pub python: Vec<PythonFrame>,
    /// Whether this code may only have touched the memory, and freed it for other code to keep.
    pub uncertain: bool,
    /// The code that touched the memory first, if that was other code which this one overwrote.
    pub first_touched_by: Option<String>,
}

impl Owner {
    /// Where it is, in a few words: its innermost Python frames, or else its native function.
    pub fn location(&self) -> String {
        location(&self.python, &self.function, &self.library)
    }
}

pub(crate) fn location(python: &[PythonFrame], function: &str, library: &str) -> String {
    let short =
        |frame: &PythonFrame| format!("{} ({}:{})", frame.function, frame.file_name(), frame.line);
    match python {
        [] => format!("{function} in {library}"),
        // The innermost frame is often a library's helper, such as `numpy.ones`, so its caller is
        // named too.
        [innermost, caller, ..] if innermost.file != caller.file => {
            format!("{} from {}", short(innermost), short(caller))
        }
        [innermost, ..] => short(innermost),
    }
}

/// One frame of a Python stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PythonFrame {
    /// The source file's path, as the target sees it.
    pub file: String,
    /// The line that was running.
    pub line: u32,
    /// The function. From Python 3.11 on, that includes its class.
    pub function: String,
}

impl PythonFrame {
    pub(crate) fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}

impl fmt::Display for PythonFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}:{})", self.function, self.file, self.line)
    }
}

/// One frame of a stack. It is written as `function (library)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// Its name, or where it starts in the library if that is stripped.
    pub function: String,
    /// The library's file name.
    pub library: String,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.function, self.library)
    }
}

impl Serialize for Frame {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
