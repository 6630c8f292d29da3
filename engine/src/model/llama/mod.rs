//! Llama models in Hugging Face's layout, in 32-bit floats on the CPU.

mod attention;
mod config;
mod network;
mod text;

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hasher,
    path::Path,
};

use candle_core::Device;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_64;

use self::{config::Config, network::Network, text::Tokenizer};
use super::{Model, ModelError, ModelInfo};

pub(crate) const SINGLE_WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

pub(crate) fn load(folder: &Path) -> Result<Model, ModelError> {
    let config: Config = read_json(&folder.join("config.json"))?;
    config.check()?;
    let text = Tokenizer::load(folder)?;

    let mut tensors = HashMap::new();
    let mut hash = XxHash3_64::new();
    for name in weight_files(folder)? {
        let path = folder.join(name);
        let bytes = read(&path)?;
        hash.write(&bytes);
        let loaded = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu);
        tensors.extend(loaded.map_err(|error| ModelError::File(path, error.to_string()))?);
    }
    let model_info = ModelInfo {
        identity: format!("{config:?} {:016x}", hash.finish()),
        bytes_per_token: config.num_hidden_layers * 2 * config.kv_width() * size_of::<f32>(),
        context: config.max_position_embeddings,
        vocabulary: config.vocab_size,
        end_tokens: config.end_tokens(folder)?,
    };
    Ok(Model {
        model_info,
        text: Box::new(text),
        forward: Box::new(Network::new(config, tensors)?),
    })
}

/// The names of the files of weights: those that the index lists, or else the single one.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let path = folder.join(WEIGHTS_INDEX);
    if !path.exists() {
        return Ok([SINGLE_WEIGHTS.to_owned()].into());
    }
    let names: BTreeSet<_> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    if names.iter().any(|name| name.contains('/') || !name.ends_with(".safetensors")) {
        return Err(ModelError::File(path, "it names a file that is not weights beside it".into()));
    }
    Ok(names)
}

fn read(path: &Path) -> Result<Vec<u8>, ModelError> {
    std::fs::read(path).map_err(|error| ModelError::File(path.into(), error.to_string()))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    let bytes = read(path)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|error| ModelError::File(path.into(), error.to_string()))
}
