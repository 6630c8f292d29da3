//! Draws the next token from logits.

use rand::{RngExt, SeedableRng, rngs::StdRng};

#[derive(Clone, Copy)]
pub(crate) struct Sampling {
    /// Zero is greedy.
    pub(crate) temperature: f32,
    pub(crate) top_p: f32,
    pub(crate) top_k: usize,
    pub(crate) seed: u64,
}

pub(crate) struct Sampler {
    sampling: Sampling,
    rng: StdRng,
}

impl Sampler {
    /// Each choice of a request draws its own numbers.
    pub(crate) fn new(sampling: Sampling, choice: usize) -> Self {
        Self { sampling, rng: StdRng::seed_from_u64(sampling.seed.wrapping_add(choice as u64)) }
    }

    pub(crate) fn sample(&mut self, logits: &[f32]) -> u32 {
        let Sampling { temperature, top_p, top_k, .. } = self.sampling;
        let candidates = (0u32..).zip(logits.iter().copied());
        let best =
            candidates.clone().reduce(|best, next| if next.1 > best.1 { next } else { best });
        let (best, highest) = best.unwrap_or_default();
        if temperature < f32::EPSILON {
            return best;
        }
        let weight = |logit: f32| f64::from((logit - highest) / temperature).exp();
        let mut weights: Vec<_> = candidates.map(|(token, logit)| (token, weight(logit))).collect();
        let total = |weights: &[(u32, f64)]| weights.iter().map(|(_, weight)| weight).sum::<f64>();
        let reaching = |weights: &[(u32, f64)], mut mass: f64| {
            weights.iter().position(|(_, weight)| {
                mass -= weight;
                mass < 0.0
            })
        };
        if top_p < 1.0 || top_k < weights.len() {
            weights.sort_by(|a, b| b.1.total_cmp(&a.1));
            weights.truncate(top_k);
            if let Some(last) = reaching(&weights, f64::from(top_p) * total(&weights)) {
                weights.truncate(last + 1);
            }
        }
        let drawn = reaching(&weights, self.rng.random::<f64>() * total(&weights));
        drawn.map_or(best, |index| weights[index].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens, of probability 0.1, 0.5, 0.3 and 0.1, is drawn, in tenths.
    fn tenths(temperature: f32, top_p: f32, top_k: usize) -> [u32; 4] {
        let mut sampler = Sampler::new(Sampling { temperature, top_p, top_k, seed: 1 }, 0);
        let mut counts = [0; 4];
        for _ in 0..10_000 {
            counts[sampler.sample(&[0.1, 0.5, 0.3, 0.1].map(f32::ln)) as usize] += 1;
        }
        counts.map(|count| (count + 500) / 1000)
    }

    #[test]
    fn tokens_are_drawn_as_often_as_the_settings_say() {
        assert_eq!(tenths(0.0, 1.0, 4), [0, 10, 0, 0]);
        assert_eq!(tenths(1.0, 1.0, 4), [1, 5, 3, 1]);
        assert_eq!(tenths(1.0, 0.7, 4), [0, 6, 4, 0]);
        assert_eq!(tenths(1.0, 1.0, 2), [0, 6, 4, 0]);
        assert_eq!(tenths(2.0, 1.0, 4), [2, 4, 3, 2]);
    }
}
