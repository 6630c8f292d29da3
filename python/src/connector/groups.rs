//! Which of a request's blocks in a cache group hold what decode needs.

use std::ops::Range;

use serde::Deserialize;

use super::BlockIds;

/// vLLM puts this block in place of those that have left a window.
const NULL_BLOCK: u32 = 0;

#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Group {
    /// Its layers attend to every token.
    Full { block_tokens: usize },
    /// Its layers attend only to the last tokens.
    Window { block_tokens: usize },
    /// Its layers keep one state, as Mamba's do. Blocks for speculative tokens may follow that one.
    State { scratch_blocks: usize },
}

impl Group {
    fn blocks_of(self, ids: &[u32], tokens: Range<usize>) -> Option<&[u32]> {
        // Part of a block cannot be loaded.
        let by_token = |size: usize| {
            let first =
                tokens.start.checked_div(size).filter(|first| first * size == tokens.start)?;
            ids.get(first..tokens.end.div_ceil(size))
        };
        let blocks = match self {
            Self::Full { block_tokens } => by_token(block_tokens)?,
            Self::Window { block_tokens } => {
                by_token(block_tokens)?.rsplit(|&id| id == NULL_BLOCK).next()?
            }
            Self::State { scratch_blocks } => {
                let state = ids.len().saturating_sub(scratch_blocks + 1);
                ids.get(state..=state).filter(|&state| state != [NULL_BLOCK])?
            }
        };
        Some(blocks).filter(|blocks| !blocks.is_empty())
    }
}

/// The blocks of each group that hold these tokens, which are the last of their prompt. `None` if
/// a group has none.
pub(super) fn blocks_of(
    groups: &[Group],
    ids: &BlockIds,
    tokens: Range<usize>,
) -> Option<BlockIds> {
    let of_group = |(index, group): (usize, &Group)| {
        Some(group.blocks_of(ids.get(index)?, tokens.clone())?.to_vec())
    };
    groups.iter().enumerate().map(of_group).collect()
}
