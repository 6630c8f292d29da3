//! How an engine divides its KV cache among its ranks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

const RANKS_MAX: usize = 256;
const LAYERS_MAX: usize = 1 << 14;

/// Layers of one cache group whose pages are alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerSet {
    /// The index of their cache group. A request has one list of blocks for each group.
    pub group: usize,
    /// Their names, which must be the same in every engine that runs the model.
    pub layers: Vec<String>,
    /// The KV heads of each layer in the whole model. In a page, each head is one run of bytes.
    pub heads: u32,
    /// All that decides how a head's bytes are read, such as the data type and the tokens in a block.
    pub format: String,
}

/// Which layers and heads each rank of an engine holds. Ranks are numbered stage by stage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharding {
    /// The tensor-parallel size. Ranks take equal runs of the heads. If there are more ranks than
    /// heads, neighbouring ranks hold copies of one head.
    pub tensor_ranks: u32,
    /// The layers of each pipeline stage.
    pub stages: Vec<Vec<LayerSet>>,
}

/// Why blocks cannot move between two engines.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ShapeError {
    /// The description contradicts itself, or is too large.
    #[error("the description of the KV cache is not valid: {0}")]
    Invalid(&'static str),
    /// Decode has a layer that prefill lacks, as when only decode has a draft model.
    #[error("prefill has no layer {0}")]
    MissingLayer(String),
    /// The layer's pages are stored differently.
    #[error("layer {layer} is stored as {prefill} in prefill, and as {decode} in decode")]
    Format {
        /// Its name.
        layer: String,
        /// Its format and heads there.
        prefill: String,
        /// Its format and heads here.
        decode: String,
    },
}

impl LayerSet {
    /// The heads that a tensor-parallel rank holds.
    pub(super) fn heads_of(&self, rank: u32, ranks: u32) -> Range<u32> {
        let first = (u64::from(rank) * u64::from(self.heads) / u64::from(ranks)) as u32;
        first..first + (self.heads / ranks).max(1)
    }

    pub(super) fn check(&self, ranks: u32) -> Result<(), ShapeError> {
        let divides = self.heads.is_multiple_of(ranks) || ranks.is_multiple_of(self.heads);
        require(self.heads > 0 && ranks > 0 && divides, "the ranks do not divide the heads evenly")
    }
}

impl Sharding {
    /// The number of ranks in all stages.
    pub fn ranks(&self) -> usize {
        self.stages.len().saturating_mul(self.tensor_ranks as usize)
    }

    /// Each set of layers, with its stage and its index in that stage.
    pub(super) fn sets(&self) -> impl Iterator<Item = (usize, usize, &LayerSet)> {
        let stages = self.stages.iter().enumerate();
        stages.flat_map(|(stage, sets)| sets.iter().zip(0..).map(move |(set, at)| (stage, at, set)))
    }

    pub(super) fn check(&self) -> Result<(), ShapeError> {
        require((1..=RANKS_MAX).contains(&self.ranks()), "there must be 1 to 256 ranks")?;
        let layers: usize = self.sets().map(|(_, _, set)| set.layers.len().max(1)).sum();
        require(layers <= LAYERS_MAX, "there are too many layers")?;
        self.sets().try_for_each(|(_, _, set)| set.check(self.tensor_ranks))
    }
}

pub(super) fn require(holds: bool, otherwise: &'static str) -> Result<(), ShapeError> {
    if holds { Ok(()) } else { Err(ShapeError::Invalid(otherwise)) }
}
