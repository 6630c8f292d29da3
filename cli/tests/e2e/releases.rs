//! What earlier releases offered still works. `../releases/README.md` says how to add one.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::support::{Process, json, json_of, kvgate, output_of, until};

const COMMANDS: [&str; 13] = [
    "",
    "demo",
    "serve",
    "shim",
    "engine",
    "top",
    "doctor",
    "audit",
    "bench transfer",
    "bench load",
    "bench soak",
    "bench replay",
    "chaos",
];

/// What these reports hold depends on the host's limits, its kernel and the user's rights.
const HOST_DEPENDENT: [&str; 6] =
    ["audit", "soak", "doctor", "shim/audit", "engine/ledger", "gateway/workers.workers[].memory."];

fn releases() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let releases: Vec<_> = paths.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

/// What a binary offers, as one line for each flag, choice, metric, label and JSON key.
#[derive(Default)]
struct Surface {
    lines: BTreeSet<String>,
    /// The JSON paths that are null or empty on this host, and so show nothing of what they can hold.
    blanks: Vec<String>,
}

impl Surface {
    fn has(&self, line: &str) -> bool {
        let is_under = |blank: &String| {
            line.strip_prefix(blank).is_some_and(|rest| rest.starts_with(['.', '[', ' ']))
        };
        self.lines.contains(line) || self.blanks.iter().any(is_under)
    }

    fn add_help(&mut self, command: &str, help: &str) {
        for entry in help.split("\n      --").skip(1) {
            let flag = entry.split_whitespace().next().unwrap();
            let usage = entry.lines().next().unwrap().split("  ").next().unwrap();
            let values = usage.split_whitespace().skip(1).count();
            self.lines.extend(
                (values.min(1)..=values)
                    .map(|count| format!("flag {command} --{flag} takes {count}")),
            );
            let text = Vec::from_iter(entry.split_whitespace()).join(" ");
            let choices =
                text.split_once("[possible values: ").and_then(|(_, rest)| rest.split(']').next());
            let choices = choices.into_iter().flat_map(|choices| choices.split(", "));
            self.lines.extend(choices.map(|choice| format!("flag {command} --{flag} = {choice}")));
        }
    }

    fn add_json(&mut self, path: &str, value: &Value) {
        let is_blank = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        if is_blank && HOST_DEPENDENT.iter().any(|report| path.starts_with(report)) {
            self.blanks.push(format!("json {path}"));
        }
        let kind = match value {
            Value::Object(members) => {
                return members
                    .iter()
                    .for_each(|(key, value)| self.add_json(&format!("{path}.{key}"), value));
            }
            Value::Array(items) => {
                return items.iter().for_each(|item| self.add_json(&format!("{path}[]"), item));
            }
            Value::Null => None,
            Value::Bool(_) => Some("boolean"),
            Value::Number(_) => Some("number"),
            Value::String(_) => Some("string"),
        };
        self.lines.insert(format!("json {path}"));
        self.lines.extend(kind.map(|kind| format!("json {path} is a {kind}")));
    }

    async fn add_metrics(&mut self, service: &str, process: &Process) {
        for sample in process.scrape().await.all() {
            let name = &sample.name;
            self.lines.insert(format!("metric {service} {name}"));
            for (label, value) in &sample.labels {
                let bound = if label == "le" { value } else { "" };
                self.lines
                    .insert(format!("metric {service} {name} by {label} {bound}").trim().into());
            }
        }
    }

    /// A test of the manual holds it to the code, so it stands for the metrics of rare events.
    fn add_manual(&mut self) {
        let rows = include_str!("../../../docs/metrics.md").lines();
        let names = rows.filter_map(|row| row.strip_prefix("| `")?.split(" | ").next());
        let names = names.flat_map(|names| names.split('`').step_by(2));
        let names = names.filter_map(|name| name.split('{').next()).filter(|name| !name.is_empty());
        self.lines.extend(names.map(|name| format!("metric documented {name}")));
    }

