//! From the flags for keys and quotas to the gateway's settings.

use anyhow::{Context, anyhow, ensure};
use kvgate_gateway::{ClientKey, Keys, Tenancy};
use kvgate_scheduler::{Class, Quota};

use super::Args;
use crate::flags;

impl Args {
    pub(super) fn keys(&self) -> anyhow::Result<Keys> {
        let flags = &self.security;
        let mut clients = Vec::<ClientKey>::new();
        for value in &flags.client_key {
            if let Some((option, text)) = key_option(value) {
                let client = clients
                    .last_mut()
                    .with_context(|| format!("--client-key takes a key before its {option}"))?;
                set_option(client, option, text)
                    .map_err(|problem| anyhow!("--client-key: {option}: {problem}"))?;
            } else {
                let key = value.parse().context("--client-key")?;
                let name = format!("key-{}", clients.len() + 1);
                clients.push(ClientKey {
                    key,
                    name,
                    is_named: false,
                    shared_cache: None,
                    class: Class::Default,
                    quota: self.usual_quota(),
                });
            }
        }
        ensure!(
            self.usual_quota() == Quota::default()
                || !clients.is_empty()
                || self.tenants.trust_tenant_header,
            "--client-rate-limit needs --client-key or --trust-tenant-header, and so do --client-token-limit and --client-open-limit"
        );
        let admin = flags::key("--admin-key", flags.admin_key.as_deref())?;
        ensure!(
            !clients.iter().any(|client| Some(&client.key) == admin.as_ref()),
            "--admin-key must not be a client's key"
        );
        Ok(Keys { clients, admin, engine: flags::key("--api-key", flags.api_key.as_deref())? })
    }

    pub(super) fn tenancy(&self) -> Tenancy {
        let flags = &self.tenants;
        Tenancy {
            priority_header: flags.priority_header_name.clone(),
            tenant_header: flags.trust_tenant_header.then(|| flags.tenant_header_name.clone()),
            quota: self.usual_quota(),
            cache: flags.tenant_cache,
        }
    }

    /// In SMG, `--api-key` also authenticates clients. Here it is only sent to the workers, so a
    /// command line copied from SMG would let anyone use them.
    pub(super) fn check_engine_key_is_guarded(&self, keys: &Keys) -> anyhow::Result<()> {
        let is_open = keys.engine.is_some() && keys.clients.is_empty();
        let is_local = self.host.is_loopback() && !self.is_smg_command_line();
        ensure!(
            !is_open || is_local || self.security.allow_anonymous_clients,
            "--api-key is only the workers' key here, so clients would need none: give --client-key, which may be the same key, or --allow-anonymous-clients"
        );
        Ok(())
    }

    fn usual_quota(&self) -> Quota {
        let flags = &self.tenants;
        Quota {
            requests: flags.client_rate_limit,
            tokens: flags.client_token_limit,
            open: flags.client_open_limit,
        }
    }
}

/// An option's name and value, unless this word is a key.
pub(super) fn key_option(word: &str) -> Option<(&str, &str)> {
    // A key in base64 may have a slash too, so only a number, a slash and a short unit is a rate.
    let is_rate = word
        .split_once('/')
        .is_some_and(|(count, unit)| count.parse::<u64>().is_ok() && unit.len() <= "minutes".len());
    let named = word
        .split_once('=')
        .filter(|(name, _)| ["name", "class", "tokens", "open", "cache"].contains(name));
    named.or(is_rate.then_some(("rate", word)))
}

fn set_option(client: &mut ClientKey, option: &str, text: &str) -> Result<(), String> {
    match option {
        "name" | "cache" if text.is_empty() => return Err("expected a name".into()),
        "name" => (client.name, client.is_named) = (text.into(), true),
        "cache" => client.shared_cache = Some(text.into()),
        "class" => {
            client.class =
                Class::named(text.as_bytes()).ok_or("expected interactive, default or bulk")?
        }
        "tokens" => client.quota.tokens = Some(text.parse()?),
        "open" => client.quota.open = Some(flags::count(text)?),
        _ => client.quota.requests = Some(text.parse()?),
    }
    Ok(())
}
