//! `kvgate demo`.

mod cluster;
mod mishaps;
mod question;

use bytesize::ByteSize;
use serde_json::{Value, json};

use self::{
    cluster::{Addresses, Cluster, Setup},
    question::Answer,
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
    let (mut signals, mut cluster) = (Signals::catch()?, Cluster::default());
    let outcome = tokio::select! {
        outcome = show(&args, &mut cluster) => outcome,
        () = signals.next() => Ok(()),
    };
    cluster.stop().await;
    outcome
}

/// The demo's words for people, which `--json` silences.
#[derive(Clone, Copy)]
struct Voice {
    is_silent: bool,
}

impl Voice {
    fn say(self, text: &str) {
        if !self.is_silent {
            output::text(output::printable(text));
        }
    }
}

async fn show(args: &Args, cluster: &mut Cluster) -> anyhow::Result<()> {
    let voice = Voice { is_silent: args.json };
    if !args.sim {
        fetch_model(args.model.clone()).await?;
    }
    let setup = Setup {
        model: (!args.sim).then_some(&*args.model),
        transport: args.transport.resolve(),
        stays_up: args.prompt.is_none() && !args.json,
        leaks: args.leak,
        has_faults: args.faults,
    };
    voice.say(&format!(
        "Starting prefill, decode with its shim, and the gateway, on {}\n",
        setup.transport
    ));
    let addresses = cluster.start(&setup).await?;

    let question = args.prompt.as_deref().unwrap_or(QUESTION);
    voice.say(&format!("\n> {question}\n"));
    let answer = question::ask(&addresses.gateway, question, |text| voice.say(text)).await?;
    let ledger = question::ledger(&addresses.decode).await?;
    voice.say(&format!("\n\n{}", summary(&answer, &ledger)));
    let mut report = as_json(&answer, &ledger);
    if args.faults {
        cluster.inject(mishaps::PLAN, &addresses.decode).await?;
        report["faults"] = mishaps::faults(&addresses, question, voice).await?;
    }
    if args.leak {
        report["leak"] = mishaps::leak(addresses.decode_pid, voice).await?;
    }
    if args.json {
        output::line(report);
    }
    if setup.stays_up {
        voice.say(&invitation(&addresses));
        cluster.watch().await?;
    }
    Ok(())
}

fn as_json(answer: &Answer, ledger: &Value) -> Value {
    let phases = ["queue", "prefill", "handoff", "claim_ms", "read_ms", "commit_ms"];
    let phases =
        phases.map(|name| (name.trim_end_matches("_ms").to_owned(), json!(answer.number(name))));
    json!({
        "text": answer.text,
        "transport": answer.word("transport"),
        "lane": answer.word("lane"),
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
    let [queue, prefill, offer, claim, read, commit] =
        ["queue", "prefill", "handoff", "claim_ms", "read_ms", "commit_ms"]
            .map(|name| answer.number(name));
    let (prompt, completion) = (&answer.usage["prompt_tokens"], &answer.usage["completion_tokens"]);
    format!(
        "KV cache  {} blocks, {}, over {} (lane {}), confirmed and checksummed\n\
         Prefill   {prefill:.1} ms for {prompt} tokens, after {queue:.1} ms for a decode slot\n\
         Hand-off  offer {offer:.1} ms, claim {claim:.1} ms, read {read:.1} ms, commit {commit:.1} ms\n\
         Decode    {:.0} ms for {completion} tokens; it computed {} of the prompt's\n\
         Ledger    decode has {} registered, {} read, {} blocks in use, {} leases open\n",
        answer.word("blocks"),
        ByteSize(answer.number("bytes") as u64),
        answer.word("transport"),
        answer.word("lane"),
        answer.streamed_for.as_secs_f64() * 1e3,
        ledger["prompt_tokens_computed"],
        size(&ledger["registered_bytes"]),
        size(&ledger["kv_bytes_read"]),
        ledger["blocks_in_use"],
        ledger["leases_open"],
    )
}

fn invitation(Addresses { gateway, metrics, decode, .. }: &Addresses) -> String {
    let body = r#"{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}"#;
    format!(
        "\nServing until Ctrl-C. Try:\n  \
         curl {gateway}/v1/chat/completions -d '{body}'\n  \
         curl {decode}/ledger\n  \
         kvgate top --url {metrics}\n"
    )
}
