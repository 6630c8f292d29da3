//! Advice for known causes of growth. It is given only when a stack or a figure shows the cause.

use crate::{Accounts, Owner, Verdict, render::size};

/// Advice on a limit is given once this share of it is used.
const NEAR_LIMIT: f64 = 0.8;

struct KnownCause {
    /// The cause applies if an owner's stack has at least one function from each of these lists.
    stack_has: &'static [&'static [&'static str]],
    advice: &'static str,
}

/// Each list must include an exported function, because a stripped library keeps no other names.
const KNOWN_CAUSES: [KnownCause; 2] = [
    KnownCause {
        stack_has: &[&["ucs_mpool_grow"], &["ucs_rcache_unmapped_callback", "ucm_event_dispatch"]],
        advice: "UCX queues every munmap of the process for its registration cache, and nothing \
                 drains that queue. Start the engine with UCX_RCACHE_MAX_UNRELEASED=1024.",
    },
    KnownCause {
        stack_has: &[&["pthread_create"]],
        advice: "Threads are started, and their stacks stay. Join or detach each thread, or use a \
                 pool.",
    },
];

const LIMIT_REMEDIES: [(&str, &str); 4] = [
    ("mappings", "raise vm.max_map_count"),
    ("pinned_bytes", "raise ulimit -l, or grant CAP_IPC_LOCK"),
    ("descriptors", "raise ulimit -n"),
    ("threads", "raise ulimit -u"),
];

pub(crate) fn advise(accounts: &Accounts, owners: &[Owner]) -> Vec<String> {
    let has_stopped = matches!(accounts.trend.verdict, Verdict::Flat | Verdict::Plateau);
    let causes = KNOWN_CAUSES
        .iter()
        .filter(|cause| !has_stopped && owners.iter().any(|owner| cause.matches(owner)));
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
    for (resource, remedy) in LIMIT_REMEDIES {
        // A process that is over a limit is evidently exempt from it, and needs no advice.
        let near =
            accounts.limits.iter().filter(|usage| (NEAR_LIMIT..=1.0).contains(&usage.share_used()));
        advice.extend(near.filter(|usage| usage.resource == resource).map(|usage| {
            let percent = 100.0 * usage.share_used();
            format!(
                "Process {} is at {percent:.0}% of its limit on {resource}: {remedy}.",
                usage.pid
            )
        }));
    }
    advice
}

impl KnownCause {
    fn matches(&self, owner: &Owner) -> bool {
        // A versioned symbol reads name@VERSION.
        let names = || owner.stack.iter().filter_map(|frame| frame.function.split('@').next());
        self.stack_has.iter().all(|any| names().any(|name| any.contains(&name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Frame, ResourceUsage};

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
        let limit = |resource, used, limit| ResourceUsage { resource, pid: 7, used, limit };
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
