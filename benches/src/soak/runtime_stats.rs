//! Scrapes a server's allocator and task statistics from its Prometheus metrics.

use std::{str::FromStr, time::Duration};

use kvgate_http::{Client, Origin};
use kvgate_protocol::prometheus::Scrape;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(5);

const ALLOCATED: [&str; 3] = [
    "kvgate_allocator_allocated_bytes",
    "go_memstats_heap_alloc_bytes",
    "jemalloc_allocated_bytes",
];
const RESIDENT: [&str; 3] =
    ["kvgate_allocator_resident_bytes", "go_memstats_heap_inuse_bytes", "jemalloc_resident_bytes"];
const TASKS: [&str; 2] = ["kvgate_tasks", "go_goroutines"];

/// A server's `/metrics`.
#[derive(Clone, Debug)]
pub struct MetricsEndpoint(pub Origin);

impl FromStr for MetricsEndpoint {
    type Err = <Origin as FromStr>::Err;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        url.trim_end_matches("/metrics").parse().map(Self)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct RuntimeStats {
    pub(super) allocated_bytes: Option<u64>,
    pub(super) resident_bytes: Option<u64>,
    pub(super) tasks: Option<u64>,
}

impl MetricsEndpoint {
    /// If the scrape fails, every statistic is `None`.
    pub(super) async fn scrape(&self) -> RuntimeStats {
        match timeout(TIMEOUT, Client::new(self.0.clone(), TIMEOUT).get("/metrics")).await {
            Ok(Ok(page)) => RuntimeStats::of(page.body()),
            _ => RuntimeStats::default(),
        }
    }
}

impl RuntimeStats {
    fn of(page: &[u8]) -> Self {
        let scrape = Scrape::parse(page);
        let first_of =
            |names: &[&str]| names.iter().find_map(|name| scrape.sum(name)).map(|sum| sum as u64);
        Self {
            allocated_bytes: first_of(&ALLOCATED),
            resident_bytes: first_of(&RESIDENT),
            tasks: first_of(&TASKS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_go_servers_statistics_are_read() {
        let page = "# HELP go_goroutines 1\ngo_goroutines{pod=\"a b\"} 42\n\
                    go_memstats_heap_alloc_bytes_total 9\ngo_memstats_heap_alloc_bytes 1.5e+06 17\n";
        let stats = RuntimeStats {
            allocated_bytes: Some(1_500_000),
            resident_bytes: None,
            tasks: Some(42),
        };
        assert_eq!(RuntimeStats::of(page.as_bytes()), stats);
    }
}
