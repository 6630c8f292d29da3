//! Measures a running worker, and fits the figures of the [`Model`](super::Model) to it.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use kvgate_http::{Key, Origin};

use super::trace::Request;
use crate::endpoint::{AskError, Endpoint, NoModel};

/// The prompts' lengths, in sixteenths of the longest.
const LENGTHS: [u64; 5] = [1, 2, 4, 8, 16];
const ROUNDS: usize = 3;
const OUTPUT_TOKENS: u64 = 32;
/// The step time is measured for one short sequence, and for this many long ones together.
const BATCH: u64 = 4;

/// The figures of a [`Model`](super::Model) that can be measured from outside.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    /// As in the model.
    pub prefill_tokens_per_s: f64,
    /// As in the model.
    pub prefill_overhead: Duration,
    /// `None` if no cost of attention showed at these lengths.
    pub attention_tokens: Option<u64>,
    /// As in the model.
    pub step: Duration,
    /// As in the model.
    pub step_per_million_tokens: Duration,
}

/// Why a worker could not be measured.
#[derive(Debug, thiserror::Error)]
pub enum FitError {
    /// It named no model.
    #[error(transparent)]
    Load(#[from] NoModel),
    /// It did not answer.
    #[error(
        "a prompt of {0} tokens failed ({1}): the worker must serve whole requests, and take --prompt-tokens"
    )]
    Request(u64, AskError),
}

struct Probe {
    endpoint: Endpoint,
    model: String,
}

impl Probe {
    /// When the first and the last token came.
    async fn ask(&self, request: &Request) -> Result<[f64; 2], FitError> {
        let sent = Instant::now();
        let answer = self.endpoint.chat(request.body(&self.model), true).await;
        let answer = answer.map_err(|cause| FitError::Request(request.input_length, cause))?;
        let end = Instant::now();
        Ok([*answer.token_times.first().unwrap_or(&end), end]
            .map(|time| (time - sent).as_secs_f64()))
    }

    /// The prompts are first put into the worker's cache, so that the sequences then run side by side.
    async fn step_seconds(&self, sequences: u64, tokens: u64) -> Result<f64, FitError> {
        let requests =
            Vec::from_iter((0..sequences).map(|_| Request::random(tokens, OUTPUT_TOKENS)));
        try_join_all(requests.iter().map(|request| self.ask(request))).await?;
        let times = try_join_all(requests.iter().map(|request| self.ask(request))).await?;
        let generating =
            times.into_iter().map(|[first, last]| last - first).fold(f64::MAX, f64::min);
        Ok(generating / (OUTPUT_TOKENS - 1) as f64)
    }
}

/// Sends about 30 requests to an idle worker, with prompts of up to `prompt_tokens`.
pub async fn fit(
    url: &Origin,
    model: Option<&str>,
    key: Option<&Key>,
    prompt_tokens: u64,
    timeout: Duration,
) -> Result<Fit, FitError> {
    let endpoint = Endpoint::new(url, key, timeout);
    let probe = Probe { model: endpoint.model(model).await?, endpoint };
    let shortest = (prompt_tokens / 16).max(1);
    let alone = probe.step_seconds(1, shortest).await?;
    let together = probe.step_seconds(BATCH, prompt_tokens).await?;
    let per_token = (together - alone).max(0.0) / (BATCH * prompt_tokens - shortest) as f64;
    let step = (alone - per_token * shortest as f64).max(1e-6);

    let mut points = Vec::new();
    for tokens in LENGTHS.map(|sixteenths| shortest * sixteenths) {
        let mut seconds = [0.0; ROUNDS];
        for time in &mut seconds {
            [*time, _] = probe.ask(&Request::random(tokens, 1)).await?;
        }
        seconds.sort_by(f64::total_cmp);
        // The model adds a step for the first token.
        points.push((tokens as f64, seconds[ROUNDS / 2] - step));
    }
    let [overhead, linear, square] = curve(&points);
    Ok(Fit {
        // Noise can hide the slope, and `--prefill-rate` must still take the figure.
        prefill_tokens_per_s: 1.0 / linear.max(1e-7),
        prefill_overhead: Duration::from_secs_f64(overhead.max(0.0)),
        attention_tokens: (square > 0.0).then(|| (linear / square / 2.0).ceil() as u64),
        step: Duration::from_secs_f64(step),
        step_per_million_tokens: Duration::from_secs_f64(per_token * 1e6),
    })
}

/// The `[a, b, c]` of `a + b x + c x²` by least squares. If that does not bend upwards, it is a line.
pub(super) fn curve(points: &[(f64, f64)]) -> [f64; 3] {
    let mean = |of: fn(f64, f64) -> f64| {
        points.iter().map(|&(x, y)| of(x, y)).sum::<f64>() / points.len() as f64
    };
    let [x, xx, y] = [mean(|x, _| x), mean(|x, _| x * x), mean(|_, y| y)];
    let x_by_x = xx - x * x;
    let x_by_xx = mean(|x, _| x.powi(3)) - x * xx;
    let xx_by_xx = mean(|x, _| x.powi(4)) - xx * xx;
    let x_by_y = mean(|x, y| x * y) - x * y;
    let xx_by_y = mean(|x, y| x * x * y) - xx * y;
    let square = (xx_by_y * x_by_x - x_by_y * x_by_xx) / (xx_by_xx * x_by_x - x_by_xx * x_by_xx);
    let linear_with = |square: f64| (x_by_y - square * x_by_xx) / x_by_x;
    let square = if square > 0.0 && linear_with(square) > 0.0 { square } else { 0.0 };
    [y - linear_with(square) * x - square * xx, linear_with(square), square]
}
