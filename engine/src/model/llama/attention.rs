//! Causal grouped-query attention over paged KV. A token's KV is, for each layer, its keys and
//! then its values.

use candle_core::{Device, Result, Tensor};

use super::config::Config;
use crate::model::Chunk;

/// The rotary embedding of one position: a sine and a cosine for each pair of a head's floats.
pub(super) struct Rotation(Vec<(f32, f32)>);

impl Rotation {
    pub(super) fn at(position: usize, config: &Config) -> Self {
        let pairs = config.head_size() / 2;
        let frequency = |pair| config.rope_base().powf(-(pair as f64) / pairs as f64) as f32;
        Self((0..pairs).map(|pair| (position as f32 * frequency(pair)).sin_cos()).collect())
    }

    /// Rotates whole heads. A float's partner is half a head away.
    pub(super) fn apply(&self, heads: &mut [f32]) {
        for head in heads.chunks_exact_mut(self.0.len() * 2) {
            let (low, high) = head.split_at_mut(self.0.len());
            for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(&self.0) {
                let rotated_a = *a * cos - *b * sin;
                *b = *b * cos + *a * sin;
                *a = rotated_a;
            }
        }
    }
}

/// Stores the keys and values in `rows`, one row for each token of the chunk, and attends with
/// their queries.
pub(super) fn attend(
    config: &Config,
    layer: usize,
    chunk: &mut Chunk<'_>,
    rows: &[Vec<f32>],
) -> Result<Tensor> {
    let heads = config.num_attention_heads;
    let kv_heads = config.kv_heads();
    let size = config.head_size();
    let query_width = config.query_width();
    let kv_width = config.kv_width();
    let in_token = layer * 2 * kv_width..(layer + 1) * 2 * kv_width;
    for (position, row) in (chunk.start..).zip(rows) {
        let floats: &mut [f32] = bytemuck::cast_slice_mut(chunk.kv.token_mut(position));
        floats[in_token.clone()].copy_from_slice(&row[query_width..]);
    }

    // A tensor owns its floats, so this layer's KV is gathered: all key heads, then all value heads.
    let new = rows.len();
    let seen = chunk.start + rows.len();
    let mut gathered = vec![0.0f32; 2 * kv_width * seen];
    for position in 0..seen {
        let floats: &[f32] = bytemuck::cast_slice(chunk.kv.token(position));
        for (head, floats) in floats[in_token.clone()].chunks_exact(size).enumerate() {
            gathered[(head * seen + position) * size..][..size].copy_from_slice(floats);
        }
    }
    let gathered = Tensor::from_vec(gathered, (2, kv_heads, seen, size), &Device::Cpu)?;
    let queries =
        (0..heads).flat_map(|head| rows.iter().map(move |row| &row[head * size..][..size]));
    let grouped = heads / kv_heads * new;
    let queries = Tensor::from_vec(
        queries.collect::<Vec<_>>().concat(),
        (kv_heads, grouped, size),
        &Device::Cpu,
    )?;

    let mut scores: Vec<f32> = queries.matmul(&gathered.get(0)?.t()?)?.flatten_all()?.to_vec1()?;
    for (index, row) in scores.chunks_exact_mut(seen).enumerate() {
        let (visible, future) = row.split_at_mut(chunk.start + index % new + 1);
        softmax(visible, (size as f32).sqrt().recip());
        future.fill(0.0);
    }
    Tensor::from_vec(scores, (kv_heads, grouped, seen), &Device::Cpu)?
        .matmul(&gathered.get(1)?)?
        .reshape((heads, new, size))?
        .transpose(0, 1)?
        .reshape((new, query_width))
}

fn softmax(scores: &mut [f32], scale: f32) {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = ((*score - highest) * scale).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}
