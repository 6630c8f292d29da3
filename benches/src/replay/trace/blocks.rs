//! The blocks of a trace's prompts: their size, and ids that each stand for a whole prefix.

use std::collections::HashMap;

use twox_hash::XxHash3_64;

use super::{BLOCK_TOKENS, Request, Row, TraceError};

/// What each of the recorder's `text_ids` stands for.
const TEXT_PIECE_BYTES: u64 = 2048;

/// The tokens for each id, or `None` if no row has ids.
pub(super) fn size(rows: &[Row], given: Option<u64>) -> Result<Option<u64>, TraceError> {
    let listed = rows.iter().filter_map(|row| Some((row, row.hash_ids.as_ref()?.len() as u64)));
    let Some(ids_max) = listed.clone().map(|(_, ids)| ids).max() else { return Ok(None) };
    // A trace has an id for a prompt's last, partial block on every line, or on none.
    let misfits = |(size, counts_partial): (u64, bool)| {
        let blocks =
            move |tokens: u64| if counts_partial { tokens.div_ceil(size) } else { tokens / size };
        listed.clone().filter(move |(row, ids)| blocks(row.input_length) != *ids)
    };
    let usual = given.unwrap_or(BLOCK_TOKENS);
    let Some((misfit, ids)) = misfits((usual, true)).next() else { return Ok(Some(usual)) };
    let mut sizes =
        given.map_or_else(|| (0..=14).map(|power| 1 << power).collect(), |size| vec![size]);
    sizes.retain(|&size| {
        [true, false].iter().any(|&partial| misfits((size, partial)).next().is_none())
    });
    match sizes[..] {
        [size] if ids_max > 1 || given.is_some() => Ok(Some(size)),
        [first, second, ..] if ids_max > 1 => Err(TraceError::File(format!(
            "its hash_ids could stand for {first} tokens each, or for {second}: give --trace-block-tokens"
        ))),
        _ => {
            let (tokens, blocks) = (misfit.input_length, misfit.input_length.div_ceil(usual));
            Err(TraceError::Line(
                misfit.line,
                format!(
                    "{tokens} tokens are {blocks} blocks of {usual}, but hash_ids has {ids}. \
                 If blocks have another size, give --trace-block-tokens"
                ),
            ))
        }
    }
}

/// Takes the ids out of `rows`. A block that has no id is its prompt's own.
pub(super) fn requests(rows: &mut [Row], block_tokens: u64) -> Vec<Request> {
    let mut token_ends = HashMap::new();
    let request = |(index, row): (usize, &mut Row)| {
        let mut hash_ids = match row.text.take() {
            Some((ids, bytes)) => {
                of_text(&ids, bytes, row.input_length, block_tokens, &mut token_ends)
            }
            None => row.hash_ids.take().unwrap_or_default(),
        };
        let own = XxHash3_64::oneshot(&index.to_le_bytes());
        hash_ids.resize(row.input_length.div_ceil(block_tokens) as usize, own);
        // Chain the ids, so that each stands for its whole prefix even if the trace numbers blocks
        // independently.
        let mut chain = 0;
        for id in &mut hash_ids {
            chain = XxHash3_64::oneshot_with_seed(chain, &id.to_le_bytes());
            *id = chain;
        }
        let Row { timestamp, input_length, output_length, .. } = *row;
        let output_length = output_length.max(1);
        Request {
            timestamp,
            input_length,
            output_length,
            hash_ids,
            block_tokens,
            ..Request::default()
        }
    };
    rows.iter_mut().enumerate().map(request).collect()
}

/// Gives each block of tokens the id of the piece of text in which it ends.
///
/// Only the whole prompt's token count is known. So a piece's end is estimated the first time it is
/// seen, and kept in `token_ends`. Prompts with the same beginning then get the same ids.
fn of_text(
    pieces: &[u64],
    bytes: u64,
    tokens: u64,
    block_tokens: u64,
    token_ends: &mut HashMap<u64, u64>,
) -> Vec<u64> {
    let mut ids = Vec::new();
    let mut end = 0;
    for (&piece, start) in pieces.iter().zip((0..bytes).step_by(TEXT_PIECE_BYTES as usize)) {
        let share = TEXT_PIECE_BYTES as f64 / (bytes - start).max(TEXT_PIECE_BYTES) as f64;
        let estimate = end + (tokens.saturating_sub(end) as f64 * share) as u64;
        end = *token_ends.entry(piece).or_insert(estimate);
        ids.resize(ids.len().max((end.min(tokens) / block_tokens) as usize), piece);
    }
    // A prompt that comes again also has the same last block.
    ids.extend(pieces.last());
    ids
}
