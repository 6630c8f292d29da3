//! The flags that name workers for `doctor` and `chaos`.
//!
//! They are declared here for the parser and for `--help`. Their values are read by `serve`'s code,
//! through [`Layers`], so `serve`'s variables and settings file apply too.

use std::path::PathBuf;

use kvgate_gateway::{Config, engines::Dialect};
use kvgate_scheduler::Quota;

use crate::{
    commands::serve::{self, DiscoveryFlags, Layers},
    flags,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Workers")]
pub(super) struct WorkerFlags {
    /// The settings file of `kvgate serve`, which names the workers
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// A prefill worker, and for SGLang or Mooncake its bootstrap port. Repeat for more
    #[arg(long, num_args = 1..=2, value_names = ["URL", "BOOTSTRAP_PORT"], action = clap::ArgAction::Append)]
    prefill: Vec<String>,

    /// A decode worker, or its shim. Repeat for more
    #[arg(long, value_name = "URL")]
    decode: Vec<String>,

    /// Regular workers, which serve whole requests
    #[arg(long, num_args = 1.., value_name = "URL", action = clap::ArgAction::Append)]
    worker_urls: Vec<String>,

    /// The engines' P/D protocol
    #[arg(long, default_value = "nixl", value_name = "DIALECT", value_parser = flags::dialects())]
    pub(super) kv_connector: &'static dyn Dialect,

    /// The workers' API key, which may also be in KVGATE_API_KEY
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,

    #[command(flatten)]
    discovery: DiscoveryFlags,
}

/// The settings of a gateway of our own in front of the workers, or `None` if no worker was given.
/// Its only client is this process, so it has no client keys or quotas, and records nothing.
pub(super) fn own_gateway(layers: &Layers) -> anyhow::Result<Option<Config>> {
    let Some(mut config) = serve::gateway_config(layers)? else { return Ok(None) };
    config.keys.clients.clear();
    config.tenancy.tenant_header = None;
    config.tenancy.quota = Quota::default();
    config.traces = None;
    config.recording = None;
    Ok(Some(config))
}
