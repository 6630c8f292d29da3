//! Writes the traffic to a file, in the format that `bench replay` reads. The file holds keyed
//! hashes of the prompts, and no text.

use std::{
    fs::File,
    io::{self, Write},
    thread,
    time::{Duration, SystemTime},
};

use kvgate_protocol::{ClientRequest, PromptPart};
use metrics::counter;
use ring::hmac;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use super::tokens::TokenCounts;
use crate::config::RecordingConfig;

const BLOCK_TOKENS: usize = 512;
/// The text is hashed before any engine has counted its tokens, in pieces of about a block.
const BYTES_PER_TOKEN: usize = 4;
const BLOCK_BYTES: usize = BLOCK_TOKENS * BYTES_PER_TOKEN;
/// Bounds a line, whatever an engine counts.
const TOKENS_MAX: u64 = 1 << 22;
/// A last block that is no longer than this holds little but JSON's brackets, and is left out.
const TAIL_BYTES_IGNORED: usize = 64;
/// Many JSON readers keep only this many bits of a number.
const ID_BITS: u32 = 53;
const QUEUED_MAX: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A prompt, as a line of the trace has it.
#[derive(Clone)]
pub(super) struct HashedPrompt {
    arrived: SystemTime,
    bytes: usize,
    ids: Vec<u64>,
    session: Option<u64>,
}

impl HashedPrompt {
    /// An id for each block of a prompt of `tokens` tokens. A block takes its id from the piece of
    /// text in which it ends.
    fn block_ids(&self, tokens: usize) -> Vec<u64> {
        let id = |block: usize| {
            let end = (self.bytes * (block + 1) * BLOCK_TOKENS / tokens).clamp(1, self.bytes);
            // Several blocks may end in one piece.
            (self.ids[(end - 1) / BLOCK_BYTES] + block as u64) % (1 << ID_BITS)
        };
        (0..tokens.div_ceil(BLOCK_TOKENS)).map(id).collect()
    }
}

enum Message {
    Line(String),
    Flush(oneshot::Sender<()>),
}

pub(super) struct TraceFile {
    key: hmac::Key,
    /// Closed once the writer has stopped.
    messages: mpsc::Sender<Message>,
}

impl TraceFile {
    /// Adds to the file, if it exists.
    pub(super) fn start(config: &RecordingConfig) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(&config.path)?;
        let room = config.bytes_max.saturating_sub(file.metadata()?.len());
        let (messages, received) = mpsc::channel(QUEUED_MAX);
        thread::Builder::new().name("kvgate-record".into()).spawn(move || {
            if let Err(error) = write_lines(file, room, received) {
                tracing::warn!("recording the trace has stopped: {error}");
            }
        })?;
        let random = || rand::random::<[u8; 32]>().to_vec();
        let secret = config.key.clone().map_or_else(random, String::into_bytes);
        Ok(Self { key: hmac::Key::new(hmac::HMAC_SHA256, &secret), messages })
    }

    /// `None` once the file is full.
    pub(super) fn hash(
        &self,
        request: &ClientRequest,
        parts: &[PromptPart<'_>],
        session: Option<&[u8]>,
    ) -> Option<HashedPrompt> {
        if self.messages.is_closed() {
            return None;
        }
        let mut prefix = hmac::Context::with_key(&self.key);
        let session = session.map(|name| {
            let mut named = prefix.clone();
            named.update(name);
            id_of(&named, 0)
        });
        let arrived = SystemTime::now();
        let mut prompt = HashedPrompt { arrived, bytes: 0, ids: Vec::new(), session };
        request.prompt_seeds().for_each(|seed| prefix.update(seed));
        for &(part, tokens) in parts {
            // An image is hashed whole, and takes the room of its tokens.
            let mut text = part;
            let mut length = part.len();
            if let Some(tokens) = tokens {
                prefix.update(std::mem::take(&mut text));
                length = tokens as usize * BYTES_PER_TOKEN;
            }
            while length > 0 {
                let taken = length.min(BLOCK_BYTES - prompt.bytes % BLOCK_BYTES);
                prefix.update(text.split_off(..taken.min(text.len())).unwrap_or_default());
                length -= taken;
                prompt.bytes += taken;
                if prompt.bytes.is_multiple_of(BLOCK_BYTES) {
                    prompt.ids.push(id_of(&prefix, prompt.bytes));
                }
            }
        }
        if prompt.ids.is_empty() || prompt.bytes % BLOCK_BYTES > TAIL_BYTES_IGNORED {
            prompt.ids.push(id_of(&prefix, prompt.bytes));
        }
        prompt.bytes = prompt.bytes.clamp(1, prompt.ids.len() * BLOCK_BYTES);
        Some(prompt)
    }

    pub(super) fn append(&self, prompt: &HashedPrompt, tokens: &TokenCounts, took: Duration) {
        let since_epoch = prompt.arrived.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let counted = tokens.counted_prompt().map(|tokens| tokens.clamp(1, TOKENS_MAX) as usize);
        let input_length = counted.unwrap_or(prompt.bytes.div_ceil(BYTES_PER_TOKEN));
        let mut line = json!({
            "timestamp": since_epoch.as_millis() as u64,
            "input_length": input_length,
            "output_length": tokens.output().max(1),
            "duration": took.as_millis() as u64,
            "hash_ids": prompt.block_ids(input_length),
            "text_ids": prompt.ids,
            "text_bytes": prompt.bytes,
        });
        prompt.session.inspect(|&session| line["session"] = session.into());
        if self.messages.try_send(Message::Line(format!("{line}\n"))).is_err() {
            counter!("kvgate_recorded_requests_total", "outcome" => "dropped").increment(1);
        }
    }

    /// Waits until the lines so far are in the file.
    pub(super) async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, async {
            self.messages.send(Message::Flush(done)).await.ok()?;
            flushed.await.ok()
        })
        .await;
    }
}

fn id_of(prefix: &hmac::Context, bytes: usize) -> u64 {
    let mut block = prefix.clone();
    block.update(&bytes.to_le_bytes());
    let id = block.sign().as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes);
    id >> (u64::BITS - ID_BITS)
}

fn write_lines(
    mut file: File,
    mut room: u64,
    mut messages: mpsc::Receiver<Message>,
) -> io::Result<()> {
    while let Some(message) = messages.blocking_recv() {
        match message {
            Message::Line(line) => {
                let is_full = || io::Error::other("the file has reached --record-trace-size");
                room = room.checked_sub(line.len() as u64).ok_or_else(is_full)?;
                file.write_all(line.as_bytes())?;
                counter!("kvgate_recorded_requests_total", "outcome" => "written").increment(1);
            }
            Message::Flush(done) => _ = done.send(()),
        }
    }
    Ok(())
}
