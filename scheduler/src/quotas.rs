//! Holds tenants to their quotas. A tenant takes memory only while it has used part of its quota.

use std::{collections::HashMap, time::Duration};

use crate::{
    decision::Refusal,
    ids::{RequestId, Time},
    tenant::{Quota, Rate, TenantKey},
};

const ACCOUNTS_MAX: usize = 1 << 18;

/// A token bucket, kept as the time at which it is full again.
#[derive(Clone, Copy, Default)]
pub struct Bucket {
    full_at: Time,
}

impl Bucket {
    /// How long until there is room for one more, if there is none now.
    pub fn wait(self, rate: Option<Rate>, now: Time) -> Option<Duration> {
        let Rate { count, period } = rate?;
        let used = self.full_at.saturating_sub(now) + period / count.get();
        used.checked_sub(period).filter(|wait| !wait.is_zero())
    }

    /// It may go into debt, since an answer's length is known only afterwards.
    pub fn take(&mut self, rate: Option<Rate>, amount: u64, now: Time) {
        let Some(Rate { count, period }) = rate else { return };
        let nanos = period.as_nanos() * u128::from(amount) / u128::from(count.get());
        let time = Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
        self.full_at = self.full_at.max(now).saturating_add(time);
    }
}

#[derive(Default)]
struct Account {
    quota: Quota,
    open: usize,
    requests: Bucket,
    tokens: Bucket,
}

#[derive(Default)]
pub(crate) struct Quotas {
    accounts: HashMap<TenantKey, Account>,
    /// The open requests that count against a quota.
    account_of: HashMap<RequestId, TenantKey>,
}

impl Quotas {
    pub(crate) fn take_request(
        &mut self,
        tenant: TenantKey,
        quota: Quota,
        now: Time,
    ) -> Result<(), Refusal> {
        if self.accounts.len() >= ACCOUNTS_MAX && !self.accounts.contains_key(&tenant) {
            return Err(Refusal::QueueFull);
        }
        let account = self.accounts.entry(tenant).or_default();
        // A bucket counts in time, which means nothing at another rate.
        if account.quota.requests != quota.requests {
            account.requests = Bucket::default();
        }
        if account.quota.tokens != quota.tokens {
            account.tokens = Bucket::default();
        }
        account.quota = quota;
        let of_requests = account.requests.wait(quota.requests, now).map(Refusal::OverRequestRate);
        let of_tokens = || account.tokens.wait(quota.tokens, now).map(Refusal::OverTokenRate);
        of_requests.or_else(of_tokens).map_or(Ok(()), Err)?;
        account.requests.take(quota.requests, 1, now);
        Ok(())
    }

    pub(crate) fn may_open(&self, tenant: TenantKey, quota: Quota) -> bool {
        let open = self.accounts.get(&tenant).map_or(0, |account| account.open);
        quota.open.is_none_or(|limit| open < limit)
    }

    pub(crate) fn open(&mut self, request: RequestId, tenant: TenantKey, quota: Quota) {
        self.accounts
            .entry(tenant)
            .or_insert_with(|| Account { quota, ..Account::default() })
            .open += 1;
        self.account_of.insert(request, tenant);
    }

    /// Requests that arrive together all pass [`Self::take_request`], so the tokens are checked again.
    pub(crate) fn take_prompt(
        &mut self,
        request: RequestId,
        tokens: u64,
        now: Time,
    ) -> Result<(), Refusal> {
        let tenant = self.account_of.get(&request);
        let Some(account) = tenant.and_then(|tenant| self.accounts.get_mut(tenant)) else {
            return Ok(());
        };
        if let Some(wait) = account.tokens.wait(account.quota.tokens, now) {
            return Err(Refusal::OverTokenRate(wait));
        }
        account.tokens.take(account.quota.tokens, tokens, now);
        Ok(())
    }

    pub(crate) fn close(&mut self, request: RequestId, output_tokens: u64, now: Time) {
        if self.account_of.is_empty() {
            return;
        }
        let tenant = self.account_of.remove(&request);
        if let Some(account) = tenant.and_then(|tenant| self.accounts.get_mut(&tenant)) {
            account.open -= 1;
            account.tokens.take(account.quota.tokens, output_tokens, now);
        }
    }

    /// Forgets the tenants that have their whole quota again.
    pub(crate) fn sweep(&mut self, now: Time) {
        self.accounts.retain(|_, account| {
            account.open > 0 || account.requests.full_at.max(account.tokens.full_at) > now
        });
        self.accounts.shrink_to(2 * self.accounts.len());
        self.account_of.shrink_to(2 * self.account_of.len());
    }

    #[cfg(test)]
    pub(crate) fn capacity(&self) -> usize {
        self.accounts.capacity() + self.account_of.capacity()
    }
}
