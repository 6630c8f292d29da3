//! Two prefills and two decodes that behave as stock vLLM does on NIXL, for a drill with no engine.
//!
//! Their taps inject faults and confirm nothing, so only the gateway stands between a late read and
//! the client. A decode sends a stream's headers before it reads, and the first one recomputes.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use kvgate_http::{Listener, Origin};
use kvtransfer::{
    FaultKind, FaultSite, Ledger, TransportKind,
    tap::{Abilities, Injector, Operation, Tap},
};
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::taps::DIRECTORY_PATH;
use crate::{
    chaos::POLL_INTERVAL,
    mock::{Act, Engine, Fabric, MockEngine, Seen},
};

const KINDS: [FaultKind; 7] = {
    use FaultKind::{Delay, FlipBit, Freeze, LostPeer, QueuePairError, ShortRead, Stall};
    [Delay, Stall, QueuePairError, LostPeer, Freeze, FlipBit, ShortRead]
};

/// The engines serve until it is dropped.
pub struct Simulated {
    /// Each engine's role and URL.
    pub workers: Vec<(FaultSite, Origin)>,
    /// What they share.
    pub fabric: Arc<Fabric>,
    _serving: DropGuard,
}

impl Simulated {
    /// Blocks that no decode has read are freed after `lease`.
    pub fn start(key: &str, lease: Duration) -> io::Result<Self> {
        let (fabric, stop) = (Fabric::new("nixl"), CancellationToken::new());
        let mut workers = Vec::new();
        for (site, number) in [FaultSite::Prefill, FaultSite::Decode]
            .into_iter()
            .flat_map(|site| [(site, 1), (site, 2)])
        {
            let tap = Tap::new(&Ledger::new(0)).map_err(io::Error::other)?;
            let moves_blocks = site == FaultSite::Decode;
            let abilities = Abilities {
                transport: TransportKind::Nixl,
                sites: vec![site],
                kinds: KINDS.into(),
                moves_blocks,
            };
            let injector = Arc::new(Injector::new(abilities, Some(key)));
            tap.allow_faults(Arc::clone(&injector));
            let script = move |seen: &Seen| match &*seen.path {
                DIRECTORY_PATH => {
                    let addresses = Vec::from_iter(tap.listen(Ipv4Addr::LOCALHOST.into()));
                    Act::Reply(200, json!({"addresses": addresses}).to_string())
                }
                _ if seen.json["kv_transfer_params"]["do_remote_prefill"] != true => Act::Usual,
                _ if seen.json["stream"] == true => Act::Headed(read(&injector, lease).into()),
                _ => read(&injector, lease),
            };
            let engine =
                Engine { recomputes: number == 1, ..Engine::new(site.name(), "simulated") };
            let listener =
                Listener::bind((Ipv4Addr::LOCALHOST, 0).into()).map_err(io::Error::other)?;
            workers.push((site, listener.origin()));
            MockEngine::new(&fabric, engine, script).serve(listener, stop.clone());
        }
        let prefills = Arc::clone(&fabric);
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            loop {
                sleep(POLL_INTERVAL).await;
                prefills.expire_after(lease);
            }
        }));
        Ok(Self { workers, fabric, _serving: stop.drop_guard() })
    }
}

/// A decode's read. One that comes after its lease has run out gets another request's blocks.
fn read(injector: &Arc<Injector>, lease: Duration) -> Act {
    let Some(fault) = injector.draw(Operation::Transfer) else { return Act::Usual };
    match fault.kind {
        FaultKind::Delay => Act::Usual.after(fault.time),
        // A plan's freeze is sized for a real engine's lease, and the simulated lease is much
        // shorter.
        FaultKind::Freeze => Act::Usual.after(fault.time.min(lease * 2)),
        FaultKind::Stall => {
            let (injector, plan) = (Arc::clone(injector), injector.changes());
            Act::Later(Box::pin(async move {
                while injector.changes() == plan {
                    sleep(POLL_INTERVAL).await;
                }
                Act::Usual
            }))
        }
        FaultKind::FlipBit | FaultKind::ShortRead => Act::UsualThen(Act::Garbled.into()),
        _ => Act::WithoutBlocks,
    }
}
