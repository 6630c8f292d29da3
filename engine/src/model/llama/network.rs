//! The forward pass. All tokens of a batch go through the linear layers as one matrix.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor};

use super::{
    attention::{self, Rotation},
    config::Config,
};
use crate::model::{Chunk, Forward, ModelError};

struct Layer {
    attention_norm: Tensor,
    /// Queries, keys and values, side by side.
    qkv: Tensor,
    output: Tensor,
    mlp_norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

pub(super) struct Network {
    config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    final_norm: Tensor,
    head: Tensor,
}

impl Network {
    pub(super) fn new(
        config: Config,
        mut tensors: HashMap<String, Tensor>,
    ) -> std::result::Result<Self, ModelError> {
        let has_own_head = tensors.contains_key("lm_head.weight");
        let mut take = |name: &str, shape: &[usize]| match tensors
            .remove(&format!("{name}.weight"))
            .filter(|tensor| tensor.dims() == shape)
        {
            Some(tensor) => Ok(tensor.to_dtype(DType::F32)?),
            None => Err(ModelError::Unsupported(format!("it has no {name} of shape {shape:?}"))),
        };
        let Config { hidden_size: hidden, intermediate_size: wide, vocab_size, .. } = config;
        let queries = config.query_width();
        let kv = config.kv_width();
        let mut layers = Vec::new();
        for index in 0..config.num_hidden_layers {
            let mut part =
                |name, shape: &[usize]| take(&format!("model.layers.{index}.{name}"), shape);
            let qkv = [
                part("self_attn.q_proj", &[queries, hidden])?,
                part("self_attn.k_proj", &[kv, hidden])?,
                part("self_attn.v_proj", &[kv, hidden])?,
            ];
            layers.push(Layer {
                attention_norm: part("input_layernorm", &[hidden])?,
                qkv: Tensor::cat(&qkv, 0)?,
                output: part("self_attn.o_proj", &[hidden, queries])?,
                mlp_norm: part("post_attention_layernorm", &[hidden])?,
                gate: part("mlp.gate_proj", &[wide, hidden])?,
                up: part("mlp.up_proj", &[wide, hidden])?,
                down: part("mlp.down_proj", &[hidden, wide])?,
            });
        }
        let embedding = take("model.embed_tokens", &[vocab_size, hidden])?;
        let head =
            if has_own_head { take("lm_head", &[vocab_size, hidden])? } else { embedding.clone() };
        Ok(Self { final_norm: take("model.norm", &[hidden])?, config, embedding, layers, head })
    }

    fn norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let root_mean_square = (x.sqr()?.mean_keepdim(1)? + self.config.norm_epsilon())?.sqrt()?;
        x.broadcast_div(&root_mean_square)?.broadcast_mul(weight)
    }

    fn run(&self, batch: &mut [Chunk<'_>]) -> Result<Vec<Vec<f32>>> {
        let config = &self.config;
        let tokens = batch.iter().flat_map(|chunk| chunk.tokens).copied();
        let mut x = self.embedding.index_select(&Tensor::from_iter(tokens, &Device::Cpu)?, 0)?;
        let positions =
            batch.iter().flat_map(|chunk| chunk.start..chunk.start + chunk.tokens.len());
        let rotations: Vec<_> = positions.map(|position| Rotation::at(position, config)).collect();

        for (index, layer) in self.layers.iter().enumerate() {
            let mut rows = linear(&self.norm(&x, &layer.attention_norm)?, &layer.qkv)?.to_vec2()?;
            for (row, rotation) in rows.iter_mut().zip(&rotations) {
                rotation.apply(&mut row[..config.query_width() + config.kv_width()]);
            }
            let mut attended = Vec::new();
            let mut rest = rows.as_slice();
            for chunk in &mut *batch {
                let (own, later) = rest.split_at(chunk.tokens.len());
                attended.push(attention::attend(config, index, chunk, own)?);
                rest = later;
            }
            x = (linear(&Tensor::cat(&attended, 0)?, &layer.output)? + x)?;
            let normed = self.norm(&x, &layer.mlp_norm)?;
            let gated = (linear(&normed, &layer.gate)?.silu()? * linear(&normed, &layer.up)?)?;
            x = (linear(&gated, &layer.down)? + x)?;
        }

        let mut end = 0;
        let wanted = batch.iter().filter_map(|chunk| {
            end += chunk.tokens.len() as u32;
            chunk.wants_logits.then_some(end - 1)
        });
        let wanted = Tensor::from_iter(wanted, &Device::Cpu)?;
        if wanted.elem_count() == 0 {
            return Ok(Vec::new());
        }
        linear(&self.norm(&x.index_select(&wanted, 0)?, &self.final_norm)?, &self.head)?.to_vec2()
    }
}

/// Multiplies with the weights on the left, so that the kernel reads them once and packs only `x`.
fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    weight.matmul(&x.t()?)?.t()?.contiguous()
}

impl Forward for Network {
    fn step(&mut self, batch: &mut [Chunk<'_>]) -> std::result::Result<Vec<Vec<f32>>, ModelError> {
        Ok(self.run(batch)?)
    }
}
