//! The connection to one worker, and what it has said about itself. Its health and its load are the
//! scheduler's to know.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64},
    },
};

use bytes::Bytes;
use http::HeaderMap;
use kvgate_http::{Client, collect};
use kvgate_protocol::{Leg, shim::Accounts};
use kvgate_scheduler::{Pairing, Role, WorkerId};
use kvtransfer::Address;
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use twox_hash::XxHash3_64;

use super::{
    arrivals::Arrivals,
    attribution::Attribution,
    borrowed_key::BorrowedKey,
    counter::{CounterState, CounterWatch, Epoch},
    kv_cache::KvCache,
    liveness::Liveness,
    pages::Pages,
    shim::ShimLink,
    sources::Sources,
    stats::{ModelStats, WorkerStats},
    transfer_stats::TransferStats,
};
use crate::{
    config::{Config, WorkerSpec},
    engines::{
        self, Build, DEFAULT_BOOTSTRAP_PORT, Dialect, Engine, EngineCounts, KvSource, ListedModel,
        engine_of,
    },
};

const TOKENIZER_REPLY_BYTES_MAX: usize = 32 << 20;

/// What the last good health check found out.
#[derive(Clone, Default)]
pub(crate) struct WorkerInfo {
    /// The base model's names come first, and then the adapters by name. Empty if the worker would not tell.
    pub(crate) models: Arc<[ListedModel]>,
    /// Whether its models or its build are unknown because asking for them has failed.
    pub(crate) awaits_models: bool,
    /// Whether its models are unknown because it wants a key that only clients have.
    pub(crate) is_locked: bool,
    /// Read only from workers that were given no revision.
    pub(crate) build: Build,
    /// What its partners must have too: the revision that it was given, or else its build.
    pub(crate) revision: Arc<str>,
    pub(crate) shim: Option<Arc<ShimLink>>,
    /// Its number of data-parallel ranks, if it has been asked and has told.
    pub(crate) ranks: Option<u32>,
    /// Its first rank's number in a deployment of several servers. Its metrics and its ports for KV
    /// events go by those numbers.
    pub(crate) first_rank: Option<u32>,
    /// By data-parallel rank, for dialects that need them.
    pub(crate) engine_ids: BTreeMap<u32, String>,
    /// The tap that its bootstrap server names.
    pub(crate) collector: Option<Address>,
}

impl WorkerInfo {
    pub(crate) fn model(&self, name: &str) -> Option<&ListedModel> {
        let (bases, adapters) =
            self.models.split_at(self.models.partition_point(|it| it.parent.is_none()));
        let adapter = || adapters.get(adapters.binary_search_by_key(&name, |it| &it.id).ok()?);
        bases.iter().find(|base| base.id == name).or_else(adapter)
    }
}

/// One data-parallel rank, as its engine knows it.
pub(crate) struct Rank {
    /// `None` if the worker has only one.
    pub(crate) number: Option<u32>,
    pub(crate) engine_id: Option<String>,
}

/// The prefill worker from which a decode worker got a prompt's KV, and when.
pub(crate) struct CachedFrom {
    pub(crate) prefill: Weak<Worker>,
    pub(crate) epoch: Arc<Epoch>,
    pub(crate) source: KvSource,
}

pub(crate) struct Worker {
    pub(crate) id: WorkerId,
    pub(crate) spec: WorkerSpec,
    /// `spec.url` as text.
    pub(crate) url: String,
    /// A hash of `url`, which begins the ids of its stored responses.
    pub(crate) tag: u32,
    pub(crate) dialect: &'static dyn Dialect,
    pub(crate) client: Client,
    pub(crate) borrowed_key: BorrowedKey,
    pub(crate) info: RwLock<WorkerInfo>,
    /// Why its last check failed.
    pub(crate) problem: Mutex<Option<String>>,
    /// Its shim's last report on the engine's memory.
    pub(crate) memory: Mutex<Option<Accounts>>,
    /// What each data-parallel rank has cached, while its KV events are followed.
    pub(crate) kv_caches: Mutex<BTreeMap<u32, KvCache>>,
    /// Reads of its blocks after their lease had ended.
    pub(crate) late_reads: AtomicU64,
    /// The legs that have failed here.
    pub(crate) errors: AtomicU64,
    pub(crate) transfers: Mutex<TransferStats>,
    pub(crate) attribution: Mutex<Attribution>,
    transfer_counters: CounterState,
    /// Whether the last of its reads from a tapped prefill was confirmed by a tap of its own.
    pub(crate) confirms_reads: AtomicBool,
    expired_leases: CounterState,
    aborted_requests: CounterState,
    decode_queue: CounterState,
    pub(crate) arrivals: Arc<Mutex<Arrivals>>,
    pub(crate) sources: Mutex<Sources<CachedFrom>>,
    pub(crate) liveness: Liveness,
    stats: Mutex<WorkerStats>,
    first_check: CancellationToken,
    check_requests: Notify,
}

