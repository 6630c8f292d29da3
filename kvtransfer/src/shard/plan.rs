//! Who reads what from whom, as a pure function of both engines' shardings.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use super::{LayerSet, Selection, ShapeError, Sharding, sharding::require};

/// The most reads of one lease.
pub(crate) const READERS_MAX: u16 = 1024;

/// Some heads of some layers, which one rank of decode reads from one rank of prefill.
#[derive(Debug)]
pub(crate) struct Read {
    /// The rank of prefill.
    pub(crate) lender: usize,
    /// The place of this read among all reads of that rank's lease.
    pub(crate) index: u16,
    pub(crate) selection: Selection,
}

/// One decode rank's part of a transfer.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) reads: Vec<Read>,
    /// For each rank of prefill, how many reads its lease gets from all ranks of decode.
    pub(crate) readers: Vec<u16>,
}

impl Plan {
    pub(crate) fn new(
        prefill: &Sharding,
        decode: &Sharding,
        own_rank: usize,
    ) -> Result<Self, ShapeError> {
        prefill.check()?;
        decode.check()?;
        // Such a rank would have no reads, and its transfer would succeed with nothing read.
        require(own_rank < decode.ranks(), "this rank is not one of decode's")?;
        let mut places = HashMap::new();
        for (stage, index, set) in prefill.sets() {
            places.extend(set.layers.iter().map(|layer| (layer.as_str(), (stage, index))));
        }

        let mut plan = Self { reads: Vec::new(), readers: vec![0; prefill.ranks()] };
        for (stage, _, set) in decode.sets() {
            for ((lender_stage, _), layers) in by_source(set, prefill, &places)? {
                for rank in 0..decode.tensor_ranks {
                    let is_own = stage * decode.tensor_ranks as usize + rank as usize == own_rank;
                    for (lender, heads) in
                        lenders(set, prefill.tensor_ranks, rank, decode.tensor_ranks)
                    {
                        let lender = lender_stage * prefill.tensor_ranks as usize + lender as usize;
                        let index = plan.readers[lender];
                        require(index < READERS_MAX, "a lease would have over 1,024 readers")?;
                        plan.readers[lender] += 1;
                        if is_own {
                            let layers = layers.iter().map(|&layer| layer.to_owned()).collect();
                            let selection = Selection::new(set, layers, heads);
                            plan.reads.push(Read { lender, index, selection });
                        }
                    }
                }
            }
        }
        Ok(plan)
    }
}

/// A stage of prefill, and the index of a set of layers in it.
type Place = (usize, usize);

/// The layers of one of decode's sets, by the set that has them in prefill.
fn by_source<'a>(
    set: &'a LayerSet,
    prefill: &Sharding,
    places: &HashMap<&str, Place>,
) -> Result<BTreeMap<Place, Vec<&'a str>>, ShapeError> {
    let describe = |set: &LayerSet| format!("{} heads of {}", set.heads, set.format);
    let mut sources = BTreeMap::<_, Vec<_>>::new();
    for layer in &set.layers {
        let place = places.get(layer.as_str());
        let &(stage, index) = place.ok_or_else(|| ShapeError::MissingLayer(layer.clone()))?;
        let source = &prefill.stages[stage][index];
        if source.heads != set.heads || source.format != set.format {
            let layer = layer.clone();
            return Err(ShapeError::Format {
                layer,
                prefill: describe(source),
                decode: describe(set),
            });
        }
        sources.entry((stage, index)).or_default().push(layer.as_str());
    }
    Ok(sources)
}

/// The tensor-parallel ranks of prefill that one rank of decode reads from, with the heads of each.
fn lenders(
    set: &LayerSet,
    prefill_ranks: u32,
    rank: u32,
    decode_ranks: u32,
) -> impl Iterator<Item = (u32, Range<u32>)> {
    let mut wanted = set.heads_of(rank, decode_ranks);
    let copies = (prefill_ranks / set.heads).max(1);
    // If several ranks of prefill hold a head, read from the one whose position among prefill's
    // ranks matches ours among decode's. That spreads the reads evenly.
    let opposite = rank * prefill_ranks / decode_ranks;
    std::iter::from_fn(move || {
        let head = wanted.clone().next()?;
        let first_copy = (u64::from(head) * u64::from(prefill_ranks) / u64::from(set.heads)) as u32;
        let lender = opposite.clamp(first_copy, first_copy + copies - 1);
        wanted.start = wanted.end.min(set.heads_of(lender, prefill_ranks).end);
        Some((lender, head..wanted.start))
    })
}
