//! Merges `serve`'s settings: flags override `KVGATE_*` variables, which override the `--config` file.
//!
//! All three become flags, so that one parser checks them, and a new flag needs no more code.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use anyhow::{anyhow, bail};
use clap::{
    Arg, ArgAction, ArgMatches, Args as _, Command, CommandFactory, Id, Parser, parser::ValueSource,
};
use kvgate_gateway::flags::RESTART;
use kvgate_stored::{Document, normal_word, unknown_key, whole_number};
use toml::Value;

use super::Args;
use crate::{Cli, flags::DialFlags};

/// These flags are actions, and not settings.
const ACTIONS: [&str; 2] = ["help", "check"];

/// The command-line arguments for each flag that is set, by the flag's key.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Layers(BTreeMap<String, Vec<OsString>>);

/// `serve`'s settings, as a command found them at its start.
#[derive(Default)]
pub(crate) struct StartupLayers {
    /// The command line alone, which a reload merges again.
    pub(crate) given: Layers,
    /// The command line, the variables and the file together.
    pub(crate) merged: Layers,
}

impl Layers {
    /// The flags of a command line, leaving out those that `serve` does not have.
    pub(crate) fn given(matches: &ArgMatches) -> Self {
        let command = serve();
        let given = command.get_arguments().filter_map(|arg| {
            let key = arg.get_id().as_str();
            matches.try_contains_id(key).ok()?;
            (matches.value_source(key) == Some(ValueSource::CommandLine)).then_some(())?;
            let values = matches.get_raw(key)?.map(OsString::from);
            Some((key.to_owned(), words(arg, values)))
        });
        Self(given.collect())
    }

    /// Removes flags that share a name with one of `serve`'s but mean something else.
    pub(crate) fn without(mut self, keys: &[&str]) -> Self {
        self.0.retain(|key, _| !keys.contains(&key.as_str()));
        self
    }

    /// Sets the flag `key` to these values.
    pub(crate) fn with(mut self, key: &str, values: impl IntoIterator<Item = String>) -> Self {
        let words =
            values.into_iter().map(|value| format!("--{}={value}", key.replace('_', "-")).into());
        self.0.insert(key.to_owned(), words.collect());
        self
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// These flags, with what the environment and the file add.
    pub(crate) fn completed(&self) -> anyhow::Result<Self> {
        let command = serve();
        let mut all = self.clone();
        for arg in settings(&command).filter(|arg| !self.0.contains_key(arg.get_id().as_str())) {
            let name = format!("KVGATE_{}", arg.get_id().as_str().to_uppercase());
            // Kubernetes sets KVGATE_PORT=tcp://… in each pod beside a Service named kvgate.
            let is_ours = |text: &String| !text.trim().is_empty() && !text.starts_with("tcp://");
            let text = std::env::var_os(&name).map(OsString::into_string).transpose();
            if let Some(text) =
                text.map_err(|_| anyhow!("{name}: it is not UTF-8"))?.filter(is_ours)
            {
                let entries =
                    if is_list(arg) { text.split([',', '\n']).collect() } else { vec![&*text] };
                let words =
                    checked(arg, &entries).map_err(|problem| anyhow!("{name}: {problem}"))?;
                all.0.insert(arg.get_id().to_string(), words);
            }
        }
        if let Some(path) = all.config_path() {
            all.add_file(&command, &Document::read(&path)?)?;
        }
        Ok(all)
    }

    fn config_path(&self) -> Option<PathBuf> {
        let word = self.0.get("config")?.first()?;
        Some(OsStr::from_bytes(word.as_bytes().strip_prefix(b"--config=")?).into())
    }

    fn add_file(&mut self, command: &Command, document: &Document) -> anyhow::Result<()> {
        let known = || settings(command).filter(|arg| arg.get_id() != "config");
        for (key, value) in document.parse::<BTreeMap<String, Value>>()? {
            let failed = |problem: String| document.error_at(&key, problem);
            if key == "version" {
                continue;
            }
            let Some(arg) = known().find(|arg| arg.get_id() == &*key) else {
                bail!(failed(unknown_key(&key, known().map(|arg| arg.get_id().as_str()))));
            };
            let words = entries(arg, value).and_then(|entries| checked(arg, &entries));
            let words = words.map_err(|problem| failed(format!("{key}: {problem}")))?;
            self.0.entry(key).or_insert(words);
        }
        Ok(())
    }

    /// Restores the running value of each changed setting that needs a restart, and returns their keys.
    pub(crate) fn keep_fixed(&mut self, running: &Self) -> Vec<String> {
        let mut keys = self.differences(running);
        let fixed = fixed_keys();
        keys.retain(|key| fixed.iter().any(|id| id == key.as_str()));
        for key in &keys {
            self.0.remove(key);
            self.0.extend(running.0.get(key).map(|words| (key.clone(), words.clone())));
        }
        keys
    }

    /// The keys whose values differ.
    pub(super) fn differences(&self, other: &Self) -> Vec<String> {
        let keys: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        keys.into_iter().filter(|&key| self.0.get(key) != other.0.get(key)).cloned().collect()
    }

    pub(super) fn serve_args(&self) -> anyhow::Result<Args> {
        let crate::Command::Serve(args) = self.parse("serve")?.command else {
            bail!("these are no flags of serve")
        };
        Ok(*args)
    }

    pub(crate) fn parse(&self, command: &str) -> anyhow::Result<Cli> {
        let words = ["kvgate", command]
            .map(OsString::from)
            .into_iter()
            .chain(self.0.values().flatten().cloned());
        Cli::try_parse_from(words).map_err(|error| anyhow!(first_paragraph(&error)))
    }
}

fn serve() -> Command {
    let mut cli = Cli::command();
    cli.build();
    cli.find_subcommand("serve").cloned().unwrap_or_default()
}

/// The flags that need a restart: those in the [`RESTART`] group, the log's and the transport's.
fn fixed_keys() -> Vec<Id> {
    let (serve, dial) = (serve(), DialFlags::augment_args(Command::new("dial")));
    let marked = serve.get_groups().filter(|group| group.get_id() == RESTART);
    let shared =
        serve.get_arguments().filter(|arg| arg.is_global_set()).chain(dial.get_arguments());
    marked.flat_map(|group| group.get_args()).chain(shared.map(Arg::get_id)).cloned().collect()
}

fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !ACTIONS.contains(&arg.get_id().as_str()))
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

