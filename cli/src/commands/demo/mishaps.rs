//! The demo's two shows of things going wrong.

use std::time::Duration;

use anyhow::ensure;
use kvgate_audit::{
    Audit, Mode,
    render::{headline, rate},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Voice, cluster::Addresses, question};

pub(super) const LEAK_RATE: &str = "4MiB";
const AUDIT_PATIENCE: Duration = Duration::from_secs(60);
const ASKS: usize = 8;

/// Each of these would give a wrong answer if it went unseen.
pub(super) const PLAN: &str = r#"
version = 1
fault = [
    { kind = "flip_bit", rate = 0.3 },
    { kind = "short_read", rate = 0.2 },
    { kind = "stale_key", rate = 0.2 },
]
"#;

/// Asks again and again, and holds each answer against that of an engine that moves no KV.
pub(super) async fn faults(
    addresses: &Addresses,
    question: &str,
    voice: Voice,
) -> anyhow::Result<Value> {
    let right = question::ask(&addresses.prefill, question, |_| {}).await?.text;
    voice.say("\nDecode's reads get flipped bits, are cut short, and meet stale keys:\n");
    let (mut spoiled, mut wrong) = (0, 0);
    for number in 1..=ASKS {
        let answer = question::ask(&addresses.gateway, question, |_| {}).await?;
        let fate = match answer.word("outcome") {
            "ok" => "the transfer was confirmed".into(),
            "checksum" => "the checksum caught it, and decode recomputed".into(),
            outcome => format!("the read failed ({outcome}), and decode recomputed"),
        };
        let is_right = answer.text == right;
        spoiled += usize::from(answer.word("outcome") != "ok");
        wrong += usize::from(!is_right);
        voice.say(&format!(
            "  {number}  {} answer: {fate}\n",
            if is_right { "right" } else { "WRONG" }
        ));
    }
    voice.say(&format!(
        "{spoiled} of {ASKS} transfers were spoiled, and {wrong} answers were wrong.\n"
    ));
    ensure!(wrong == 0, "an answer was wrong");
    Ok(json!({"asked": ASKS, "spoiled": spoiled, "wrong_answers": wrong}))
}

/// Audits decode from outside, as `kvgate audit --pid` does, until it has a verdict.
pub(super) async fn leak(pid: u32, voice: Voice) -> anyhow::Result<Value> {
    voice.say(&format!(
        "\nDecode leaks on purpose. Auditing it, as `kvgate audit --pid {pid}` would:\n"
    ));
    let audit = Audit::start(pid, Mode::Thorough, None).await?;
    let mut accounts = audit.accounts();
    let _ = timeout(AUDIT_PATIENCE, async {
        accounts.wait_for(|it| it.trend.is_growing()).await.is_ok()
    })
    .await;
    let report = audit.report().await?;
    voice.say(&format!("  {}\n", headline(&report.accounts)));
    match report.owners.first() {
        Some(owner) => voice.say(&format!(
            "  {} in {} adds {}\n",
            owner.function,
            owner.library,
            rate(owner.bytes_per_min)
        )),
        None => report.blind_spots.iter().for_each(|spot| voice.say(&format!("  {spot}\n"))),
    }
    Ok(json!({"verdict": report.accounts.trend.verdict, "owner": report.owners.first()}))
}
