//! `kv_aware`, on the frames that a real vLLM published.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;
use crate::support::{capture, json};

fn frames(message: &Value) -> Vec<Vec<u8>> {
    message
        .as_array()
        .unwrap()
        .iter()
        .map(|frame| hex::decode(frame.as_str().unwrap()).unwrap())
        .collect()
}

/// One connection to a ZeroMQ socket, from the socket's side.
struct Peer(TcpStream);

impl Peer {
    async fn accept(listener: &TcpListener) -> Self {
        let mut peer = Self(listener.accept().await.unwrap().0);
        let mut greeting = [0; 64];
        peer.0.read_exact(&mut greeting).await.unwrap();
        peer.0.write_all(&[&greeting[..], b"\x04\x06\x05READY"].concat()).await.unwrap();
        peer.frame().await;
        peer
    }

    async fn frame(&mut self) -> Vec<u8> {
        let mut frame = vec![0; usize::from(self.0.read_u16().await.unwrap() & 0xff)];
        self.0.read_exact(&mut frame).await.unwrap();
        frame
    }

    async fn send(&mut self, frames: &[Vec<u8>]) {
        for (index, frame) in frames.iter().enumerate() {
            let flags = 2 | u8::from(index + 1 < frames.len());
            self.0
                .write_all(&[&[flags][..], &frame.len().to_be_bytes(), frame].concat())
                .await
                .unwrap();
        }
    }
}

/// Answers one request for a replay with the first `published` batches, and returns where it began.
async fn replay(listener: &TcpListener, recorded: &[Vec<Vec<u8>>], published: usize) -> usize {
    let mut peer = Peer::accept(listener).await;
    assert_eq!(peer.frame().await, b"");
    let start = usize::from_be_bytes(peer.frame().await.try_into().unwrap());
    for message in recorded[start..published].iter().chain(recorded.last()) {
        peer.send(message).await;
    }
    start
}

#[tokio::test]
async fn a_prompt_goes_where_events_say_that_it_is_cached_also_after_a_gap() {
    let recorded = json(&capture("kv_events/replay_frames_hex.json"));
    let recorded: Vec<_> = recorded.as_array().unwrap().iter().map(frames).collect();
    let rig = Rig::start("nixl", [4, 1], false, "").await;
    let [events, replays] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0"));
    let events = events.await.unwrap();
    let replays = replays.await.unwrap();
    let [events_port, replay_port] =
        [&events, &replays].map(|listener| listener.local_addr().unwrap().port());
    let others: Vec<_> = rig.prefill[1..].iter().map(Mock::url).collect();
    let flags = "--prefill-policy kv_aware --kv-events-port 1 --admin-key sesame";
    let gateway = Process::gateway(&others, &[rig.decode[0].url()], flags).await;
    let holder = json!({"url": rig.prefill[0].url(), "worker_type": "prefill",
        "kv_events_port": events_port, "kv_replay_port": replay_port});
    assert_eq!(gateway.status("POST /workers", "sesame", holder).await, Some(200));
    let blocks = async || gateway.metric("kvgate_worker_kv_blocks", "").await;

    let mut subscriber = Peer::accept(&events).await;
    assert_eq!((subscriber.frame().await, replay(&replays, &recorded, 1).await), (vec![1], 0));
    until(1, blocks).await;
    subscriber.send(&recorded[3][1..]).await;
    assert_eq!(replay(&replays, &recorded, 4).await, 1);
    until(4, blocks).await;

    for batch in json(&capture("kv_events/decoded.json")).as_array().unwrap() {
        let tokens = &batch[1][0]["token_ids"];
        assert_eq!(gateway.complete(json!({"prompt": tokens})).await.status, 200);
        assert_eq!(rig.prefill[0].last().json["prompt"], *tokens);
    }
    assert_eq!(gateway.metric("kvgate_kv_event_gaps_total", "").await, 1);

    // An engine that restarts has an empty cache, and numbers its batches from zero.
    drop(subscriber);
    let mut subscriber = Peer::accept(&events).await;
    assert_eq!((replay(&replays, &recorded, 0).await, blocks().await), (0, 0));
    subscriber.send(&frames(&json(&capture("kv_events/pub_frames_decode_hex.json")))).await;
    until(1, blocks).await;
    assert_eq!(gateway.metric("kvgate_kv_event_errors_total", "").await, 0);
}

#[tokio::test]
async fn a_tenant_is_sent_to_the_rank_whose_blocks_have_its_own_salt() {
    let worker =
        Mock::of(&Fabric::new("nixl"), Engine { ranks: Some(8), ..Engine::new("regular", "smol") });
    let events = TcpListener::bind("127.0.0.1:0").await.unwrap();
    // Each rank publishes on the port after the last rank's, so this is rank 2.
    let first_port = events.local_addr().unwrap().port() - 2;
    let gateway = Process::serve(&format!("--worker-urls {} --policy kv_aware --intra-node-data-parallel-size 8 --kv-events-port {first_port} --kv-replay-port 1 --client-key a --client-key b",
        worker.url()
    ))
    .await;
    let cached_after = async |key, prompt: &Value| {
        let body = json!({"prompt": prompt});
        assert_eq!(gateway.status("POST /v1/completions", key, body).await, Some(200));
        gateway.metric("kvgate_placements_total", "cached").await
    };
    cached_after("a", &json!([2])).await;
    let salt = worker.last().json["cache_salt"].take();
    let salt = salt.as_str().unwrap().as_bytes();

    // In MessagePack, the recorded `extra_keys` of `[null]` become `[[salt]]`.
    let mut recorded = frames(&json(&capture("kv_events/replay_frames_hex.json"))[0]);
    let batch = recorded.last_mut().unwrap();
    let null = batch.windows(12).position(|bytes| bytes == b"extra_keys\x91\xc0").unwrap() + 11;
    batch.splice(null..=null, [&[0x91, 0xd9, salt.len() as u8], salt].concat());
    let mut subscriber = Peer::accept(&events).await;
    subscriber.frame().await;
    subscriber.send(&recorded[1..]).await;
    until(1, async || gateway.scrape().await.sum("kvgate_worker_kv_blocks").unwrap_or(0.0) as u64)
        .await;
    let tokens = json(&capture("kv_events/decoded.json"))[0][1][0]["token_ids"].take();
    assert_eq!(cached_after("b", &tokens).await, 0);
    assert_eq!(cached_after("a", &tokens).await, 1);
    assert_eq!(worker.last().header("x-data-parallel-rank"), "2");
}
