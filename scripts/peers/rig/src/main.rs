//! A black-box test rig for prefill/decode gateways: a mock engine and a load client.

mod args;
mod contract;
mod engine;
mod load;

use std::process::ExitCode;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

const USAGE: &str = "\
usage: rig engine --role prefill|decode --port P [--host IP] [--delay-ms MS]
       rig load --address IP:PORT --pid PID --scenario NAME [--shim-pids PID,...] [--tls-ca FILE]
                [--users N] [--requests N_PER_USER] [--delay-ms MS] [--label TEXT]
                [--message-bytes N] [--settle-secs S] [--tenants N]";

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rig: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<()> {
    let mut words = std::env::args().skip(1);
    match words.next().as_deref() {
        Some("engine") => engine::run(args::Args::parse(words)?).await,
        Some("load") => load::run(args::Args::parse(words)?).await,
        _ => Err(USAGE.into()),
    }
}