    async fn add_cluster(&mut self) {
        let engine = |role| format!("engine --port 0 --sim --transport quic --role {role}");
        let prefill = Process::start(&engine("prefill")).await;
        let decode = Process::start(&engine("decode")).await;
        let target = format!("--engine {} --pid {}", decode.url(), decode.pid());
        let shim = Process::start(&format!("shim --port 0 --transport quic {target}")).await;
        let flags = "--kv-connector kvtransfer --log-format json";
        let gateway = Process::gateway(&[prefill.url()], &[shim.url()], flags).await;

        let load = format!("--url {} --users 1 --requests 2 --max-tokens 3 --json", gateway.url());
        let workers = format!("--prefill {} --decode {}", prefill.url(), shim.url());
        for (name, arguments) in [
            ("load", format!("bench load {load}")),
            ("soak", format!("bench soak {load} --pid {} --rounds 1 --idle 100ms", gateway.pid())),
            ("audit", format!("audit --pid {} --duration 1s --json", decode.pid())),
            ("doctor", format!("doctor --kv-connector kvtransfer {workers} --json")),
        ] {
            // A report is printed whatever its verdict, which depends on the host.
            let output = kvgate(&arguments).output().await.unwrap();
            self.add_json(name, &json(&String::from_utf8_lossy(&output.stdout)));
        }
        let memory = async || gateway.get("/workers").await.json()["workers"][1]["memory"].take();
        until(true, async || memory().await.is_object()).await;
        for path in ["/health", "/liveness", "/readiness", "/workers", "/v1/models", "/unknown"] {
            self.add_json(&format!("gateway{path}"), &gateway.get(path).await.json());
        }
        self.add_json("engine/ledger", &decode.get("/ledger").await.json());
        self.add_json("shim/audit", &shim.get("/audit").await.json());
        gateway.until_logged(r#""message":"request""#).await;
        let log = gateway.log();
        let line = log.lines().map(json).find(|line| line["message"] == "request").unwrap();
        // Only the keys: the first release wrote its times as strings, by mistake.
        let keys = line.as_object().unwrap().keys().map(|key| (key.clone(), Value::Null));
        self.add_json("log", &Value::Object(keys.collect()));
        for (service, process) in
            [("gateway", &gateway), ("shim", &shim), ("prefill", &prefill), ("decode", &decode)]
        {
            self.add_metrics(service, process).await;
        }
    }

    async fn add_reports(&mut self) {
        let folder = tempfile::tempdir().unwrap();
        let trace = folder.path().join("trace.jsonl");
        let request =
            json!({"timestamp": 0, "input_length": 9, "output_length": 2, "hash_ids": [0]});
        fs::write(&trace, request.to_string()).unwrap();
        let plan = folder.path().join("plan.toml");
        fs::write(&plan, "version = 1").unwrap();
        let replay = format!("bench replay --trace {}", trace.display());
        for (name, arguments) in [
            ("replay", replay.clone()),
            ("replays", format!("{replay} --policy random,least_load")),
            (
                "transfer",
                "bench transfer --transport quic --blocks 2 --pool 1MiB --rounds 1".into(),
            ),
            ("chaos", format!("chaos --transport quic --requests 8 --faults {}", plan.display())),
            ("demo", "demo --sim --transport quic".into()),
        ] {
            self.add_json(name, &json_of(kvgate(&format!("{arguments} --json"))).await);
        }
    }
}

#[tokio::test]
async fn their_flags_metrics_and_json_keys_are_all_there() {
    let mut surface = Surface::default();
    for command in COMMANDS {
        surface.add_help(command, &output_of(kvgate(&format!("{command} -h"))).await);
    }
    surface.add_manual();
    surface.add_cluster().await;
    surface.add_reports().await;
    if let Some(path) = std::env::var_os("RECORD_SURFACE") {
        let lines: String = surface.lines.iter().map(|line| format!("{line}\n")).collect();
        fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path), lines).unwrap();
    }
    for release in releases() {
        let released = fs::read_to_string(release.join("surface.txt")).unwrap();
        let missing: Vec<_> = released.lines().filter(|&line| !surface.has(line)).collect();
        assert!(released.lines().count() > 500 && missing.is_empty(), "{release:?}: {missing:#?}");
    }
}

#[tokio::test]
async fn their_settings_and_workers_files_open_whole() {
    for release in releases() {
        let mut serve = kvgate("serve --config settings.toml");
        serve.current_dir(release);
        let gateway = Process::of(serve).await;
        let head = http::Request::get("/workers").header("authorization", "Bearer admin-key");
        let workers = gateway.send(head, "").await.rest().await.json()["workers"].take();
        let ports = workers.as_array().unwrap().iter().map(|worker| {
            worker["url"].as_str().unwrap().rsplit(':').next().unwrap().parse::<u16>().unwrap()
        });
        assert_eq!(BTreeSet::from_iter(ports), [1, 2, 3, 4, 5, 9, 10].into());
    }
}

#[test]
fn their_fault_plans_open_whole() {
    let plans =
        releases().into_iter().flat_map(|release| fs::read_dir(release.join("plans")).unwrap());
    for entry in plans {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap();
        let table: toml::Table = text.parse().unwrap();
        let count = |key| table.get(key).map_or(0, |list| list.as_array().unwrap().len());
        let entries = count("fault") + count("event");
        let plan: kvgate_benches::chaos::Plan = text.parse().unwrap();
        // A phase for each entry, and one for all together.
        assert!(entries > 0 && plan.phases() == entries + usize::from(entries > 1), "{text}");
    }
}
