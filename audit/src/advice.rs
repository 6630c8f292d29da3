//! Known causes, and their cures. Each needs its evidence.

use crate::{Accounts, Owner, Verdict, render::size};

/// Advice on a limit is given from this share of it.
const NEAR_LIMIT: f64 = 0.8;

struct Cause {
    /// An owner's stack must have a function of each list.
    stack_has: &'static [&'static [&'static str]],
    advice: &'static str,
}

/// Name functions that are exported, and so are left in a stripped library.
const CAUSES: [Cause; 2] = [
    Cause {
        stack_has: &[&["ucs_mpool_grow"], &["ucs_rcache_unmapped_callback", "ucm_event_dispatch"]],
        advice: "UCX queues every munmap of the process for its registration cache, and nothing \
                 drains that queue. Start the engine with UCX_RCACHE_MAX_UNRELEASED=1024.",
    },
    Cause {
        stack_has: &[&["pthread_create"]],
        advice: "Threads are started, and their stacks stay. Join or detach each thread, or use a \
                 pool.",
    },
];

const LIMIT_CURES: [(&str, &str); 4] = [
    ("mappings", "raise vm.max_map_count"),
    ("pinned_bytes", "raise ulimit -l, or grant CAP_IPC_LOCK"),
    ("descriptors", "raise ulimit -n"),
    ("threads", "raise ulimit -u"),
];

pub(crate) fn advise(accounts: &Accounts, owners: &[Owner]) -> Vec<String> {
    let has_stopped = matches!(accounts.trend.verdict, Verdict::Flat | Verdict::Plateau);
    let causes =
        CAUSES.iter().filter(|cause| !has_stopped && owners.iter().any(|it| cause.fits(it)));
    let mut advice: Vec<_> = causes.map(|cause| cause.advice.to_owned()).collect();

    if let Some(region) = accounts.registered.regions.iter().find(|region| region.stranded) {
        advice.push(format!(
            "{} is registered although nothing holds it, most of all by \"{}\" in process {}. \
             Only a restart frees it.",
            size(accounts.registered.stranded_bytes),
            region.owner,
            region.pid
        ));
    }
    for (resource, cure) in LIMIT_CURES {
        // One that is past its limit is exempt from it.
        let near =
            accounts.limits.iter().filter(|it| (NEAR_LIMIT..=1.0).contains(&it.share_used()));
        advice.extend(near.filter(|it| it.resource == resource).map(|it| {
            let percent = 100.0 * it.share_used();
            format!("Process {} is at {percent:.0}% of its limit on {resource}: {cure}.", it.pid)
        }));
    }
    advice
}

impl Cause {
    fn fits(&self, owner: &Owner) -> bool {
        // A versioned symbol reads name@VERSION.
        let names = || owner.stack.iter().filter_map(|frame| frame.function.split('@').next());
        self.stack_has.iter().all(|any| names().any(|name| any.contains(&name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Frame, Limit};

    #[test]
    fn advice_needs_the_stack_and_not_only_the_library() {
        let advised = |verdict, functions: &[&str]| {
            let frame =
                |name: &&str| Frame { function: (*name).into(), library: "libucs.so.0".into() };
            let owner = Owner {
                library: "libucs.so.0".into(),
                function: functions[0].into(),
                pid: 1,
                bytes_per_min: 1e8,
                samples: 100,
                stack: functions.iter().map(frame).collect(),
            };
            let mut accounts = Accounts::default();
            accounts.trend.verdict = verdict;
            advise(&accounts, &[owner]).concat().contains("UCX_RCACHE_MAX_UNRELEASED")
        };
        let queue = ["ucs_mpool_grow", "0x5e0", "ucm_event_dispatch"];
        assert!(advised(Verdict::Growing, &queue));
        assert!(!advised(Verdict::Plateau, &queue));
        assert!(!advised(Verdict::Growing, &["ucs_mpool_grow", "ucp_tag_send_nbx"]));
    }

    #[test]
    fn a_limit_is_named_when_it_is_near() {
        let limit = |resource, used, limit| Limit { resource, pid: 7, used, limit };
        let limits = vec![
            limit("mappings", 60_000, Some(65_530)),
            limit("descriptors", 100, Some(1024)),
            limit("pinned_bytes", 1 << 30, Some(1 << 23)),
            limit("threads", 9000, None),
        ];
        assert_eq!(
            advise(&Accounts { limits, ..Accounts::default() }, &[]),
            ["Process 7 is at 92% of its limit on mappings: raise vm.max_map_count."]
        );
    }
}