impl Worker {
    pub(crate) fn new(
        id: WorkerId,
        spec: WorkerSpec,
        dialect: &'static dyn Dialect,
        client: Client,
    ) -> Self {
        let url = spec.url.to_string();
        Self {
            id,
            tag: XxHash3_64::oneshot(url.as_bytes()) as u32,
            url,
            dialect,
            spec,
            client,
            borrowed_key: BorrowedKey::default(),
            info: RwLock::default(),
            problem: Mutex::default(),
            memory: Mutex::default(),
            kv_caches: Mutex::default(),
            late_reads: AtomicU64::new(0),
            errors: AtomicU64::new(0),
            transfers: Mutex::default(),
            attribution: Mutex::default(),
            transfer_counters: CounterState::default(),
            confirms_reads: AtomicBool::new(false),
            expired_leases: CounterState::default(),
            aborted_requests: CounterState::default(),
            decode_queue: CounterState::default(),
            arrivals: Arc::default(),
            sources: Sources::new().into(),
            liveness: Liveness::default(),
            stats: Mutex::default(),
            first_check: CancellationToken::new(),
            check_requests: Notify::new(),
        }
    }

    pub(crate) fn role(&self) -> Role {
        self.spec.role
    }

    pub(crate) fn bootstrap_port(&self) -> u16 {
        self.spec.bootstrap_port.unwrap_or(DEFAULT_BOOTSTRAP_PORT)
    }

