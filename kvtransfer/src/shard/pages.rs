//! Where one rank's layers and heads lie in its memory.

use std::{collections::HashMap, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{LayerSet, ShapeError, sharding::require};
use crate::{Blocks, Layout};

/// Where the pages of a [`LayerSet`] lie. A layer's page of block `b` starts at `offset + b * stride`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    /// For each layer, in bytes from the start of the registered memory.
    pub offsets: Vec<usize>,
    /// The bytes of one head in one page.
    pub head_bytes: usize,
    /// The bytes from one block's page to the next.
    pub stride: usize,
}

/// One request's blocks in all cache groups. Each group's blocks are the last ones of the prompt:
/// all of them, those in a sliding window, or those that a prefix cache lacks.
#[derive(Debug)]
pub struct GroupedBlocks {
    /// The blocks of the first group, then those of the second, and so on. More may follow.
    pub blocks: Blocks,
    /// How many each group has.
    pub counts: Vec<usize>,
}

/// Some heads of some layers. It names them as the model does, so each side finds its own bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Selection {
    pub(crate) layers: Vec<String>,
    pub(crate) heads: Range<u32>,
    model_heads: u32,
    format: String,
}

impl Selection {
    pub(super) fn new(set: &LayerSet, layers: Vec<String>, heads: Range<u32>) -> Self {
        Self { layers, heads, model_heads: set.heads, format: set.format.clone() }
    }
}

/// One rank's part of a KV cache.
#[derive(Debug)]
pub struct Shard {
    pub(crate) rank: usize,
    tensor_ranks: u32,
    sets: Vec<(LayerSet, Pages)>,
    /// For each layer, the index of its set and the offset of its pages.
    layers: HashMap<String, (usize, usize)>,
}

impl Shard {
    /// `rank` counts through all stages, as in a [`Sharding`](super::Sharding), and `sets` has the
    /// layers of this rank's stage.
    pub fn new(
        rank: usize,
        tensor_ranks: u32,
        sets: Vec<(LayerSet, Pages)>,
    ) -> Result<Self, ShapeError> {
        let mut layers = HashMap::new();
        let mut first_pages = Vec::new();
        for (index, (set, pages)) in sets.iter().enumerate() {
            set.check(tensor_ranks)?;
            require(set.layers.len() == pages.offsets.len(), "each layer needs one offset")?;
            let page_size = pages.head_bytes.saturating_mul(set.heads_of(0, tensor_ranks).len());
            require((1..=pages.stride).contains(&page_size), "a page must fit its stride")?;
            for (layer, &offset) in set.layers.iter().zip(&pages.offsets) {
                let is_new = layers.insert(layer.clone(), (index, offset)).is_none();
                require(is_new, "a layer is named twice")?;
                first_pages.push((set.group, offset, offset.saturating_add(page_size)));
            }
        }
        // Groups may overlay each other, since a block belongs to one group at a time.
        first_pages.sort_unstable();
        let overlaps =
            |pair: &[(usize, usize, usize)]| pair[0].0 == pair[1].0 && pair[0].2 > pair[1].1;
        require(!first_pages.windows(2).any(overlaps), "two layers of a group overlap")?;
        Ok(Self { rank, tensor_ranks, sets, layers })
    }

    /// The selected bytes of a request's blocks. `None` if this rank lacks those layers or heads,
    /// or stores them in another format.
    pub(crate) fn view(
        &self,
        blocks: &Arc<Blocks>,
        counts: &[usize],
        selection: &Selection,
    ) -> Option<Blocks> {
        let (group, layout) = self.layout(selection, blocks.pool().capacity())?;
        let first: usize = counts.get(..group)?.iter().sum();
        Blocks::view(blocks, first..first + counts.get(group)?, layout)
    }

    /// The selection's cache group, and where its bytes lie in a cache of this many blocks.
    pub(super) fn layout(&self, selection: &Selection, blocks: usize) -> Option<(usize, Layout)> {
        let Selection { layers, heads, model_heads, format } = selection;
        let &(index, _) = self.layers.get(layers.first()?)?;
        let (set, pages) = &self.sets[index];
        let held = set.heads_of((self.rank % self.tensor_ranks as usize) as u32, self.tensor_ranks);
        let is_held = held.start <= heads.start && heads.end <= held.end && !heads.is_empty();
        let is_alike = set.heads == *model_heads && set.format == *format;
        if !is_held || !is_alike || layers.len() > set.layers.len() {
            return None;
        }
        let skipped = (heads.start - held.start) as usize * pages.head_bytes;
        let plane = |layer| {
            let &(_, offset) = self.layers.get(layer).filter(|(of_set, _)| *of_set == index)?;
            offset.checked_add(skipped)
        };
        let planes = layers.iter().map(plane).collect::<Option<_>>()?;
        let page_size = heads.len() * pages.head_bytes;
        Some((set.group, Layout::unmerged(planes, page_size, pages.stride, blocks)))
    }
}
