//! The design's rules on imports, held against the source.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The gateway's modules, each with those that it may import besides `engines` and `config`.
const GATEWAY_LAYERS: [(&str, &str); 12] = [
    ("engines", ""),
    ("config", ""),
    ("resume", ""),
    ("upstream", ""),
    ("dispatch", "upstream"),
    ("control", "upstream dispatch"),
    ("handoff", "upstream dispatch"),
    ("observe", "upstream dispatch"),
    ("request", "upstream dispatch handoff resume observe"),
    ("frontend", "upstream dispatch observe request"),
    ("picker", "dispatch handoff observe request frontend"),
    ("gateway", "upstream dispatch control handoff observe request frontend picker"),
];

/// A module's path from its crate's root.
type Module = Vec<String>;
type Graph = BTreeMap<Module, BTreeSet<Module>>;

/// Each module's code, without its comments and its tests.
fn sources(folder: &Path, module: &[String], found: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut inner = module.to_vec();
        inner.extend((!["lib", "main", "mod"].contains(&name)).then(|| name.to_owned()));
        if name == "tests" {
            continue;
        } else if path.is_dir() {
            sources(&path, &inner, found);
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests").next().unwrap();
            let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
            found.insert(inner, Vec::from_iter(lines).join("\n"));
        }
    }
}

fn crate_sources(name: &str) -> BTreeMap<Module, String> {
    let mut found = BTreeMap::new();
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../{name}/src")), &[], &mut found);
    found
}

/// Reads `a::{b, c::d}` from the start of `text`, adds `a::b` and `a::c::d`, and returns the rest.
fn expand<'a>(mut text: &'a str, mut path: Module, paths: &mut Vec<Module>) -> &'a str {
    if let Some(mut list) = text.strip_prefix('{') {
        loop {
            list = list.trim_start_matches([',', ' ', '\n']);
            if let Some(rest) = list.strip_prefix('}') {
                return rest;
            }
            list = expand(list, path.clone(), paths);
            list = &list[list.find([',', '}']).unwrap()..];
        }
    }
    let (word, rest) =
        text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap());
    text = rest;
    match word {
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" => {}
        _ => path.push(word.to_owned()),
    }
    match text.strip_prefix("::") {
        Some(rest) => expand(rest, path, paths),
        None => {
            paths.push(path);
            text
        }
    }
}

/// The paths in a module's code that start with `crate` or `super`.
fn named_paths(module: &Module, code: &str) -> Vec<Module> {
    let mut paths = Vec::new();
    for (start, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if !code[..start].ends_with("::") {
            expand(&code[start..], module.clone(), &mut paths);
        }
    }
    paths
}

/// The innermost module on a path.
fn owner(sources: &BTreeMap<Module, String>, mut path: Module) -> Module {
    while !sources.contains_key(&path) {
        path.pop();
    }
    path
}

/// A module also imports its children.
fn imports(sources: &BTreeMap<Module, String>) -> Graph {
    let edges = |(module, code): (&Module, &String)| {
        let children = sources.keys().filter(|other| other.starts_with(module)).cloned();
        let named = named_paths(module, code).into_iter().map(|path| owner(sources, path));
        (module.clone(), named.chain(children).filter(|target| target != module).collect())
    };
    sources.iter().map(edges).collect()
}

/// The imports among the entries of each folder, where a subfolder counts with all that is in it.
/// Each item belongs to the file that defines it, and not to one that passes it on.
fn imports_among_siblings(sources: &BTreeMap<Module, String>) -> Graph {
    let mut passed_on = BTreeMap::new();
    for (module, code) in sources {
        for start in ["\nuse ", "\npub use ", "\npub(crate) use ", "\npub(super) use "] {
            let mut paths = Vec::new();
            for statement in format!("\n{code}").split(start).skip(1) {
                expand(statement, module.clone(), &mut paths);
            }
            let alias = |path: Module| ([module, &path[path.len() - 1..]].concat(), path);
            passed_on.extend(paths.into_iter().map(alias));
        }
    }
    let mut graph = Graph::new();
    for (module, code) in sources {
        for mut path in named_paths(module, code) {
            while let Some(origin) = path
                .get(..=owner(sources, path.clone()).len())
                .and_then(|item| passed_on.get(item).filter(|origin| !origin.starts_with(item)))
            {
                path = origin.clone();
            }
            let target = owner(sources, path);
            if let Some(fork) = module.iter().zip(&target).position(|(from, to)| from != to) {
                graph.entry(module[..=fork].into()).or_default().insert(target[..=fork].into());
            }
        }
    }
    graph
}

