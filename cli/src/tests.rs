//! Checks that the docs and the rules for imports agree with the code.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use clap::{Command, CommandFactory};

use crate::Cli;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let expand = |path: PathBuf| if path.is_dir() { files(&path, extension) } else { vec![path] };
    paths
        .flat_map(expand)
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect()
}

fn pages() -> Vec<PathBuf> {
    [files("docs".as_ref(), "md"), vec![root().join("README.md")]].concat()
}

fn words(text: &str, is_part: fn(char) -> bool) -> impl Iterator<Item = &str> {
    text.split(move |character: char| !character.is_ascii_alphanumeric() && !is_part(character))
}

/// Each crate's folder, with those of our crates that it may import.
const ALLOWED_IMPORTS: [(&str, &str); 15] = [
    ("bindings/ucx-sys", ""),
    ("bindings/rdma-sys", ""),
    ("bindings/ucx", "ucx-sys"),
    ("bindings/rdma", "rdma-sys"),
    ("scheduler", ""),
    ("stored", ""),
    ("protocol", "stored"),
    ("http", "stored protocol"),
    ("kvtransfer", "stored rdma ucx"),
    ("audit", "stored kvtransfer"),
    ("python", "stored kvtransfer"),
    ("engine", "stored http protocol kvtransfer"),
    ("gateway", "stored http protocol kvtransfer scheduler"),
    ("decode-shim", "stored http protocol kvtransfer audit"),
    ("benches", "stored http protocol kvtransfer audit scheduler engine gateway shim"),
];

#[test]
fn each_crate_imports_only_what_the_design_allows() {
    let manifest =
        |folder: &str| read(Path::new(folder).join("Cargo.toml")).parse::<toml::Table>().unwrap();
    let members = manifest("")["workspace"]["members"].as_array().unwrap().len();
    assert_eq!(ALLOWED_IMPORTS.len() + ["cli"].len(), members, "a new crate needs its rule");
    for (folder, allowed) in ALLOWED_IMPORTS {
        let manifest = manifest(folder);
        let tables = manifest.iter().filter(|(name, _)| name.ends_with("dependencies"));
        for name in tables.flat_map(|(_, table)| table.as_table().unwrap().keys()) {
            let is_ours = name.starts_with("kvgate") || name == "kvtransfer";
            let is_allowed = allowed.split(' ').any(|it| it == name.trim_start_matches("kvgate-"));
            assert!(!is_ours || is_allowed, "{folder} imports {name}");
            let is_http = ["http", "hyper", "tonic"].contains(&&**name);
            assert!(!is_http || folder != "kvtransfer", "kvtransfer knows of {name}");
        }
    }
}

#[test]
fn the_manual_names_every_metric_and_no_other() {
    let is_metric =
        |word: &&str| ["kvgate_", "kvtransfer_"].iter().any(|start| word.starts_with(start));
    let folders = ALLOWED_IMPORTS.into_iter().map(|(folder, _)| folder).chain(["cli"]);
    let sources = folders.flat_map(|folder| files(&Path::new(folder).join("src"), "rs"));
    let code: String = sources.filter(|path| !path.ends_with("tests.rs")).map(read).collect();
    let quoted =
        code.split('"').filter(|text| words(text, |character| character == '_').count() == 1);
    let in_code: BTreeSet<_> = quoted.filter(is_metric).collect();

    let manual = read("docs/metrics.md");
    let names = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    let in_manual: BTreeSet<_> = names
        .flat_map(|cell| words(cell, |character| character == '_'))
        .filter(is_metric)
        .collect();
    assert_eq!(Vec::from_iter(in_code.symmetric_difference(&in_manual)), [&""; 0]);

    for page in pages() {
        for name in words(&read(&page), |character| character == '_').filter(is_metric) {
            assert!(
                in_code.iter().any(|metric| metric.starts_with(name)),
                "{}: {name}",
                page.display()
            );
        }
    }
}

