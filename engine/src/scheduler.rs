//! The thread that runs the model. Each step advances every running sequence in one batch.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
};

use kvtransfer::{Blocks, Pool};
use tokio::sync::mpsc;

use crate::{
    Config,
    model::{Chunk, Forward, Kv},
    sampler::Sampler,
};

/// The most prompt tokens in one step, so that a long prompt holds up no running answer for long.
const PROMPT_TOKENS_PER_STEP: usize = 256;

/// Where a sequence stands.
pub(crate) struct Progress {
    /// The prompt, and then what was generated.
    pub(crate) tokens: Vec<u32>,
    pub(crate) prompt_len: usize,
    /// It ends when it has this many tokens.
    pub(crate) len_max: usize,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) sampler: Sampler,
}

pub(crate) enum Step {
    Token(u32),
    /// With whether the last token was an end token.
    Finished(Blocks, bool),
    /// The pool ran dry. The sequence has given up its blocks, and must queue for more.
    Preempted(Box<Progress>),
}

struct Job {
    progress: Box<Progress>,
    blocks: Blocks,
    /// How many tokens have their KV in `blocks`.
    computed: usize,
    steps: mpsc::Sender<Step>,
}

pub(crate) struct Scheduler(SyncSender<Job>);

impl Scheduler {
    /// The thread ends when the scheduler is dropped and its sequences have ended.
    pub(crate) fn start(
        forward: Box<dyn Forward>,
        pool: &Pool,
        config: &Config,
        prompt_tokens_computed: Arc<AtomicU64>,
    ) -> io::Result<Self> {
        // Twice the seats: a sequence may be abandoned, and its seat taken again, within one step.
        let (jobs, arrivals) = sync_channel(config.max_sequences * 2);
        let (pool, block_tokens) = (pool.clone(), config.block_tokens);
        let runner = Runner { forward, pool, block_tokens, prompt_tokens_computed };
        thread::Builder::new().name("model".into()).spawn(move || runner.run(&arrivals))?;
        Ok(Self(jobs))
    }

    /// Runs a sequence until the receiver is dropped. If it closes with no last step, the run failed.
    pub(crate) fn submit(
        &self,
        progress: Box<Progress>,
        blocks: Blocks,
        computed: usize,
    ) -> mpsc::Receiver<Step> {
        // Room for every step, so that a slow client never holds up the batch.
        let (steps, receiver) = mpsc::channel(progress.len_max - progress.tokens.len() + 1);
        let _ = self.0.try_send(Job { progress, blocks, computed, steps });
        receiver
    }
}

struct Runner {
    forward: Box<dyn Forward>,
    pool: Pool,
    block_tokens: usize,
    prompt_tokens_computed: Arc<AtomicU64>,
}

impl Runner {
    fn run(mut self, arrivals: &Receiver<Job>) {
        let mut running = Vec::new();
        loop {
            if running.is_empty() {
                let Ok(job) = arrivals.recv() else { return };
                running.push(job);
            }
            running.extend(arrivals.try_iter());
            running.retain(|job| !job.steps.is_closed());
            running = self.step(running);
        }
    }

    /// Returns the jobs that go on.
    fn step(&mut self, mut jobs: Vec<Job>) -> Vec<Job> {
        let mut budget = PROMPT_TOKENS_PER_STEP;
        let mut batch = Vec::new();
        for Job { progress, blocks, computed, .. } in &mut jobs {
            let (start, pending) = (*computed, progress.tokens.len() - *computed);
            let count = if pending == 1 { 1 } else { pending.min(budget) };
            if count == 0 {
                continue;
            }
            budget -= if pending == 1 { 0 } else { count };
            *computed += count;
            let of_prompt = progress.prompt_len.min(*computed).saturating_sub(start);
            self.prompt_tokens_computed.fetch_add(of_prompt as u64, Relaxed);
            batch.push(Chunk {
                tokens: &progress.tokens[start..*computed],
                start,
                prompt_len: progress.prompt_len,
                wants_logits: count == pending,
                kv: Kv::new(blocks, self.block_tokens),
            });
        }
        if batch.is_empty() {
            return jobs;
        }
        let mut all_logits = match self.forward.step(&mut batch) {
            Ok(logits) => logits.into_iter(),
            Err(error) => {
                tracing::error!(%error, "the model failed");
                return Vec::new();
            }
        };
        let advance = |job: Job| match job.computed == job.progress.tokens.len() {
            true => self.emit(job, &all_logits.next()?),
            false => Some(job),
        };
        jobs.into_iter().filter_map(advance).collect()
    }

    /// Draws the job's next token. Returns the job if it goes on.
    fn emit(&self, mut job: Job, logits: &[f32]) -> Option<Job> {
        let progress = &mut job.progress;
        let token = progress.sampler.sample(logits);
        progress.tokens.push(token);
        job.steps.try_send(Step::Token(token)).ok()?;

        let at_end_token = progress.end_tokens.contains(&token);
        if at_end_token || progress.tokens.len() == progress.len_max {
            let _ = job.steps.try_send(Step::Finished(job.blocks, at_end_token));
            return None;
        }
        if progress.tokens.len() > job.blocks.len() * self.block_tokens {
            let Some(block) = self.pool.try_allocate(1) else {
                let _ = job.steps.try_send(Step::Preempted(job.progress));
                return None;
            };
            job.blocks.append(block);
        }
        Some(job)
    }
}
