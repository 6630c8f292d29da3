//! Detects that the write for which a decode engine waits can no longer come.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{
    calls::{Call, call},
    control::Tap,
};
use crate::Address;

/// The time between polls. After the last poll the watch waits this long again, for the
/// notification of a write that has just ended.
const INTERVAL: Duration = Duration::from_secs(1);

/// Asks a request's lenders whether they still hold its blocks, until it is dropped.
pub struct LeaseWatch(AbortOnDropHandle<()>);

impl LeaseWatch {
    /// Whether every lender has answered that the blocks are gone. No write can come then, since a
    /// tap allows writes only from held blocks. A lender that does not answer may still write.
    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }
}

impl Tap {
    /// `lenders` are the taps of all the ranks that may write the request's blocks.
    pub fn watch_lease(&self, request: String, lenders: Vec<Address>) -> LeaseWatch {
        let link = self.link().clone();
        LeaseWatch(AbortOnDropHandle::new(self.link().runtime().spawn(async move {
            let question = Call::IsHeld { request: &request };
            loop {
                sleep(INTERVAL).await;
                let answers = join_all(lenders.iter().map(|it| call(&link, it, &question))).await;
                if answers.iter().all(|is_held| matches!(is_held, Ok(false))) {
                    return sleep(INTERVAL).await;
                }
            }
        })))
    }
}
