//! Names that come from the target.

const CHARACTERS_MAX: usize = 240;

/// Makes a name safe to print: bounded, and with nothing that steers a terminal or reorders a line.
pub(crate) fn printable(name: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut characters = name.chars().map(|c| if steers(c) { '\u{fffd}' } else { c });
    let mut text: String = characters.by_ref().take(CHARACTERS_MAX).collect();
    text.extend(characters.next().map(|_| '…'));
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_replaced_and_long_names_cut() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\u{fffd}[2J\u{fffd}\u{fffd}é");
        assert_eq!(printable(&"é".repeat(1000)), "é".repeat(CHARACTERS_MAX) + "…");
    }
}
