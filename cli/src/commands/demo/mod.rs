//! `kvgate demo`.

mod client;
mod cluster;
mod scenarios;

use anyhow::Context;
use bytesize::ByteSize;
use kvtransfer::Record;
use serde_json::{Value, json};

use self::{
    client::Answer,
    cluster::{Addresses, Cluster},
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

    /// Make decode leak, and let the audit name the code that leaks
    #[arg(long)]
    leak: bool,

    /// Corrupt decode's KV transfers, and show that the answers stay right
    #[arg(long)]
    faults: bool,

    /// Answer this once, and exit
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,

    /// Answer once, print one JSON object, and exit
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Whether the cluster stays up after the first answer.
    fn keeps_serving(&self) -> bool {
        self.prompt.is_none() && !self.json
    }

    /// Prints the demo's commentary, unless `--json` was given.
    fn say(&self, text: &str) {
        if !self.json {
            output::text(output::printable(text));
        }
    }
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

async fn run_demo(args: &Args, cluster: &mut Cluster) -> anyhow::Result<()> {
    if !args.sim {
        fetch_model(args.model.clone()).await?;
    }
    let transport = args.transport.resolve();
    args.say(&format!("Starting prefill, decode with its shim, and the gateway, on {transport}\n"));
    let addresses = cluster.start(args, transport).await?;

    let question = args.prompt.as_deref().unwrap_or(QUESTION);
    args.say(&format!("\n> {question}\n"));
    let answer = client::ask(&addresses.gateway, question, |text| args.say(text)).await?;
    let transfer = answer.transfer.as_ref().context("decode answered without a KV transfer")?;
    let ledger = client::ledger(&addresses.decode).await?;
    args.say(&format!("\n\n{}", summary(&answer, transfer, &ledger)));
    let mut report = as_json(&answer, transfer, &ledger);
    if args.faults {
        cluster.inject(scenarios::PLAN, &addresses.decode).await?;
        report["faults"] = scenarios::faults(&addresses, question, args).await?;
    }
    if args.leak {
        report["leak"] = scenarios::leak(addresses.decode_pid, args).await?;
    }
    if args.json {
        output::line(report);
    }
    if args.keeps_serving() {
        args.say(&usage_hints(&addresses));
        cluster.wait_for_exit().await?;
    }
    Ok(())
}

fn as_json(answer: &Answer, transfer: &Record, ledger: &Value) -> Value {
    let record = json!(transfer);
    json!({
        "text": answer.text,
        "transport": transfer.transport,
        "lane": transfer.lane,
        "kv_blocks": transfer.blocks,
        "kv_bytes": transfer.bytes,
        "prompt_tokens": answer.usage["prompt_tokens"],
        "completion_tokens": answer.usage["completion_tokens"],
        "phases_ms": {
            "queue": answer.phase_ms("queue"),
            "prefill": answer.phase_ms("prefill"),
            "handoff": answer.phase_ms("handoff"),
            "claim": record["claim_ms"],
            "read": record["read_ms"],
            "commit": record["commit_ms"],
        },
        "ledger": ledger,
    })
}

fn summary(answer: &Answer, transfer: &Record, ledger: &Value) -> String {
    let size = |bytes: &Value| ByteSize(bytes.as_u64().unwrap_or(0));
    let [queue, prefill, offer] = ["queue", "prefill", "handoff"].map(|name| answer.phase_ms(name));
    let [claim, read, commit] =
        [transfer.claim, transfer.read, transfer.commit].map(|time| time.as_secs_f64() * 1e3);
    let prompt = &answer.usage["prompt_tokens"];
    let completion = &answer.usage["completion_tokens"];
    format!(
        "KV cache  {} blocks, {}, over {} (lane {}), confirmed and checksummed\n\
         Prefill   {prefill:.1} ms for {prompt} tokens, after {queue:.1} ms for a decode slot\n\
         Hand-off  offer {offer:.1} ms, claim {claim:.1} ms, read {read:.1} ms, commit {commit:.1} ms\n\
         Decode    {:.0} ms for {completion} tokens; it computed {} of the prompt's\n\
         Ledger    decode has {} registered, {} read, {} blocks in use, {} leases open\n",
        transfer.blocks,
        ByteSize(transfer.bytes),
        transfer.transport,
        transfer.lane,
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