fn entries(arg: &Arg, value: Value) -> Result<Vec<String>, String> {
    let text = |value| match value {
        // Templates put quotes around ports.
        Value::String(text) if arg.get_id().as_str().ends_with("port") => {
            Ok(whole_number(&text).map_or(text, |port| port.to_string()))
        }
        Value::String(text) => Ok(text),
        Value::Table(_) | Value::Array(_) => Err("expected text, a number, true or false".into()),
        other => Ok(other.to_string()),
    };
    match value {
        Value::Array(values) if is_list(arg) => values.into_iter().map(text).collect(),
        value => Ok(vec![text(value)?]),
    }
}

/// One `--flag=value` for each value. This flattens `--prefill URL PORT`: the code that reads the
/// list tells ports from URLs.
fn words(arg: &Arg, values: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let flag = format!("--{}", arg.get_long().unwrap_or_default());
    let word = |value: OsString| match arg.get_action() {
        ArgAction::SetTrue => (value == "true").then(|| OsString::from(&flag)),
        _ => Some([OsString::from(&flag), value].join("=".as_ref())),
    };
    values.filter_map(word).collect()
}

/// Turns entries from a variable or the file into arguments, and checks them with the flag's parser.
fn checked(arg: &Arg, entries: &[impl AsRef<str>]) -> Result<Vec<OsString>, String> {
    let mut values = Vec::new();
    for entry in entries.iter().map(|entry| entry.as_ref().trim()) {
        match (arg.get_action(), &*entry.to_lowercase()) {
            (ArgAction::SetTrue, "true" | "1" | "yes" | "on") => values.push("true".to_owned()),
            (ArgAction::SetTrue, "false" | "0" | "no" | "off") => {}
            (ArgAction::SetTrue, _) => return Err("expected true or false".into()),
            (ArgAction::Append, _) => values.extend(entry.split_whitespace().map(Into::into)),
            _ => values.push(choice_like(arg, entry).unwrap_or_else(|| entry.into())),
        }
    }
    let words = words(arg, values.into_iter().map(OsString::from));
    // The flag is parsed alone, since the flags that it requires may come from another layer.
    let alone = Arg::new("value").long(arg.get_long().unwrap_or_default().to_owned());
    let alone = alone.action(arg.get_action().clone()).value_parser(arg.get_value_parser().clone());
    let outcome =
        Command::new("kvgate").no_binary_name(true).arg(alone).try_get_matches_from(&words);
    outcome.map(|_| words).map_err(|error| first_paragraph(&error))
}

/// The flag's own spelling of a choice such as `Round-Robin`.
fn choice_like(arg: &Arg, entry: &str) -> Option<String> {
    let choices = arg.get_possible_values();
    let mut names = choices.iter().map(|choice| choice.get_name());
    names.find(|name| normal_word(name) == normal_word(entry)).map(Into::into)
}

/// clap's error on one line, without its usage.
pub(super) fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ").replace(" <value>", "")
}
