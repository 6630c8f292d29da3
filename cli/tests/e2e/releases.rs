//! The files that users kept with earlier releases still open. `../releases/README.md` says how to add one.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::support::{Process, kvgate};

fn releases() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let releases: Vec<_> = paths.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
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
