//! Finds the end of a long string or list by looking at many bytes at once.

use wide::u8x16;

/// How many bytes are judged at once.
const STRIDE: usize = 64;

/// The next bytes of a text, with zeros after its end.
struct Block([u8x16; 4]);

impl Block {
    #[inline(always)]
    fn at(text: &[u8]) -> Self {
        let bytes = text.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; STRIDE];
            padded[..text.len()].copy_from_slice(text);
            padded
        });
        Self(std::array::from_fn(|lane| u8x16::from_array(bytes.as_chunks().0[lane])))
    }

    /// A bit for each byte, which is set if `test` holds. The first byte's bit is the lowest.
    #[inline(always)]
    fn mask(&self, test: impl Fn(u8x16) -> u8x16) -> u64 {
        (0..4)
            .fold(0, |mask, lane| mask | u64::from(test(self.0[lane]).to_bitmask()) << (16 * lane))
    }
}

#[inline(always)]
fn is(bytes: u8x16, byte: u8) -> u8x16 {
    bytes.simd_eq(u8x16::splat(byte))
}

/// The first quote of `text`, if it is near and no backslash comes before it. That is so for most keys.
#[inline(always)]
pub(super) fn near_quote(text: &[u8]) -> Option<usize> {
    let bytes = u8x16::from_array(*text.first_chunk()?);
    let first = (is(bytes, b'"') | is(bytes, b'\\')).to_bitmask().trailing_zeros() as usize;
    (first < 16 && text[first] == b'"').then_some(first)
}

/// The first quote of `text` that is not escaped.
pub(super) fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut from = 0;
    loop {
        let quote = from + memchr::memchr(b'"', &text[from..])?;
        if text[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
            return Some(quote);
        }
        // Prompts that hold code or JSON are thick with quotes: a search for each would be slow.
        from = quote + 1;
        while text[from - 2..].first_chunk().is_some_and(|window| !may_close(window)) {
            from += STRIDE;
        }
    }
}

/// Whether a quote after the first two bytes follows anything but a lone backslash.
fn may_close(window: &[u8; 2 + STRIDE]) -> bool {
    // With no branch, so that it compiles to vector instructions.
    (0..STRIDE).fold(false, |found, at| {
        found | ((window[at + 2] == b'"') & ((window[at + 1] != b'\\') | (window[at] == b'\\')))
    })
}

/// The bracket that closes the one at the start of `json`. Nothing between them is checked.
pub(super) fn closing_bracket(json: &[u8]) -> Option<usize> {
    let (mut depth, mut starts_escaped, mut starts_in_string) = (0_isize, 0, 0);
    for start in (0..json.len()).step_by(STRIDE) {
        let block = Block::at(&json[start..]);
        let mut escaped = std::mem::take(&mut starts_escaped);
        let mut backslashes = block.mask(|bytes| is(bytes, b'\\')) & !escaped;
        while backslashes != 0 {
            let first = backslashes & backslashes.wrapping_neg();
            escaped |= first << 1;
            starts_escaped = first >> 63;
            backslashes &= !(first | first << 1);
        }
        // A byte is in a string if the number of quotes up to it is odd.
        let quotes = block.mask(|bytes| is(bytes, b'"')) & !escaped;
        let is_odd = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, shift| odd ^ odd << shift);
        let in_string = is_odd ^ starts_in_string;
        starts_in_string = (in_string >> 63).wrapping_neg();
        // A square bracket and a curly one differ only in this bit.
        let curly = |bytes| bytes | u8x16::splat(0x20);
        let opening = block.mask(|bytes| is(curly(bytes), b'{'));
        let mut brackets = (opening | block.mask(|bytes| is(curly(bytes), b'}'))) & !in_string;
        while brackets != 0 {
            let at = brackets.trailing_zeros();
            depth += (opening >> at & 1) as isize * 2 - 1;
            if depth == 0 {
                return Some(start + at as usize);
            }
            brackets &= brackets - 1;
        }
    }
    None
}

/// The length of a run of token ids at the start of `items`: whole numbers, each with a comma
/// and perhaps a space after it. The run stops after a comma, up to a stride before the last id.
pub(super) fn token_ids(items: &[u8]) -> usize {
    let (mut length, mut starts_after_digit, mut starts_after_comma) = (0, 0, 0);
    for (index, bytes) in items.chunks_exact(STRIDE).enumerate() {
        let block = Block::at(bytes);
        let digits = block.mask(|bytes| is((bytes - u8x16::splat(b'0')).max(u8x16::splat(9)), 9));
        let commas = block.mask(|bytes| is(bytes, b',')) & (digits << 1 | starts_after_digit);
        let spaces = block.mask(|bytes| is(bytes, b' ')) & (commas << 1 | starts_after_comma);
        if digits | commas | spaces != u64::MAX || commas == 0 {
            break;
        }
        (starts_after_digit, starts_after_comma) = (digits >> 63, commas >> 63);
        length = (index + 1) * STRIDE - commas.leading_zeros() as usize;
    }
    length
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    #[test]
    fn a_string_and_its_list_end_where_a_full_parser_ends_them_at_any_offset_in_a_stride() {
        for seed in 0..3_000 {
            let mut rng = StdRng::seed_from_u64(seed);
            // Without backslashes whole strides are skipped; with them, few are.
            let pieces = &["a", "]", "\n", "\"", "\\"][..rng.random_range(4..=5)];
            let mut text: String = (0..rng.random_range(0..3 * STRIDE))
                .map(|_| *pieces.choose(&mut rng).unwrap())
                .collect();
            text += &"\\".repeat(rng.random_range(0..3));
            let string = serde_json::to_string(&text).unwrap();
            let rest = &string[1..];
            let end = string.len() - 2;
            let followed = format!("{rest}{}", " ".repeat(rng.random_range(0..2 * STRIDE)));
            assert_eq!(closing_quote(followed.as_bytes()), Some(end), "seed {seed}");
            assert_eq!(closing_quote(&rest.as_bytes()[..end]), None, "seed {seed}");
            let list = format!("[{{{string}:[{string}]}},{string}]");
            assert_eq!(
                closing_bracket(format!("{list}]").as_bytes()),
                Some(list.len() - 1),
                "seed {seed}"
            );
        }
    }
}
