//! The file, the variables and the flags, and reloading them.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use tempfile::NamedTempFile;

use super::*;
use crate::support::{failure_of, kvgate, output_of};

fn file_of(text: impl AsRef<[u8]>) -> (NamedTempFile, String) {
    let file = crate::support::file_of(text);
    let serve = format!("serve --config {}", file.path().display());
    (file, serve)
}

fn settings(prefill: &Mock, decode: &Mock) -> String {
    let prefill = prefill.port();
    let decode = decode.url();
    format!(
        "version = 1\nport = 0\nprometheus_port = 0\nprefill = ['127.0.0.1:{prefill}']\ndecode = ['{decode}/']\n"
    )
}

#[tokio::test]
async fn flags_lie_over_variables_and_those_over_the_file() {
    let rig = Rig::new("").await;
    let text =
        settings(&rig.prefill[0], &rig.decode[0]) + "api-key = 'file'\nlog_format = 'json'\n";
    let (_file, serve) = file_of(format!("\u{feff}{}", text.replace('\n', "\r\n")));
    for (variable, flag, winner) in
        [("", "", "file"), ("variable", "", "variable"), ("variable", "--api-key flag", "flag")]
    {
        let mut command = kvgate(&format!("{serve} {flag}"));
        command.env("KVGATE_API_KEY", variable).env("KVGATE_PORT", "tcp://192.0.2.1:80");
        let gateway = Process::of(command).await;
        assert_eq!(gateway.complete(ask("p")).await.status, 200);
        assert_eq!(rig.decode[0].last().header("authorization"), format!("Bearer {winner}"));
        let is_request = |line: &str| crate::support::json(line)["outcome"] == "ok";
        until(true, async || gateway.log().lines().any(is_request)).await;
    }
}

#[tokio::test]
async fn a_reload_drops_no_stream_and_a_bad_one_keeps_the_old_settings() {
    let rig = Rig::start("nixl", [1, 2], false, "").await;
    let (file, serve) = file_of(settings(&rig.prefill[0], &rig.decode[0]));
    let gateway = Process::start(&serve).await;
    let events = rig.decode[0].stream(event("before"));
    let stream = gateway.open("/v1/completions", ask_stream("p")).await;
    let reloads = async |outcome| gateway.metric("kvgate_reloads_total", outcome).await;

    let fixed = "rdma_traffic_class = 106\nshutdown_grace_period_secs = 9\nthreads = 7\n";
    let newer = settings(&rig.prefill[0], &rig.decode[1]) + "max_payload_size = '1KiB'\n" + fixed;
    std::fs::write(&file, &newer).unwrap();
    until(1, async || reloads("ok").await).await;
    std::fs::write(&file, newer.replace("1KiB", "9MiB") + "polcy = 'random'").unwrap();
    until(1, async || reloads("refused").await).await;
    gateway.signal(rustix::process::Signal::HUP);
    until(2, async || reloads("refused").await).await;

    assert_eq!(gateway.complete(ask(&"p".repeat(2000))).await.status, 413);
    until(true, async || {
        gateway.complete(ask("p")).await.status == 200 && !rig.decode[1].seen().is_empty()
    })
    .await;
    events.send(event(" and after") + DONE).await.unwrap();
    drop(events);
    assert_eq!(stream.rest().await.text(), "before and after");
    for text in [
        "only with a restart: rdma_traffic_class, shutdown_grace_period_secs, threads",
        "line 10: unknown key `polcy`; the nearest is `policy`",
    ] {
        gateway.until_logged(text).await;
    }
}

#[tokio::test]
async fn a_bad_file_is_refused_with_its_line_and_without_its_secrets() {
    let start = "version = 1\nprefill = 'a'\ndecode = ['b', 'c']\n";
    for (text, words) in [
        (format!("{start}kv_lease = 'soon'"), "line 4: kv_lease: invalid value 'soon'"),
        (format!("{start}admin_key = secret"), "line 4: "),
        (format!("{start}[limits]\nqueue_size = 1"), "line 4: unknown key `limits`"),
        (format!("{start}queue_size = 1\nqueue-size = 2"), "queue_size is set twice"),
        (format!("{start}client_key = ['secret 0/s']"), "a rate above zero"),
        (format!("{start}tls_cert = 'a.pem'"), "--tls-key"),
        (start.replace('1', "2"), "line 1: this kvgate reads version 1, not 2"),
        (String::new(), "must begin with `version = 1`"),
    ] {
        let (_file, serve) = file_of(&text);
        let refusal = failure_of(kvgate(&format!("{serve} --check"))).await;
        assert!(refusal.contains(words) && !refusal.contains("secret"), "{text}: {refusal}");
    }
    let (_file, serve) = file_of(Vec::from_iter(
        format!("\u{feff}{start}").encode_utf16().flat_map(u16::to_le_bytes),
    ));
    assert_eq!(output_of(kvgate(&format!("{serve} --check"))).await, "The settings are good.\n");
}

#[tokio::test]
async fn a_path_or_a_variable_that_is_not_utf8_is_not_ignored() {
    let word = OsStr::from_bytes(b"\xff");
    let [mut by_file, mut by_variable] = ["--config", ""]
        .map(|flag| kvgate(&format!("serve --check --worker-urls 127.0.0.1:1 {flag}")));
    by_file.arg(word);
    by_variable.env("KVGATE_CLIENT_KEY", word);
    assert!(failure_of(by_file).await.contains("No such file"));
    assert!(failure_of(by_variable).await.contains("KVGATE_CLIENT_KEY: it is not UTF-8"));
}

#[tokio::test]
async fn settings_and_workers_may_be_spelled_as_people_type_them() {
    let rig = Rig::new("").await;
    let entry = |mock: &Mock, role| {
        format!(
            "[[Workers]]\r\nURL = '{}'\r\nworker-type = '{role}'\r\nbootstrap_port = 8998.0\r\n",
            mock.url()
        )
    };
    let entries = entry(&rig.prefill[0], "Prefill") + &entry(&rig.decode[0], "DECODE");
    let (workers, _) = file_of(format!("\u{feff}version = \"1\"\r\n\r\n{entries}"));
    let (_file, serve) = file_of(format!(
        "Version = 1.0\nPort = 0\nprometheus-port = '0'\npolicy = 'Round-Robin'\nKV_CONNECTOR = 'NIXL'\n\
         queue_size = 2048.0\nlog_level = 'WARNING'\nworkers_file = '{}'",
        workers.path().display()
    ));
    assert_eq!(Process::start(&serve).await.complete(ask("p")).await.text(), answer_to("p"));
}

#[tokio::test]
async fn the_manuals_example_is_good() {
    let example =
        include_str!("../../../../docs/configuration.md").split("```toml\n").nth(1).unwrap();
    let (_file, serve) = file_of(example.split("```").next().unwrap());
    output_of(kvgate(&format!("{serve} --check"))).await;
}
