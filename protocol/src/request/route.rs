//! The routes that generate, pool or tokenize.

/// The POST routes that clients may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// `/v1/responses`
    Responses,
    /// Anthropic's `/v1/messages`
    Messages,
    /// vLLM's `/inference/v1/generate`
    VllmGenerate,
    /// SGLang's `/generate`
    SglangGenerate,
    /// Embeddings, scores and the like: one worker runs its model once, and generates nothing.
    Pooling,
    /// Tokenize and the like: one worker answers without its model.
    Tokenizer,
}

impl Route {
    /// The route of a path. An engine's admin routes have none.
    pub fn of(path: &str) -> Option<Self> {
        Some(match path {
            "/v1/chat/completions" => Self::Chat,
            "/v1/completions" => Self::Completions,
            "/v1/responses" => Self::Responses,
            "/v1/messages" => Self::Messages,
            "/inference/v1/generate" => Self::VllmGenerate,
            "/generate" => Self::SglangGenerate,
            "/tokenize"
            | "/detokenize"
            | "/v1/tokenize"
            | "/v1/detokenize"
            | "/v1/messages/count_tokens" => Self::Tokenizer,
            "/v1/embeddings" | "/v2/embed" | "/pooling" | "/classify" | "/v1/classify"
            | "/score" | "/v1/score" | "/rerank" | "/v1/rerank" | "/v2/rerank" => Self::Pooling,
            _ => return None,
        })
    }

    /// The name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Completions => "completions",
            Self::Responses => "responses",
            Self::Messages => "messages",
            Self::VllmGenerate | Self::SglangGenerate => "generate",
            Self::Pooling | Self::Tokenizer => "single",
        }
    }

    /// Whether it generates text, and so has a prefill and a decode.
    pub fn generates(self) -> bool {
        !matches!(self, Self::Pooling | Self::Tokenizer)
    }
}
