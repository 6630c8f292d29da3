//! `kvgate demo`.

mod client;
mod cluster;
mod scenarios;

use bytesize::ByteSize;
use serde_json::{Value, json};

use self::{
    client::Answer,
    cluster::{Addresses, Cluster, ClusterOptions},
};
use super::engine::{DEFAULT_MODEL, fetch_model};
use crate::{flags::Transport, output, service::Signals};

const QUESTION: &str = "Why is the sky blue?";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Use a fast stand-in for the model, with nothing to download
    #[arg(long, conflicts_with = "model")]
    sim: bool,

    /// A Llama model: its name on Hugging Face's hub, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,

    /// What carries the KV blocks
    #[arg(long, default_value = "auto")]
    transport: Transport,

    /// Make decode leak, and let the audit name the code that does
    #[arg(long)]
    leak: bool,

    /// Spoil decode's reads, and see the answers stay right
    #[arg(long)]
    faults: bool,

    /// Answer this once, and exit
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,

    /// Answer once, print one JSON object, and exit
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let mut cluster = Cluster::default();
    let outcome = tokio::select! {
        outcome = run_demo(&args, &mut cluster) => outcome,
        () = signals.next() => Ok(()),
    };
    cluster.stop().await;
    outcome
}

/// Prints the demo's commentary, unless `--json` was given.
#[derive(Clone, Copy)]
struct Narrator {
    is_silent: bool,
}

impl Narrator {
    fn say(self, text: &str) {
        if !self.is_silent {
            output::text(output::printable(text));
        }
    }
}

async fn run_demo(args: &Args, cluster: &mut Cluster) -> anyhow::Result<()> {
    let narrator = Narrator { is_silent: args.json };
    if !args.sim {
        fetch_model(args.model.clone()).await?;
    }
    let options = ClusterOptions {
        model: (!args.sim).then_some(&*args.model),
        transport: args.transport.resolve(),
        keeps_serving: args.prompt.is_none() && !args.json,
        leaks: args.leak,
        has_faults: args.faults,
    };
    narrator.say(&format!(
        "Starting prefill, decode with its shim, and the gateway, on {}\n",
        options.transport
    ));
    let addresses = cluster.start(&options).await?;

    let question = args.prompt.as_deref().unwrap_or(QUESTION);
    narrator.say(&format!("\n> {question}\n"));
    let answer = client::ask(&addresses.gateway, question, |text| narrator.say(text)).await?;
    let ledger = client::ledger(&addresses.decode).await?;
    narrator.say(&format!("\n\n{}", summary(&answer, &ledger)));
    let mut report = as_json(&answer, &ledger);
    if args.faults {
        cluster.inject(scenarios::PLAN, &addresses.decode).await?;
        report["faults"] = scenarios::faults(&addresses, question, narrator).await?;
    }
    if args.leak {
        report["leak"] = scenarios::leak(addresses.decode_pid, narrator).await?;
    }
    if args.json {
        output::line(report);
    }
    if options.keeps_serving {
        narrator.say(&usage_hints(&addresses));
        cluster.wait_for_exit().await?;
    }
    Ok(())
}

fn as_json(answer: &Answer, ledger: &Value) -> Value {
    let phases = ["queue", "prefill", "handoff", "claim_ms", "read_ms", "commit_ms"];
    let phases =
        phases.map(|name| (name.trim_end_matches("_ms").to_owned(), json!(answer.number(name))));
    json!({
        "text": answer.text,
        "transport": answer.field("transport"),
        "lane": answer.field("lane"),
        "kv_blocks": answer.number("blocks") as u64,
        "kv_bytes": answer.number("bytes") as u64,
        "prompt_tokens": answer.usage["prompt_tokens"],
        "completion_tokens": answer.usage["completion_tokens"],
        "phases_ms": serde_json::Map::from_iter(phases),
        "ledger": ledger,
    })
}

fn summary(answer: &Answer, ledger: &Value) -> String {
    let size = |bytes: &Value| ByteSize(bytes.as_u64().unwrap_or(0));
    let queue = answer.number("queue");
    let prefill = answer.number("prefill");
    let offer = answer.number("handoff");
    let claim = answer.number("claim_ms");
    let read = answer.number("read_ms");
    let commit = answer.number("commit_ms");
    let prompt = &answer.usage["prompt_tokens"];
    let completion = &answer.usage["completion_tokens"];
    format!(
        "KV cache  {} blocks, {}, over {} (lane {}), confirmed and checksummed\n\
         Prefill   {prefill:.1} ms for {prompt} tokens, after {queue:.1} ms for a decode slot\n\
         Hand-off  offer {offer:.1} ms, claim {claim:.1} ms, read {read:.1} ms, commit {commit:.1} ms\n\
         Decode    {:.0} ms for {completion} tokens; it computed {} of the prompt's\n\
         Ledger    decode has {} registered, {} read, {} blocks in use, {} leases open\n",
        answer.field("blocks"),
        ByteSize(answer.number("bytes") as u64),
        answer.field("transport"),
        answer.field("lane"),
        answer.streamed_for.as_secs_f64() * 1e3,
        ledger["prompt_tokens_computed"],
        size(&ledger["registered_bytes"]),
        size(&ledger["kv_bytes_read"]),
        ledger["blocks_in_use"],
        ledger["leases_open"],
    )
}

fn usage_hints(Addresses { gateway, metrics, decode, .. }: &Addresses) -> String {
    let body = r#"{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}"#;
    format!(
        "\nServing until Ctrl-C. Try:\n  \
         curl {gateway}/v1/chat/completions -d '{body}'\n  \
         curl {decode}/ledger\n  \
         kvgate top --url {metrics}\n"
    )
}
