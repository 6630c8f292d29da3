//! Helps with a command line that was written for another router: reports every flag that kvgate
//! refuses, and suggests a command line that works.

use std::{collections::HashMap, ffi::OsString};

use clap::{
    Arg, Command,
    error::{ContextKind, Error, ErrorKind},
};

use super::{
    Layers,
    keys::key_option,
    layers::first_paragraph,
    other_routers::{RENAMED, lacking, protects},
    protections,
};

/// A flag, and then its values.
type Words = Vec<String>;

struct Problem {
    text: String,
    /// What can stand in the flag's place, perhaps nothing. `None` if only the user can decide.
    replacement: Option<Words>,
}

/// Replaces clap's `error`, which is about the first bad flag of `arguments` alone. `cli` is the
/// parser that gave it.
pub(crate) fn explain(cli: &Command, arguments: &[OsString], error: Error) -> Error {
    let words =
        Vec::from_iter(arguments.iter().skip(1).map(|it| it.to_string_lossy().into_owned()));
    let position = words.iter().position(|word| cli.find_subcommand(word).is_some());
    let position = position.filter(|&at| matches!(&*words[at], "serve" | "picker" | "doctor"));
    let Some(position) = position.filter(|_| error.use_stderr()) else { return error };
    let name = &*words[position];

    let mut problems = Vec::new();
    let mut repaired = Some(Vec::new());
    for flag in flags_of(&words[..position]).into_iter().chain(flags_of(&words[position + 1..])) {
        let replacement = match problem_with(cli, name, &flag) {
            None => Some(flag),
            Some(Problem { text, replacement }) => {
                problems.push(text);
                replacement
            }
        };
        repaired = repaired.zip(replacement).map(|(mut flags, flag)| {
            flags.push(flag);
            flags
        });
    }
    if problems.is_empty() {
        return error;
    }
    let advice = match repaired.filter(|_| name != "doctor") {
        None => String::new(),
        Some(flags) => match check(cli, name, &flags) {
            Ok(()) => {
                format!("\nThis command line would work:\n\n    {}\n", shown(cli, name, &flags))
            }
            Err(error) => format!("error: {error:#}\n"),
        },
    };
    Error::raw(error.kind(), format!("{}\n{advice}", problems.join("\nerror: ")))
}

fn flags_of(words: &[String]) -> Vec<Words> {
    words.chunk_by(|_, next| !next.starts_with("--")).map(<[String]>::to_vec).collect()
}

/// A flag's name, and the value that is joined to it.
fn split(word: &str) -> (&str, Option<&str>) {
    word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)))
}

fn parse<'a>(
    cli: &Command,
    command: &'a str,
    words: impl IntoIterator<Item = &'a String>,
) -> Result<clap::ArgMatches, Error> {
    let words = words.into_iter().map(String::as_str);
    cli.clone().try_get_matches_from(["kvgate", command].into_iter().chain(words))
}

fn problem_with(cli: &Command, command: &str, flag: &Words) -> Option<Problem> {
    // The flag is parsed alone, so the flags that it requires are always missing.
    let is_problem =
        |error: &Error| error.use_stderr() && error.kind() != ErrorKind::MissingRequiredArgument;
    let error = parse(cli, command, flag).err().filter(is_problem)?;
    let (name, _) = split(flag.first()?);
    let replaced = |old, new| Some(flag.iter().map(|word| word.replacen(old, new, 1)).collect());
    let is_about = |kind, text| error.get(kind).is_some_and(|value| value.to_string() == text);
    let is_unknown = error.kind() == ErrorKind::UnknownArgument
        && name.starts_with("--")
        && is_about(ContextKind::InvalidArg, name);
    let (text, replacement) = if is_about(ContextKind::InvalidValue, "sticky_least_loaded") {
        let text = "sticky_least_loaded is a policy of vllm-router that kvgate does not have: consistent_hash also keeps a session on one worker";
        (text.into(), replaced("sticky_least_loaded", "consistent_hash"))
    } else if !is_unknown {
        (first_paragraph(&error), None)
    } else if let Some((router, advice)) = lacking(name) {
        let text = format!("{name} is a flag of {router} that kvgate does not have: {advice}");
        match RENAMED.iter().find(|&&(old, _)| old == name) {
            Some((old, new)) => (text, replaced(old, new)),
            None if protects(name) => {
                (text + ". Do not just leave it out: it keeps callers out", None)
            }
            None => (text, Some(Vec::new())),
        }
    } else if let Some(similar) = error.get(ContextKind::SuggestedArg) {
        (format!("{name} is not a flag of kvgate {command}: did you mean {similar}?"), None)
    } else {
        (format!("{name} is not a flag of kvgate {command}"), Some(Vec::new()))
    };
    Some(Problem { text, replacement })
}

/// Checks the repaired flags together, merged with the environment and the config file.
fn check(cli: &Command, command: &str, flags: &[Words]) -> anyhow::Result<()> {
    let matches = parse(cli, command, flags.iter().flatten());
    let matches = matches.map_err(|error| anyhow::anyhow!(first_paragraph(&error)))?;
    let given = matches.subcommand_matches(command).map(Layers::given).unwrap_or_default();
    let args = given.completed()?.serve_args()?;
    protections::check_environment()?;
    let (link, cluster) = args.dial.config(&[kvtransfer::FaultSite::Gateway])?;
    args.settings(link, cluster.client).map(drop)
}

/// The command line, quoted for a shell and without `--check`. Each secret is replaced by a
/// variable, since errors end up in logs.
fn shown(cli: &Command, command: &str, flags: &[Words]) -> String {
    let is_key = |arg: &&Arg| arg.get_value_names().is_some_and(|names| names[0] == "KEY");
    let arguments = cli.find_subcommand(command).into_iter().flat_map(Command::get_arguments);
    let keys = Vec::from_iter(arguments.filter(is_key).filter_map(Arg::get_long));
    let mut uses = HashMap::new();
    let mut line = vec!["kvgate".to_owned(), command.to_owned()];
    for (first, values) in flags.iter().filter_map(|flag| flag.split_first()) {
        let (name, joined) = split(first);
        let long = name.trim_start_matches('-');
        let values = joined.into_iter().chain(values.iter().map(String::as_str));
        let shown = |value| {
            let is_option = long == "client-key" && key_option(value).is_some();
            if is_option || !keys.contains(&long) {
                return quoted(value);
            }
            let count = uses.entry(long).and_modify(|count| *count += 1).or_insert(1);
            let number = if *count > 1 { format!("_{count}") } else { String::new() };
            format!("\"${}{number}\"", long.to_uppercase().replace('-', "_"))
        };
        let values = Vec::from_iter(values.map(shown));
        match joined {
            _ if long == "check" => {}
            Some(_) => line.push(format!("{name}={}", values.join(" "))),
            None => line.extend([name.to_owned()].into_iter().chain(values)),
        }
    }
    line.join(" ")
}

fn quoted(word: &str) -> String {
    // Only a NUL cannot be quoted, and no argument has one.
    shlex::try_quote(word).map(String::from).unwrap_or_default()
}
