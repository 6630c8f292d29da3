//! The demo's failure scenarios: `--faults` and `--leak`.

use std::time::Duration;

use anyhow::ensure;
use kvgate_audit::{
    Audit, Mode, Owner,
    render::{headline, rate},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Args, client, cluster::Addresses};

const AUDIT_TIMEOUT: Duration = Duration::from_secs(60);
const REQUESTS: usize = 8;

/// Each of these faults would cause a wrong answer if it were not detected.
pub(super) const PLAN: &str = r#"
version = 1
fault = [
    { kind = "flip_bit", rate = 0.3 },
    { kind = "short_read", rate = 0.2 },
    { kind = "stale_key", rate = 0.2 },
]
"#;

/// Repeats the question under faults. Each answer is compared with the one that the prefill engine
/// gives by itself, with no KV transfer.
pub(super) async fn faults(
    addresses: &Addresses,
    question: &str,
    args: &Args,
) -> anyhow::Result<Value> {
    let expected = client::ask(&addresses.prefill, question, |_| {}).await?.text;
    args.say("\nDecode's reads get flipped bits, are cut short, and meet stale keys:\n");
    let mut spoiled = 0;
    let mut wrong = 0;
    for number in 1..=REQUESTS {
        let answer = client::ask(&addresses.gateway, question, |_| {}).await?;
        let explanation = match answer.transfer.as_ref().map(|record| record.outcome) {
            None => "the gateway avoids this link for now, so decode computed alone".into(),
            Some("ok") => "the transfer was confirmed".into(),
            Some("checksum") => "the checksum caught it, and decode recomputed".into(),
            Some(outcome) => format!("the read failed ({outcome}), and decode recomputed"),
        };
        let is_right = answer.text == expected;
        spoiled += usize::from(answer.transfer.is_some_and(|record| !record.is_ok()));
        wrong += usize::from(!is_right);
        args.say(&format!(
            "  {number}  {} answer: {explanation}\n",
            if is_right { "right" } else { "WRONG" }
        ));
    }
    args.say(&format!(
        "{spoiled} transfers were spoiled, and {wrong} of {REQUESTS} answers were wrong.\n"
    ));
    ensure!(wrong == 0, "an answer was wrong");
    Ok(json!({"asked": REQUESTS, "spoiled": spoiled, "wrong_answers": wrong}))
}

/// Audits decode from outside, as `kvgate audit --pid` does, until it has a verdict.
pub(super) async fn leak(pid: u32, args: &Args) -> anyhow::Result<Value> {
    args.say(&format!(
        "\nDecode leaks on purpose. Auditing it, as `kvgate audit --pid {pid}` would:\n"
    ));
    let audit = Audit::start(pid, Mode::OnDemand.into()).await?;
    let mut accounts = audit.accounts();
    let has_grown = accounts.wait_for(|latest| latest.memory_trend().is_growing());
    drop(timeout(AUDIT_TIMEOUT, has_grown).await);
    let report = audit.report().await?;
    args.say(&format!("  {}\n", headline(&report.accounts)));
    match report.owners.first() {
        Some(Owner { function, library, bytes_per_min, .. }) => {
            args.say(&format!("  {function} in {library} adds {}\n", rate(*bytes_per_min)));
        }
        None => report.blind_spots.iter().for_each(|spot| args.say(&format!("  {spot}\n"))),
    }
    Ok(json!({"verdict": report.accounts.trend.verdict, "owner": report.owners.first()}))
}
