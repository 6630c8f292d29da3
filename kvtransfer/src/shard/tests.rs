//! Random pairs of engines. Each labels every byte of its caches, without the code under test.

use std::collections::HashMap;

use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use super::*;

const BLOCKS: usize = 3;

/// A layer's KV heads, the bytes of each, and whether it slides.
type Layer = (u32, usize, bool);
/// A byte's layer, head, block and offset in the head.
type Label = (usize, u32, usize, usize);

struct Rank {
    shard: Shard,
    labels: HashMap<usize, Label>,
}

/// Deals the heads out as vLLM does: in runs, or each to several neighbours.
fn deal(heads: u32, ranks: u32) -> Vec<Vec<u32>> {
    let with_copies: Vec<u32> =
        (0..heads).flat_map(|head| vec![head; (ranks / heads).max(1) as usize]).collect();
    with_copies.chunks(with_copies.len() / ranks as usize).map(<[_]>::to_vec).collect()
}

fn random_rank(
    rng: &mut StdRng,
    model: &[Layer],
    sets: &[LayerSet],
    rank: usize,
    ranks: u32,
) -> Rank {
    let mut labels = HashMap::new();
    let mut end = 0;
    let mut place = |set: &LayerSet| {
        let layers: Vec<usize> = set.layers.iter().map(|name| name.parse().unwrap()).collect();
        let head_bytes = model[layers[0]].1;
        let heads = &deal(set.heads, ranks)[rank % ranks as usize];
        let padded_page = heads.len() * head_bytes + rng.random_range(0..3);
        let (stride, layer_stride) = match rng.random() {
            true => (padded_page, padded_page * BLOCKS),
            false => (padded_page * layers.len(), padded_page),
        };
        let mut offsets: Vec<_> = (0..layers.len()).map(|at| end + at * layer_stride).collect();
        offsets.shuffle(rng);
        end += padded_page * BLOCKS * layers.len();
        for (&layer, offset) in layers.iter().zip(&offsets) {
            for block in 0..BLOCKS {
                let bytes =
                    heads.iter().flat_map(|&head| (0..head_bytes).map(move |at| (head, at)));
                let page = bytes.map(|(head, at)| (layer, head, block, at));
                labels.extend((offset + block * stride..).zip(page));
            }
        }
        (set.clone(), Pages { offsets, head_bytes, stride })
    };
    let shard = Shard::new(rank, ranks, sets.iter().map(&mut place).collect()).unwrap();
    Rank { shard, labels }
}

fn random_engine(rng: &mut StdRng, model: &[Layer]) -> (Sharding, Vec<Rank>) {
    let fits = |ranks: &u32| {
        model.iter().all(|&(heads, ..)| heads.is_multiple_of(*ranks) || ranks.is_multiple_of(heads))
    };
    let tensor_ranks = *(1..=12).filter(fits).collect::<Vec<_>>().choose(rng).unwrap();
    let numbers: Vec<_> = (0..model.len()).collect();
    let per_stage = model.len().div_ceil(rng.random_range(1..=3));
    let sets_of = |layers: &[usize]| -> Vec<LayerSet> {
        let mut sets: Vec<LayerSet> = Vec::new();
        for &layer in layers {
            let (heads, head_bytes, slides) = model[layer];
            let group = 2 * usize::from(slides) + rng.random_range(0..2);
            let format = format!("{head_bytes} {slides}");
            let is_alike = |set: &&mut LayerSet| {
                (set.group, set.heads, &set.format) == (group, heads, &format)
            };
            match sets.iter_mut().find(is_alike) {
                Some(set) => set.layers.push(layer.to_string()),
                None => {
                    sets.push(LayerSet { group, layers: vec![layer.to_string()], heads, format })
                }
            }
        }
        sets
    };
    let sharding =
        Sharding { tensor_ranks, stages: numbers.chunks(per_stage).map(sets_of).collect() };
    let rank = |rank: usize| {
        random_rank(
            rng,
            model,
            &sharding.stages[rank / tensor_ranks as usize][..],
            rank,
            tensor_ranks,
        )
    };
    let ranks: Vec<Rank> = (0..sharding.ranks()).map(rank).collect();
    (sharding, ranks)
}

