//! Holds tenants to their quotas. A tenant takes memory only while it has requests open or has used
//! part of its quota.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    decision::Refusal,
    ids::Time,
    tally::Tally,
    tenant::{Quota, Rate, TenantKey},
};

const ACCOUNTS_MAX: usize = 1 << 18;
/// The accounts that are looked at to find one to forget.
const EVICTION_SAMPLE: usize = 16;
/// The accounts that one sweep looks at, so that it is short.
const SWEEP_STEP: usize = 2048;

/// A token bucket, kept as the time at which it is full again.
#[derive(Clone, Copy, Default)]
pub struct Bucket {
    full_at: Time,
}

impl Bucket {
    /// How long until the bucket has a token. `None` if it has one now.
    pub fn wait(self, rate: Option<Rate>, now: Time) -> Option<Duration> {
        let Rate { count, period } = rate?;
        let used = self.full_at.saturating_sub(now) + period / count.get();
        used.checked_sub(period).filter(|wait| !wait.is_zero())
    }

    /// Takes `amount` tokens. The bucket may go into debt, since an answer's length is known only
    /// afterwards.
    pub fn take(&mut self, rate: Option<Rate>, amount: u64, now: Time) {
        if let Some(rate) = rate {
            self.full_at = self.full_at.max(now).saturating_add(time_for(rate, amount));
        }
    }

    fn give_back(&mut self, rate: Option<Rate>, amount: u64) {
        if let Some(rate) = rate {
            self.full_at = self.full_at.saturating_sub(time_for(rate, amount));
        }
    }

    /// Carries the usage over to a new rate. A lower rate may leave the bucket empty, but usage
    /// that the old rate allowed never becomes a debt.
    fn change_rate(&mut self, old: Option<Rate>, new: Option<Rate>, now: Time) {
        let left = self.full_at.saturating_sub(now);
        self.full_at = old.zip(new).map_or(Time::ZERO, |(old, new)| {
            let used = left.div_duration_f64(old.period) * f64::from(old.count.get());
            now.saturating_add(time_for(new, used.ceil() as u64).min(new.period.max(left)))
        });
    }
}

fn time_for(rate: Rate, amount: u64) -> Duration {
    let nanos = rate.period.as_nanos() * u128::from(amount) / u128::from(rate.count.get());
    Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
}

#[derive(Default)]
struct Account {
    quota: Quota,
    /// Counted without a limit too, since a reload may add one.
    open: usize,
    requests: Bucket,
    tokens: Bucket,
}

impl Account {
    /// When both buckets are full again, so that the account can be dropped. `None` while it has
    /// requests open.
    fn idle_at(&self) -> Option<Time> {
        (self.open == 0).then(|| self.requests.full_at.max(self.tokens.full_at))
    }
}

#[derive(Default)]
pub(crate) struct Quotas {
    /// A tree has no pauses for rehashing, and keeps each key's tenants together.
    accounts: BTreeMap<TenantKey, Account>,
    by_key: Tally<()>,
    /// Where the next sweep begins.
    swept_to: TenantKey,
    /// The latest time that is known here.
    now: Time,
}

impl Quotas {
    pub(crate) fn take_request(
        &mut self,
        tenant: TenantKey,
        quota: Quota,
        now: Time,
    ) -> Result<(), Refusal> {
        self.now = now;
        let account = self.account(tenant, quota);
        let of_requests = account.requests.wait(quota.requests, now).map(Refusal::OverRequestRate);
        let of_tokens = || account.tokens.wait(quota.tokens, now).map(Refusal::OverTokenRate);
        of_requests.or_else(of_tokens).map_or(Ok(()), Err)?;
        account.requests.take(quota.requests, 1, now);
        Ok(())
    }

    pub(crate) fn may_open(&self, tenant: TenantKey, quota: Quota) -> bool {
        let open = || self.accounts.get(&tenant).map_or(0, |account| account.open);
        quota.open.is_none_or(|limit| open() < limit)
    }

