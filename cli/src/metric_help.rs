//! Each metric's help text. It comes from the manual, so that the two cannot drift apart.

use metrics::{describe_counter, describe_gauge, describe_histogram};

const MANUAL: &str = include_str!("../../docs/metrics.md");

/// Reads rows such as ``| `name{label}`, `other` | What they mean |``.
pub(crate) fn describe_all() {
    for row in MANUAL.lines().filter_map(|line| line.strip_prefix("| `")) {
        let Some((names, meaning)) = row.trim_end_matches([' ', '|']).split_once(" | ") else {
            continue;
        };
        for name in names.split('`').step_by(2).filter_map(|name| name.split('{').next()) {
            let name = name.to_owned();
            let meaning = without_markup(meaning);
            describe_counter!(name.clone(), meaning.clone());
            describe_gauge!(name.clone(), meaning.clone());
            describe_histogram!(name, meaning);
        }
    }
}

fn without_markup(text: &str) -> String {
    let mut parts = text.split("](");
    let start = parts.next().into_iter();
    let rest = parts.map(|part| part.split_once(')').map_or(part, |(_, after)| after));
    start.chain(rest).collect::<String>().replace(['`', '['], "")
}