fn flag_reference(command: &Command, path: &str) -> String {
    let cell = |text: String| text.replace('|', "\\|");
    let rows = command
        .get_arguments()
        .filter(|arg| path == "kvgate" || !arg.is_global_set())
        .filter_map(|arg| {
            let long = arg
                .get_long()
                .filter(|long| !arg.is_hide_set() && !["help", "version"].contains(long))?;
            let takes_value = arg.get_action().takes_values();
            let values = arg.get_value_names().filter(|_| takes_value).unwrap_or_default().iter();
            let values = values.enumerate().map(|(index, name)| {
                if index == 0 { format!(" {name}") } else { format!(" [{name}]") }
            });
            let default = arg.get_default_values().first().filter(|_| takes_value);
            let choices = arg
                .get_possible_values()
                .into_iter()
                .filter(|_| !arg.is_hide_possible_values_set());
            let choices: Vec<_> =
                choices.map(|choice| format!("`{}`", choice.get_name())).collect();
            let choices = if choices.is_empty() {
                String::new()
            } else {
                format!(": {}", choices.join(", "))
            };
            Some(format!(
                "| `--{long}{}` | {} | {}{choices} |\n",
                String::from_iter(values),
                default.map(|value| format!("`{}`", value.display())).unwrap_or_default(),
                cell(arg.get_help()?.to_string()),
            ))
        });
    let rows = String::from_iter(rows);
    let own = (!rows.is_empty()).then(|| {
        if command.get_name() == "picker" {
            let about = command.get_about().unwrap();
            return format!("\n## {path}\n\n{about}. It has the flags of `kvgate serve`.\n");
        }
        format!(
            "\n## {path}\n\n{}.\n\n| Flag | Default | Meaning |\n|---|---|---|\n{rows}",
            command.get_about().unwrap()
        )
    });
    let below = command
        .get_subcommands()
        .filter(|subcommand| !subcommand.is_hide_set() && subcommand.get_name() != "help");
    own.into_iter()
        .chain(below.map(|subcommand| {
            flag_reference(subcommand, &format!("{path} {}", subcommand.get_name()))
        }))
        .collect()
}

#[test]
fn the_flag_reference_matches_the_code() {
    let mut cli = Cli::command();
    let page = read("docs/flags.md");
    cli.build();
    let introduction = page.split("\n## ").next().unwrap();
    let wanted = introduction.to_owned() + &flag_reference(&cli, "kvgate");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(root().join("docs/flags.md"), wanted).unwrap();
    }
    assert!(page == wanted, "docs/flags.md is out of date: run this test with UPDATE_DOCS=1");
}

#[test]
fn every_command_in_the_manual_and_the_help_parses() {
    let mut checked = 0;
    for text in pages().into_iter().map(read).chain([read("cli/src/help.rs")]) {
        let text = text.replace("\\\n", " ").replace("\";\n", "\n");
        for line in text.lines().map(str::trim).filter(|line| line.starts_with("kvgate ")) {
            let words =
                line.split_whitespace().take_while(|word| !["#", ">", "&", "|"].contains(word));
            let words: Vec<_> = words.collect();
            if Cli::command().find_subcommand(words[1]).is_some() {
                Cli::command()
                    .try_get_matches_from(words)
                    .unwrap_or_else(|error| panic!("{line}\n{error}"));
                checked += 1;
            }
        }
    }
    assert!(checked > 30, "{checked}");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    for page in pages() {
        let text = read(&page);
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let anchor_of = |heading: &str| {
                let kept =
                    heading.trim_start_matches(['#', ' ']).replace(['\'', '`', ',', '/', ':'], "");
                kept.to_lowercase().replace(' ', "-")
            };
            let has_anchor = || {
                read(&file)
                    .lines()
                    .any(|heading| heading.starts_with('#') && anchor_of(heading) == anchor)
            };
            assert!(
                file.exists() && (anchor.is_empty() || has_anchor()),
                "{}: {target}",
                page.display()
            );
        }
    }
}