    pub(crate) fn open(&mut self, tenant: TenantKey, quota: Quota) {
        match self.accounts.get_mut(&tenant).filter(|account| account.quota == quota) {
            Some(account) => account.open += 1,
            None => self.account(tenant, quota).open += 1,
        }
    }

    /// Requests that arrive together all pass [`Self::take_request`], so the tokens are checked again.
    pub(crate) fn take_prompt(
        &mut self,
        tenant: TenantKey,
        tokens: u64,
        now: Time,
    ) -> Result<(), Refusal> {
        let Some(account) = self.accounts.get_mut(&tenant) else { return Ok(()) };
        if let Some(wait) = account.tokens.wait(account.quota.tokens, now) {
            return Err(Refusal::OverTokenRate(wait));
        }
        account.tokens.take(account.quota.tokens, tokens, now);
        Ok(())
    }

    pub(crate) fn close(
        &mut self,
        tenant: TenantKey,
        was_open: bool,
        unused_tokens: u64,
        output_tokens: u64,
        now: Time,
    ) {
        self.now = now;
        if let Some(account) = self.accounts.get_mut(&tenant) {
            account.open -= usize::from(was_open);
            account.tokens.give_back(account.quota.tokens, unused_tokens);
            account.tokens.take(account.quota.tokens, output_tokens, now);
        }
    }

    /// A tenant's account, which follows `quota` from now on.
    fn account(&mut self, tenant: TenantKey, quota: Quota) -> &mut Account {
        if !self.accounts.contains_key(&tenant) {
            // Sweep two accounts for each new one, so that idle accounts are dropped faster than
            // new ones arrive.
            if self.accounts.len() > SWEEP_STEP {
                self.forget_idle(2);
            }
            if self.accounts.len() >= ACCOUNTS_MAX {
                self.evict_for(tenant);
            }
            self.by_key.add((), tenant.key, 1);
        }
        let account = self.accounts.entry(tenant).or_default();
        let old = std::mem::replace(&mut account.quota, quota);
        if old.requests != quota.requests {
            account.requests.change_rate(old.requests, quota.requests, self.now);
        }
        if old.tokens != quota.tokens {
            account.tokens.change_rate(old.tokens, quota.tokens, self.now);
        }
        account
    }

    /// Evicts an idle tenant of the client key with the most accounts, so that other keys' quotas
    /// are untouched. Names are hashes, so the accounts next to the newcomer's are a random sample.
    fn evict_for(&mut self, newcomer: TenantKey) {
        let Some(key) = self.by_key.largest((), newcomer.key) else { return };
        let at = |name| TenantKey { key, name };
        let later = self.accounts.range(at(newcomer.name)..=at(u64::MAX));
        let sample = later.chain(self.accounts.range(at(0)..at(newcomer.name)));
        let idle = sample
            .take(EVICTION_SAMPLE)
            .filter_map(|(&tenant, account)| Some((account.idle_at()?, tenant)));
        if let Some((_, tenant)) = idle.min() {
            self.forget(tenant);
        }
    }

    /// Forgets some of the tenants that have their whole quota again.
    pub(crate) fn sweep(&mut self, now: Time) {
        self.now = now;
        self.forget_idle(SWEEP_STEP);
    }

    fn forget_idle(&mut self, steps: usize) {
        let mut accounts = self.accounts.range(self.swept_to..);
        let is_idle = |account: &Account| account.idle_at().is_some_and(|time| time <= self.now);
        let idle = accounts.by_ref().take(steps).filter(|(_, account)| is_idle(account));
        let idle: Vec<_> = idle.map(|(&tenant, _)| tenant).collect();
        self.swept_to = accounts.next().map(|(&tenant, _)| tenant).unwrap_or_default();
        idle.into_iter().for_each(|tenant| self.forget(tenant));
    }

    fn forget(&mut self, tenant: TenantKey) {
        self.accounts.remove(&tenant);
        self.by_key.add((), tenant.key, -1);
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.accounts.len()
    }
}
