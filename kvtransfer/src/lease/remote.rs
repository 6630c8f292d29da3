//! Calls to the lender of a ticket.

use std::{sync::Arc, time::Duration};

use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use super::{
    Record, Ticket, TransferError,
    ids::SecretId,
    wire::{self, Action, Grant, Request, Response},
};
use crate::{Link, TransportError, transport::Connection};

/// Every request of the protocol is idempotent, so it is sent again if its response is lost.
const CALL_ATTEMPTS: u32 = 2;

/// The result of a request to a lender.
pub(super) type Answer<T> = Result<Option<T>, TransferError>;

impl Link {
    /// Ends a lease, claimed or not. Releasing a lease that has already ended succeeds.
    pub async fn release(&self, ticket: &Ticket) -> Result<(), TransferError> {
        self.ask::<Grant>(ticket, Action::Release { claimant: None }).await.map(drop)
    }

    /// The record of a ticket's transfer, if its reader has
    /// [left](crate::NodeConfig::report_to_lender) one with the lender.
    pub async fn record_of(&self, ticket: &Ticket) -> Result<Option<Record>, TransferError> {
        let text: Option<String> = self.ask(ticket, Action::GetRecord).await?;
        let parse = |text: String| Record::parse(text.as_bytes()).ok_or(TransportError::Malformed);
        Ok(text.map(parse).transpose()?)
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        ticket: &Ticket,
        action: Action,
    ) -> Answer<T> {
        Remote::connect(self, ticket).await?.call(action).await
    }
}

/// The lender of a ticket, as the ticket's holder calls it.
pub(super) struct Remote<'a> {
    ticket: &'a Ticket,
    pub(super) connection: Arc<dyn Connection>,
    call_timeout: Duration,
}

impl<'a> Remote<'a> {
    pub(super) async fn connect(link: &Link, ticket: &'a Ticket) -> Result<Self, TransportError> {
        let connection = link.connection(&ticket.address).await?;
        Ok(Self { ticket, connection, call_timeout: link.call_timeout() })
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, action: Action) -> Answer<T> {
        let Ticket { incarnation, lease, .. } = *self.ticket;
        let request = wire::encode(&Request { incarnation, lease, action });
        for _ in 0..CALL_ATTEMPTS {
            if let Ok(reply) =
                timeout(self.call_timeout, self.connection.call(request.clone())).await
            {
                return Ok(wire::decode::<Response<T>>(&reply?)??);
            }
        }
        Err(TransportError::TimedOut.into())
    }

    /// Renews the lease three times in each time to live. Returns only when a renewal fails.
    pub(super) async fn keep_renewed(&self, claimant: SecretId, ttl_ms: u64) -> TransferError {
        let interval = Duration::from_millis((ttl_ms / 3).max(1));
        loop {
            sleep(interval).await;
            if let Err(error) = self.call::<Grant>(Action::Renew { claimant }).await {
                return error;
            }
        }
    }
}
