use std::collections::HashSet;

use kvgate_protocol::json::Object;
use serde_json::json;

use super::*;

struct Rig {
    policy: Box<dyn Policy>,
    keys: Vec<u64>,
    loads: Vec<u64>,
    out: Vec<usize>,
    luck: u64,
}

impl Rig {
    fn new(kind: PolicyKind, workers: usize) -> Self {
        let keys = (0..workers).map(|index| worker_key(&index.to_string())).collect();
        Self { policy: kind.build(1 << 20), keys, loads: vec![0; workers], out: vec![], luck: 0 }
    }

    fn pick(&mut self, query: &Query) -> Option<Pick> {
        self.luck += 1;
        let (is_eligible, load) = (&|it| !self.out.contains(&it), &|it: usize| self.loads[it]);
        self.policy
            .pick(&Candidates { keys: &self.keys, is_eligible, load, luck: self.luck }, query)
    }

    fn worker(&mut self, query: &Query) -> usize {
        self.pick(query).unwrap().index
    }
}

fn query(body: &serde_json::Value) -> Query {
    Query::of_prompt(&Object::parse(body.to_string().into()).unwrap())
}

/// A system prompt of 5,000 tokens that all share, and then turns of 500.
fn chat(user: usize, turns: usize) -> Query {
    let turn =
        |turn| json!({"role": "user", "content": format!("{user:05} {turn:03} ").repeat(200)});
    let system = json!({"role": "system", "content": "Obey.".repeat(4000)});
    query(&json!({"messages": Vec::from_iter([system].into_iter().chain((0..turns).map(turn)))}))
}

fn session(session: u64) -> Query {
    Query { session: Some(worker_key(&format!("user {session}"))), ..Query::default() }
}

#[test]
fn no_policy_picks_a_worker_that_is_out_or_gives_its_share_to_one_neighbour() {
    for kind in PolicyKind::ALL {
        let (mut rig, mut counts) = (Rig::new(kind, 6), [0; 6]);
        rig.out = vec![1, 2, 3];
        (0..6000).for_each(|user| counts[rig.worker(&session(user))] += 1);
        assert_eq!(counts.map(|count| count / 600), [3, 0, 0, 0, 3, 3], "{kind:?}");
        rig.out = (0..6).collect();
        assert_eq!((rig.pick(&chat(0, 1)), Rig::new(kind, 0).pick(&chat(0, 1))), (None, None));
    }
}

#[test]
fn load_is_heeded_in_small_fleets_and_large() {
    let mut rig = Rig::new(PolicyKind::LeastLoad, 5);
    (rig.loads, rig.out) = (vec![9, 1, 7, 3, 8], vec![1]);
    assert!((0..50).all(|_| rig.worker(&Query::default()) == 3));

    let mut rig = Rig::new(PolicyKind::LeastLoad, 1000);
    for _ in 0..20_000 {
        let worker = rig.worker(&Query::default());
        rig.loads[worker] += 1;
    }
    assert_eq!(rig.loads.iter().max(), Some(&21));

    let mut rig = Rig::new(PolicyKind::PowerOfTwo, 3);
    rig.loads[2] = 1;
    assert!((0..50).all(|_| rig.worker(&Query::default()) != 2));
}

#[test]
fn a_session_moves_only_when_its_own_worker_goes() {
    let mut rig = Rig::new(PolicyKind::ConsistentHash, 8);
    let homes = |rig: &mut Rig| Vec::from_iter((0..500).map(|user| rig.worker(&session(user))));
    let before = homes(&mut rig);
    rig.out = vec![4];
    assert!(before.iter().zip(homes(&mut rig)).all(|(&was, is)| (was == is) == (was != 4)));
}

#[test]
fn a_shared_system_prompt_draws_nobody_and_replicas_agree_unless_a_home_is_crowded() {
    let [mut one, mut other] = [(); 2].map(|()| Rig::new(PolicyKind::CacheAware, 8));
    for user in 0..40 {
        one.pick(&chat(user, 1));
        other.pick(&chat(1000 + user, 1));
    }
    let (mut used, mut agreed) = (HashSet::new(), 0);
    for user in 100..180 {
        let first = one.worker(&chat(user, 1));
        agreed += usize::from(other.worker(&chat(user, 2)) == first);
        let third = one.pick(&chat(user, 3)).unwrap();
        assert!(third.index == first && third.cached > 5200, "{third:?}");
        used.insert(first);
    }
    assert!(used.len() == 8 && agreed >= 70, "{used:?} {agreed}");
}

#[test]
fn a_cache_is_worth_a_short_queue_and_not_a_long_one() {
    let mut rig = Rig::new(PolicyKind::CacheAware, 4);
    let holder = rig.worker(&chat(0, 1));
    rig.loads[holder] = 10_000;
    assert_eq!(rig.worker(&chat(0, 2)), holder);
    rig.loads[holder] = 100_000;
    assert_ne!(rig.worker(&chat(0, 3)), holder);
}

#[test]
fn another_model_salt_or_list_of_tools_shares_nothing() {
    let mut rig = Rig::new(PolicyKind::CacheAware, 4);
    let mut cached = |name: &str, value: &str| {
        rig.pick(&query(&json!({name: value, "prompt": "word ".repeat(400)}))).unwrap().cached
    };
    for name in ["model", "cache_salt", "tools"] {
        let [a, b] = ["a", "b"].map(|value| format!("{name} {value}"));
        assert_eq!([cached(name, &a), cached(name, &b), cached(name, &a) / 400], [0, 0, 1]);
    }
}

#[test]
fn a_workers_whole_report_overrules_the_guess() {
    for (is_whole, follows_report) in [(true, true), (false, false)] {
        let (mut rig, mut query) = (Rig::new(PolicyKind::KvAware, 4), chat(0, 1));
        let guessed = rig.worker(&query);
        let other = (guessed + 1) % 4;
        query.reports = vec![
            Report { worker: rig.keys[guessed], cached: 0, is_whole },
            Report { worker: rig.keys[other], cached: 128, is_whole },
        ];
        assert_eq!(rig.worker(&query), if follows_report { other } else { guessed });
    }
}
