//! A model's `config.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::{ModelError, read_json};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    model_type: String,
    hidden_act: Option<String>,
    attention_bias: bool,
    mlp_bias: bool,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_hidden_layers: usize,
    pub(super) num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(super) vocab_size: usize,
    pub(super) max_position_embeddings: usize,
    rms_norm_eps: Option<f64>,
    rope_theta: Option<f64>,
    rope_scaling: Value,
    /// Newer files keep `rope_theta` and `rope_scaling` in here.
    rope_parameters: Value,
    eos_token_id: Value,
}

impl Config {
    /// Refuses what the forward pass would get wrong.
    pub(super) fn check(&self) -> Result<(), ModelError> {
        let sizes = [
            self.hidden_size,
            self.intermediate_size,
            self.num_hidden_layers,
            self.num_attention_heads,
            self.kv_heads(),
            self.head_size(),
            self.vocab_size,
            self.max_position_embeddings,
        ];
        let plain_rope = self.rope_scaling.is_null()
            && self.rope_parameters.get("rope_type").is_none_or(|kind| kind == "default");
        let reason = if self.model_type != "llama" {
            format!("its type is {:?}, and only \"llama\" is", self.model_type)
        } else if !plain_rope {
            "it scales its rotary embedding".into()
        } else if self.attention_bias
            || self.mlp_bias
            || self.hidden_act.as_ref().is_some_and(|activation| activation != "silu")
        {
            "it has biases, or another activation than SiLU".into()
        } else if sizes.iter().any(|size| !(1..1 << 24).contains(size))
            || !self.num_attention_heads.is_multiple_of(self.kv_heads())
            || !self.head_size().is_multiple_of(2)
        {
            "its sizes are missing, or do not fit together".into()
        } else {
            return Ok(());
        };
        Err(ModelError::Unsupported(reason))
    }

    pub(super) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_size(&self) -> usize {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    /// The floats in one token's queries, in one layer.
    pub(super) fn query_width(&self) -> usize {
        self.num_attention_heads * self.head_size()
    }

    /// The floats in one token's keys, or its values, in one layer.
    pub(super) fn kv_width(&self) -> usize {
        self.kv_heads() * self.head_size()
    }

    pub(super) fn norm_epsilon(&self) -> f64 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    pub(super) fn rope_base(&self) -> f64 {
        self.rope_parameters["rope_theta"].as_f64().or(self.rope_theta).unwrap_or(10_000.0)
    }

    /// The end-of-sequence tokens of this file and of `generation_config.json`. Each gives one id
    /// or a list.
    pub(super) fn end_tokens(&self, folder: &Path) -> Result<Vec<u32>, ModelError> {
        let path = folder.join("generation_config.json");
        let generation: Value = if path.exists() { read_json(&path)? } else { Value::Null };
        let ids = [&self.eos_token_id, &generation["eos_token_id"]]
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        Ok(ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }
}
