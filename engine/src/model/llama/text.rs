//! A model's own tokenizer and chat template.

use std::path::Path;

use minijinja::{Environment, ErrorKind, syntax::SyntaxConfig, value::Serde};
use serde_json::{Map, Value, json};

use super::{read, read_json};
use crate::model::{Detokenizer, ModelError, Tokenize};

const TEMPLATE: &str = "chat";
/// Bounds a template's work, since it is a program from the model's author.
const TEMPLATE_FUEL: u64 = 10_000_000;

pub(super) struct Tokenizer {
    tokenizer: tokenizers::Tokenizer,
    templates: Environment<'static>,
    /// The special tokens that templates use.
    variables: Value,
}

impl Tokenizer {
    pub(super) fn load(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("tokenizer.json");
        let unreadable =
            |error: tokenizers::Error| ModelError::File(path.clone(), error.to_string());
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(read(&path)?).map_err(unreadable)?;
        // A prompt that is too long must be refused, not cut.
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;

        let config: Value = read_json(&folder.join("tokenizer_config.json"))?;
        let token = |name: &str| {
            config[name].get("content").unwrap_or(&config[name]).as_str().unwrap_or("")
        };
        let variables = json!({"bos_token": token("bos_token"), "eos_token": token("eos_token")});
        let source = std::fs::read_to_string(folder.join("chat_template.jinja")).ok();
        let source = source.or_else(|| config["chat_template"].as_str().map(str::to_owned));
        let templates =
            environment(source).map_err(|error| ModelError::Template(error.to_string()))?;
        Ok(Self { tokenizer, templates, variables })
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, ModelError> {
        let encoded = self.tokenizer.encode_fast(text, add_special_tokens);
        Ok(encoded.map_err(ModelError::Tokenizer)?.get_ids().to_vec())
    }
}

/// Jinja as the `transformers` library sets it up.
fn environment(template: Option<String>) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(TEMPLATE_FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    if let Some(template) = template {
        environment.add_template_owned(TEMPLATE, template)?;
    }
    Ok(environment)
}

impl Tokenize for Tokenizer {
    fn encode(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        self.tokens(text, true)
    }

    fn encode_chat(&self, messages: &[Map<String, Value>]) -> Result<Vec<u32>, ModelError> {
        let template = self.templates.get_template(TEMPLATE);
        let template = template.map_err(|_| ModelError::Template("the model has none".into()))?;
        let mut variables = self.variables.clone();
        variables["messages"] = json!(messages);
        variables["add_generation_prompt"] = true.into();
        let text = template.render(Serde(&variables));
        // The template writes the special tokens itself.
        self.tokens(&text.map_err(|error| ModelError::Template(error.to_string()))?, false)
    }

    fn decode_all(&self, tokens: &[u32]) -> Result<String, ModelError> {
        self.tokenizer.decode(tokens, true).map_err(ModelError::Tokenizer)
    }

    fn decode(&self, state: &mut Detokenizer, token: u32) -> Result<String, ModelError> {
        let Detokenizer { tokens, prefix, prefix_index } = state;
        tokenizers::step_decode_stream(
            &self.tokenizer,
            vec![token],
            true,
            tokens,
            prefix,
            prefix_index,
        )
        .map(Option::unwrap_or_default)
        .map_err(ModelError::Tokenizer)
    }
}