/// The addresses that a read touches, in the order in which its bytes travel.
fn addresses(rank: &Rank, selection: &Selection) -> Vec<usize> {
    let (_, layout) = rank.shard.layout(selection, BLOCKS).unwrap();
    layout.extents(&[2, 0, 1]).slice(0..usize::MAX).flat_map(|(_, range)| range).collect()
}

#[test]
fn each_byte_that_decode_needs_is_read_once_from_the_right_place() {
    let mut with_several_readers = 0;
    for seed in 0..300 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut kind =
            || (*[1, 2, 3, 4, 6].choose(rng).unwrap(), rng.random_range(1..4), rng.random());
        let kinds = [kind(), kind()];
        let model: Vec<Layer> =
            (0..rng.random_range(1..8)).map(|_| *kinds.choose(rng).unwrap()).collect();
        let (prefill, lenders) = random_engine(rng, &model);
        let (decode, readers) = random_engine(rng, &model);

        let mut indexes = vec![Vec::new(); lenders.len()];
        let counts = Plan::new(&prefill, &decode, 0).unwrap().readers;
        for (rank, reader) in readers.iter().enumerate() {
            let plan = Plan::new(&prefill, &decode, rank).unwrap();
            assert_eq!(plan.readers, counts, "seed {seed}");
            let mut written = HashMap::new();
            for Read { lender, index, selection } in plan.reads {
                indexes[lender].push(index);
                let from = addresses(&lenders[lender], &selection);
                let to = addresses(reader, &selection);
                assert_eq!(from.len(), to.len(), "seed {seed}");
                for (from, to) in from.into_iter().zip(to) {
                    let earlier = written.insert(to, lenders[lender].labels[&from]);
                    assert_eq!(earlier, None, "seed {seed}");
                }
            }
            assert_eq!(written, reader.labels, "seed {seed}");
        }
        for (mut indexes, &count) in indexes.into_iter().zip(&counts) {
            indexes.sort_unstable();
            assert_eq!(indexes, Vec::from_iter(0..count), "seed {seed}");
        }
        with_several_readers += usize::from(counts.iter().any(|&count| count > 1));
    }
    assert!(with_several_readers > 100);
}

fn one_layer(name: &str, heads: u32, format: &str, tensor_ranks: u32) -> Sharding {
    let set = LayerSet { group: 0, layers: vec![name.into()], heads, format: format.into() };
    Sharding { tensor_ranks, stages: vec![vec![set]] }
}

#[test]
fn copies_of_a_head_share_the_reads() {
    let readers = |prefill, decode| {
        let latent = |ranks| one_layer("a", 1, "mla", ranks);
        Plan::new(&latent(prefill), &latent(decode), 0).unwrap().readers
    };
    assert_eq!(readers(2, 8), [4, 4]);
    assert_eq!(readers(4, 2), [1, 0, 1, 0]);
}

#[test]
fn a_rank_that_decode_does_not_have_gets_no_plan() {
    let sharding = one_layer("a", 4, "16 tokens", 2);
    assert_eq!(Plan::new(&sharding, &sharding, 1).unwrap().reads.len(), 1);
    let refusal = Plan::new(&sharding, &sharding, 2).unwrap_err();
    assert_eq!(refusal, ShapeError::Invalid("this rank is not one of decode's"));
}

#[test]
fn shapes_that_cannot_work_are_refused_with_the_reason() {
    let refusal = |prefill| {
        Plan::new(&prefill, &one_layer("a", 4, "16 tokens", 2), 0).unwrap_err().to_string()
    };
    assert_eq!(refusal(one_layer("b", 4, "16 tokens", 2)), "prefill has no layer a");
    assert!(refusal(one_layer("a", 4, "32 tokens", 2)).contains("4 heads of 32 tokens in prefill"));
    assert!(refusal(one_layer("a", 2, "16 tokens", 2)).contains("2 heads"));
    for (heads, ranks) in [(4, 3), (0, 2), (4, 0), (4, 1024)] {
        assert!(refusal(one_layer("a", heads, "16 tokens", ranks)).contains("not valid"));
    }
}
