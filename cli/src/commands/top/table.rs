//! One of `top`'s tables, and the short forms that fit its cells.

use kvgate_audit::render::size;

const NAME_CHARS_MAX: usize = 21;

pub(super) struct Table {
    pub(super) columns: &'static [&'static str],
    pub(super) rows: Vec<Row>,
}

pub(super) struct Row {
    pub(super) is_bad: bool,
    pub(super) cells: Vec<String>,
    /// Text that takes the place of the columns for which the row has no cells.
    pub(super) note: Option<String>,
}

impl Row {
    pub(super) fn new(is_bad: bool, cells: impl Into<Vec<String>>) -> Self {
        Self { is_bad, cells: cells.into(), note: None }
    }
}

/// A URL without its scheme. A long one is cut in the middle, since workers differ at either end.
pub(super) fn name(url: &str) -> String {
    let chars: Vec<_> = url.rsplit("//").next().unwrap_or(url).chars().collect();
    if chars.len() <= NAME_CHARS_MAX {
        return chars.iter().collect();
    }
    let half = NAME_CHARS_MAX / 2;
    chars[..half].iter().chain(&['~']).chain(&chars[chars.len() - half..]).collect()
}

pub(super) fn short_size(bytes: f64) -> String {
    let sign = if bytes <= -1.0 { "-" } else { "" };
    format!("{sign}{}", size(bytes.abs() as u64).replace("iB", "").replace(' ', ""))
}

/// In five characters at most.
pub(super) fn short_time(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0}ms", seconds * 1e3),
        ..99.0 => format!("{seconds:.1}s"),
        _ => format!("{seconds:.0}s"),
    }
}