/// The modules that are on a circle, or that import one that is.
fn tangled(mut graph: Graph) -> Vec<String> {
    loop {
        let left: BTreeSet<_> = graph.keys().cloned().collect();
        graph.retain(|_, targets| !targets.is_disjoint(&left));
        if graph.len() == left.len() {
            return left.iter().map(|module| module.join("::")).collect();
        }
    }
}

#[test]
fn a_circle_is_found() {
    let sources = |third: &str| {
        let files =
            [("", "pub use a::Z;"), ("a", "use crate::{b::{c::X, Y}};"), ("b", ""), ("b c", third)];
        let module = |path: &str| path.split_whitespace().map(String::from).collect();
        files.into_iter().map(|(path, code)| (module(path), code.to_owned())).collect()
    };
    assert_eq!(tangled(imports(&sources(""))), [""; 0]);
    assert!(tangled(imports(&sources("use super::Y;"))).contains(&"b::c".into()));
    assert!(tangled(imports(&sources("crate::a::f();"))).contains(&"b::c".into()));
    assert_eq!(tangled(imports_among_siblings(&sources("use super::Y;"))), [""; 0]);
    assert_eq!(tangled(imports_among_siblings(&sources("use crate::Z;"))), ["a", "b"]);
}

#[test]
fn no_crate_has_a_circle_of_files_or_folders() {
    let manifest: toml::Table = include_str!("../../../Cargo.toml").parse().unwrap();
    for name in manifest["workspace"]["members"].as_array().unwrap() {
        let sources = crate_sources(name.as_str().unwrap());
        assert_eq!(tangled(imports_among_siblings(&sources)), [""; 0], "{name}");
    }
}

#[test]
fn no_file_of_the_gateway_or_the_scheduler_imports_itself_in_a_circle() {
    for name in ["gateway", "scheduler"] {
        assert_eq!(tangled(imports(&crate_sources(name))), [""; 0], "{name}");
    }
}

#[test]
fn the_gateways_imports_run_one_way() {
    for (module, targets) in imports(&crate_sources("gateway")) {
        let Some(layer) = module.first() else { continue };
        let rule = GATEWAY_LAYERS.iter().find(|(name, _)| name == layer);
        let (_, allowed) = rule.unwrap_or_else(|| panic!("the module {layer} needs its rule"));
        for target in targets.iter().map(|target| &target[0]).filter(|&target| target != layer) {
            let mut allowed = allowed.split(' ').chain(["engines", "config"]);
            assert!(allowed.any(|it| it == target), "{} imports {target}", module.join("::"));
        }
    }
}

#[test]
fn the_scheduler_has_no_runtime_socket_or_clock() {
    let manifest: toml::Table = include_str!("../../../scheduler/Cargo.toml").parse().unwrap();
    let dependencies = Vec::from_iter(manifest["dependencies"].as_table().unwrap().keys());
    assert_eq!(dependencies, ["rand", "serde", "slotmap", "twox-hash"]);
    let forbidden =
        ["Instant", "SystemTime", "async", "net", "fs", "io", "thread", "process", "env", "sync"];
    for (module, code) in crate_sources("scheduler") {
        let mut words = code.split(|c: char| !c.is_alphanumeric() && c != '_');
        assert_eq!(words.find(|word| forbidden.contains(word)), None, "{module:?}");
        assert!(!code.contains("rand::random") && !code.contains("rand::rng("), "{module:?}");
    }
}
