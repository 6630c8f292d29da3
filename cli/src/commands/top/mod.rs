//! `kvgate top`.

mod sample;
mod screen;
mod table;
mod transfers;
mod view;

use std::{collections::VecDeque, io::IsTerminal, time::Duration};

use anyhow::Context;
use kvgate_http::{Client, Origin};
use tokio::time::sleep;

use self::{
    sample::Sample,
    screen::Screen,
    view::{Line, Tone},
};
use crate::{flags, output, service::Signals, tls};

/// Rates and percentiles are over this many intervals.
const WINDOW: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The gateway's metrics port
    #[arg(long, default_value = "http://127.0.0.1:29000")]
    url: Origin,

    /// The gateway's --metrics-key, if it has one
    #[arg(long, env = "KVGATE_METRICS_KEY", hide_env_values = true, value_name = "KEY")]
    metrics_key: Option<String>,

    /// The authority that signed the gateway's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<std::path::PathBuf>,

    /// The time between updates
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = flags::time)]
    interval: Duration,

    /// Print one view after one interval, and exit. That is the default for a pipe
    #[arg(long)]
    once: bool,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let key = flags::key("--metrics-key", args.metrics_key.as_deref())?;
    let tls = args.ca.as_deref().map(tls::trusting).transpose().context("--ca")?;
    let client = Client::with_tls(args.url.clone(), CONNECT_TIMEOUT, tls);
    let take = async || Sample::take(&client, key.as_ref()).await;
    let advice = || format!("cannot watch {} (--url is a gateway's --prometheus-port)", args.url);
    let first = take().await.with_context(advice)?;
    if args.once || !output::results()?.is_terminal() {
        sleep(args.interval).await;
        let lines = view::of(&args.url, &first, &take().await.with_context(advice)?, usize::MAX);
        lines.iter().for_each(|line| output::line(&line.text));
        return Ok(());
    }

    let mut signals = Signals::catch()?;
    let mut screen = Screen::enter()?;
    let mut samples = VecDeque::from([first]);
    let mut failure = None;
    loop {
        let mut next = std::pin::pin!(async {
            sleep(args.interval).await;
            take().await
        });
        let outcome = loop {
            let mut lines =
                view::of(&args.url, &samples[0], &samples[samples.len() - 1], screen.rows());
            if let Some(error) = &failure {
                lines[0] = Line::new(Tone::Bad, format!("No news from {}: {error:#}", args.url));
            }
            screen.show(&lines)?;
            tokio::select! {
                outcome = &mut next => break outcome,
                is_resized = screen.wait_for_resize() => if !is_resized { return Ok(()) },
                () = signals.next() => return Ok(()),
            }
        };
        failure = outcome.map(|sample| samples.push_back(sample)).err();
        samples.drain(..samples.len().saturating_sub(WINDOW + 1));
    }
}
