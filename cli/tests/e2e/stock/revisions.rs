//! Workers that report another release or other weights.

use super::{fleets::gateway_of, *};

const CHANGES: [fn(&mut Engine); 3] = [
    |engine| engine.version = Some("9.9.9"),
    |engine| engine.weight_version = Some("step-200"),
    |engine| engine.path = Some("/weights/new"),
];

fn pair(fabric: &Arc<Fabric>) -> [Mock; 2] {
    ["prefill", "decode"].map(|role| {
        let engine = Engine::new(role, "smol");
        Mock::of(fabric, Engine { weight_version: Some("default"), ..engine })
    })
}

#[tokio::test]
async fn engines_that_report_another_build_are_paired_only_if_given_one_revision() {
    for dialect in ["nixl", "sglang"] {
        for change in CHANGES {
            let fabric = Fabric::new(dialect);
            let [old, new] = [(); 2].map(|()| pair(&fabric));
            new.iter().for_each(|mock| mock.change(change));
            let flags = format!("--kv-connector {dialect} --policy random");
            let all = Vec::from_iter(old.iter().chain(&new).map(|mock| (mock, "")));
            let (gateway, _file) = gateway_of(&all, &flags).await;
            for _ in 0..20 {
                assert_eq!(gateway.complete(ask("p")).await.text(), answer_to("p"));
                assert_eq!(old[0].seen().len(), old[1].seen().len(), "{dialect}");
            }
            for (revision, status) in [("", 503), ("revision = 'one'", 200)] {
                let mixed = [(&old[0], revision), (&new[1], revision)];
                let (gateway, _file) = gateway_of(&mixed, &flags).await;
                assert_eq!(gateway.complete(ask("p")).await.status, status);
            }
        }
    }
}

#[tokio::test]
async fn a_build_that_changes_at_a_running_worker_ends_its_pairing() {
    for (dialect, shimmed) in [("nixl", true), ("sglang", false)] {
        let fabric = Fabric::new(dialect);
        let [prefill, decode] = pair(&fabric).map(|mock| vec![mock]);
        let flags = "--health-check-interval-secs 50ms";
        let rig = Rig::of(fabric, prefill, decode, shimmed, flags).await;
        for change in CHANGES {
            for (mock, status) in [(&rig.decode[0], 503), (&rig.prefill[0], 200)] {
                mock.change(change);
                until(status, async || rig.gateway.get("/readiness").await.status).await;
                assert_eq!(rig.gateway.complete(ask("p")).await.status, status);
            }
        }
    }
}

#[tokio::test]
async fn a_worker_that_restarts_is_paired_only_once_it_has_told_its_build() {
    for (dialect, page) in [("nixl", "/version"), ("sglang", "/server_info")] {
        let mut rig = Rig::start(dialect, [1, 1], false, "--health-check-interval-secs 50ms").await;
        let state = async || rig.gateway.get("/workers").await.json()["workers"][1]["state"].take();
        rig.decode[0].on_one_page(page, || Act::status(500));
        let checks = rig.decode[0].asked_for("/v1/models");
        until(true, async || rig.decode[0].asked_for("/v1/models") > checks + 2).await;
        assert_eq!(rig.gateway.complete(ask("p")).await.status, 200, "it is the same engine");

        rig.decode[0].shut().await;
        until(json!("down"), state).await;
        rig.decode[0].listen();
        until(json!("serving"), state).await;
        assert_eq!(rig.gateway.complete(ask("p")).await.status, 503);
        rig.decode[0].on_page(|_| Act::Usual);
        until(200, async || rig.gateway.complete(ask("p")).await.status).await;
    }
}