    /// The engine that the worker names in `/v1/models`. Its dialect does not tell, since other
    /// engines speak vLLM's too.
    pub(crate) fn stated_engine(&self) -> Option<&'static Engine> {
        engine_of(&self.info.read().models)
    }

    pub(crate) fn engine(&self) -> &'static Engine {
        self.engine_by(&self.info.read().models)
    }

    /// The engine that `models` names, or else that of the worker's dialect. A regular worker's
    /// dialect may be only the default.
    pub(crate) fn engine_by(&self, models: &[ListedModel]) -> &'static Engine {
        engine_of(models).unwrap_or(self.dialect.capabilities().engine)
    }

    /// The revision that its source has given it. An empty label is none.
    pub(crate) fn given_revision(&self) -> Option<&str> {
        self.spec.revision.as_deref().filter(|revision| !revision.is_empty())
    }

    pub(crate) fn pairing(&self, revision: &str) -> Pairing {
        let own = self.dialect.capabilities();
        let number = engines::ALL.iter().position(|it| it.capabilities().name == own.name);
        Pairing::new(own.name, number.unwrap_or(0), revision, own.runs_legs_together)
    }

    pub(crate) fn pages<'a>(&'a self, config: &'a Config) -> Pages<'a> {
        let has_shim = self.info.read().shim.is_some();
        Pages { client: &self.client, config, borrowed_key: &self.borrowed_key, has_shim }
    }

    /// `None` if its dialect has no late reads.
    pub(crate) fn expired_leases<'a>(&'a self, config: &'a Config) -> Option<CounterWatch<'a>> {
        let counter = &self.dialect.capabilities().late_reads?.expired_leases;
        Some(CounterWatch { counter, state: &self.expired_leases, pages: self.pages(config) })
    }

    /// `None` if its replies show every abort.
    pub(crate) fn aborted_requests<'a>(&'a self, config: &'a Config) -> Option<CounterWatch<'a>> {
        let counter = self.engine().hidden_aborts?;
        Some(CounterWatch { counter, state: &self.aborted_requests, pages: self.pages(config) })
    }

    /// `None` if its legs can be closed at any time.
    pub(crate) fn decode_queue<'a>(&'a self, config: &'a Config) -> Option<CounterWatch<'a>> {
        let counter = &self.dialect.capabilities().late_close?.counter;
        Some(CounterWatch { counter, state: &self.decode_queue, pages: self.pages(config) })
    }

    /// Whether, in its dialect, engines of its role count the transfers.
    pub(crate) fn counts_transfers(&self) -> bool {
        self.dialect.capabilities().transfer_counters.is_some_and(|it| it.role == self.role())
    }

    /// Scrapes its engine's counts of transfers. `None` if that fails, or if it has none.
    pub(crate) async fn engine_counts(&self, config: &Config) -> Option<EngineCounts> {
        let counters = self.dialect.capabilities().transfer_counters;
        let counters = counters.filter(|_| self.counts_transfers())?;
        let (counter, state) = (&counters.counter, &self.transfer_counters);
        (counters.read)(&CounterWatch { counter, state, pages: self.pages(config) }.page().await?)
    }

    /// The worker's port is closed, so whatever answers there next has new counters.
    pub(crate) fn on_gone(&self) {
        self.expired_leases.on_gone();
        self.aborted_requests.on_gone();
    }

    pub(crate) fn shim(&self) -> Option<Arc<ShimLink>> {
        self.info.read().shim.clone()
    }

    /// The scheduler counts a worker's ranks from 0. An engine that reports its ranks may not.
    pub(crate) fn rank(&self, index: Option<u32>) -> Rank {
        match self.info.read().engine_ids.iter().nth(index.unwrap_or(0) as usize) {
            Some((&number, id)) => {
                Rank { number: index.map(|_| number), engine_id: Some(id.clone()) }
            }
            None => Rank { number: index, engine_id: None },
        }
    }

    /// The number in the whole deployment of its rank `index`.
    pub(crate) fn global_rank(&self, index: u32) -> u32 {
        self.info.read().first_rank.unwrap_or(0).saturating_add(index)
    }

    pub(crate) fn cached_blocks(&self) -> Option<u64> {
        self.kv_caches
            .lock()
            .values()
            .map(|cache| cache.len() as u64)
            .reduce(|sum, blocks| sum + blocks)
    }

    /// A random number for one request to this worker. Written as 32 hexadecimal digits after
    /// `resp_`, it is an id from which [`tag_of_response`] reads the worker's tag.
    pub(crate) fn nonce(&self) -> u128 {
        u128::from(self.tag) << 96 | rand::random::<u128>() >> 32
    }

    /// Posts to `/tokenize` or `/detokenize`. `None` if the worker fails or refuses.
    pub(crate) async fn ask_tokenizer<T: DeserializeOwned>(
        &self,
        path: &'static str,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Option<T> {
        let reply = self.client.post(path, headers, body.into()).send().await;
        let reply = reply.ok().filter(|reply| reply.status().is_success())?;
        let json = collect(reply.into_body(), TOKENIZER_REPLY_BYTES_MAX).await.ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub(crate) fn stats(&self) -> Vec<ModelStats> {
        self.stats.lock().0.clone()
    }

    /// A name that the worker does not list counts as its base model, so no client can add a label.
    pub(crate) fn update_stats(&self, model: Option<&str>, update: impl FnOnce(&mut ModelStats)) {
        let info = self.info.read();
        let listed = model.and_then(|name| info.model(name));
        let name = listed.or(info.models.first()).map_or("unknown", |listed| &listed.id);
        update(self.stats.lock().of(name));
    }

    pub(crate) fn is_checked(&self) -> bool {
        self.first_check.is_cancelled()
    }

    pub(crate) fn on_checked(&self) {
        self.first_check.cancel();
    }

    /// Waits until its first health check has ended, well or not.
    pub(crate) async fn until_checked(&self) {
        self.first_check.cancelled().await;
    }

    /// Asks its monitor not to wait for the next check's usual time.
    pub(crate) fn request_check(&self) {
        self.check_requests.notify_one();
    }

    pub(crate) async fn until_check_requested(&self) {
        self.check_requests.notified().await;
    }
}

pub(crate) fn tag_of_response(id: &str) -> Option<u32> {
    let digits = id.strip_prefix("resp_").filter(|digits| digits.len() == 32)?;
    Some((u128::from_str_radix(digits, 16).ok()? >> 96) as u32)
}

/// The leg that a worker of this role serves.
pub(crate) fn leg_of(role: Role) -> Leg {
    match role {
        Role::Prefill => Leg::Prefill,
        Role::Decode | Role::Regular => Leg::Decode,
    }
}
