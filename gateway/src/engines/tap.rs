//! What a stock engine says about its taps. `python/kvtransfer/tap` writes the other side.

use bytes::Bytes;
use kvgate_protocol::json::{self, Edit, Object};
use kvtransfer::Address;

use super::{dialect::Taps, vllm::PARAMS};

/// The page of a bootstrap server that names the tap with the records of all its engine's ranks.
pub(crate) const COLLECTOR_PATH: &str = "/kvtransfer/tap";
const HANDOFF_MEMBER: &str = "kv_taps";
const RANKS_MAX: usize = 256;

impl Taps {
    /// The taps that a prefill has named in its `kv_transfer_params`.
    pub(super) fn in_params(handoff: &Object) -> Option<Self> {
        let params = handoff.get(PARAMS)?;
        // Most hand-offs have none, and their long lists of blocks need not be parsed.
        memchr::memmem::find(params, HANDOFF_MEMBER.as_bytes())?;
        let taps: Self = serde_json::from_slice(json::get(params, &[HANDOFF_MEMBER])?).ok()?;
        (taps.addresses.len() <= RANKS_MAX).then_some(taps)
    }

    /// `name` is the JSON of the string or number that names the request.
    pub(super) fn at_collector(collector: &Address, name: &[u8]) -> Option<Self> {
        let request = str::from_utf8(name).ok()?.trim_matches('"').to_owned();
        Some(Self { request, addresses: vec![collector.clone()], confirms: false })
    }
}

/// Reads the page at [`COLLECTOR_PATH`].
pub(crate) fn collector_in(page: &[u8]) -> Option<Address> {
    serde_json::from_slice(json::get(page, &["address"])?).ok()
}

/// The hand-off in a form that only a decode with a tap will read from. Any other computes the
/// prompt, so a decode that has restarted without its tap makes no read that nobody checks.
pub(crate) fn for_tapped_decode(handoff: &Object) -> Option<Object> {
    let edits =
        [Edit::set("do_remote_prefill", "false"), Edit::set("do_confirmed_remote_prefill", "true")];
    let params: Bytes = handoff.child(PARAMS).ok()??.splice(&edits).into_bytes();
    Some(handoff.edited(&[Edit::Set(PARAMS, params)]))
}
