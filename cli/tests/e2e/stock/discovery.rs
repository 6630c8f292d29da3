//! Workers that come and go.

use std::cell::Cell;

use super::*;

fn pair(fabric: &Arc<Fabric>) -> [(&'static str, Mock); 2] {
    ["prefill", "decode"].map(|role| (role, Mock::start(fabric, role, "smol")))
}

async fn urls(gateway: &Process) -> Vec<String> {
    gateway.workers().await.iter().map(|worker| worker["url"].as_str().unwrap().into()).collect()
}

/// Runs `change` while four users ask, none of whom may fail.
pub(super) async fn under_load(gateway: &Process, change: impl Future<Output = ()>) {
    let is_over = Cell::new(false);
    let user = async || {
        while !is_over.get() {
            assert_eq!(gateway.complete(ask("p")).await.text(), answer_to("p"));
        }
    };
    tokio::join!(join_all([(); 4].map(|()| user())), async {
        change.await;
        is_over.set(true);
    });
}

#[tokio::test]
async fn a_file_replaces_every_worker_under_load_and_a_bad_one_changes_nothing() {
    let fabric = Fabric::new("nixl");
    let file = tempfile::NamedTempFile::new().unwrap();
    let save = |workers: &[(&str, Mock)]| {
        let entry = |(role, mock): &(&str, Mock)| {
            format!(
                "[[workers]]\r\nurl = '127.0.0.1:{}/'\r\nworker_type = '{role}'\r\n",
                mock.port()
            )
        };
        std::fs::write(
            &file,
            format!("\u{feff}version = 1\r\n{}", String::from_iter(workers.iter().map(entry))),
        )
        .unwrap();
    };
    let old = pair(&fabric);
    let new = pair(&fabric);
    save(&old);
    let gateway =
        Process::serve(&format!("--disable-retries --workers-file {}", file.path().display()))
            .await;
    let events = old[1].1.stream(event("before"));
    let stream = gateway.open("/v1/completions", ask_stream("p")).await;

    under_load(&gateway, async {
        save(&new);
        let still_streaming = [&new[0].1, &old[1].1, &new[1].1].map(Mock::url).to_vec();
        until(still_streaming, async || urls(&gateway).await).await;
        events.send(event(" and after") + DONE).await.unwrap();
        drop(events);
        assert_eq!(stream.rest().await.text(), "before and after");
        until(vec![new[0].1.url(), new[1].1.url()], async || urls(&gateway).await).await;

        std::fs::write(&file, "version = 1\n[[workers]]\nulr = 'a'").unwrap();
        gateway.until_logged("line 3: unknown key `ulr`; the nearest is `url`").await;
    })
    .await;
    assert_eq!(urls(&gateway).await.len(), 2);
    assert!(!gateway.metrics.get("/metrics").await.body.contains(&format!("{}\"", old[0].1.url())));
}

#[tokio::test]
async fn the_admin_key_adds_and_removes_workers_under_load() {
    let fabric = Fabric::new("nixl");
    let gateway = Process::serve("--disable-retries --admin-key sesame").await;
    let send = async |method: &str, key, workers: &[(&str, Mock); 2]| {
        let mut statuses = Vec::new();
        for (role, mock) in workers {
            let worker = json!({"url": mock.url(), "worker_type": role});
            statuses.extend(gateway.status(&format!("{method} /workers"), key, worker).await);
        }
        statuses
    };
    let old = pair(&fabric);
    let new = pair(&fabric);
    assert_eq!(send("POST", "guess", &old).await, [401; 2]);
    assert_eq!(gateway.get("/readiness").await.status, 503);
    assert_eq!(send("POST", "sesame", &old).await, [200; 2]);
    under_load(&gateway, async {
        assert_eq!(send("DELETE", "sesame", &new).await, [404; 2]);
        assert_eq!(send("POST", "sesame", &new).await, [200; 2]);
        assert_eq!(send("DELETE", "sesame", &old).await, [200; 2]);
        until(vec![new[0].1.url(), new[1].1.url()], async || urls(&gateway).await).await;
    })
    .await;
}

#[tokio::test]
async fn a_name_gives_a_worker_for_its_address() {
    let [(_, prefill), (_, decode)] = pair(&Fabric::new("nixl"));
    let names = format!(
        "--prefill-dns localhost:{} --decode-dns localhost:{}",
        prefill.port(),
        decode.port()
    );
    let gateway = Process::serve(&format!("--disable-retries {names}")).await;
    assert_eq!(urls(&gateway).await, [prefill.url(), decode.url()]);
    assert_eq!(gateway.complete(ask("p")).await.text(), answer_to("p"));
}
