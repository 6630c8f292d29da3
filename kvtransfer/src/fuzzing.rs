//! Every decoder of what a peer sends, for `fuzz/` and for the seeded tests. None may panic.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    Address, FaultPlan, Ledger, PeerId, Reply, Service, Ticket,
    lease::{Lender, wire},
    transport,
};

/// Decodes `bytes` both as a request to a lender and as a lender's response.
pub fn lease_messages(bytes: &[u8]) {
    let lender = Lender::new(Duration::from_secs(1));
    lender.call(PeerId(0), Bytes::copy_from_slice(bytes), Reply(Box::new(drop)));
    if let Ok(Ok(Some(grant))) = wire::decode::<wire::Response>(bytes) {
        let copies = grant.extents.copies_to(&grant.extents, 0..usize::MAX);
        assert_eq!(copies.map(|(_, to)| to.len()).sum::<usize>(), grant.extents.len());
    }
}

/// Decodes `bytes` as a frame of each transport.
pub fn frames(bytes: &[u8]) {
    transport::decode_all_frames(bytes, &Ledger::new(0));
}

/// Parses `bytes` as each text format: a ticket, an address and a fault plan.
pub fn texts(bytes: &[u8]) {
    drop(serde_json::from_slice::<Ticket>(bytes));
    let text = String::from_utf8_lossy(bytes);
    if let Ok(address) = text.parse::<Address>() {
        assert_eq!(address.to_string().parse().ok(), Some(address));
    }
    if let Ok(plan) = text.parse::<FaultPlan>() {
        assert_eq!(
            plan.to_string().parse::<FaultPlan>().ok().map(|reparsed| reparsed.rules),
            Some(plan.rules)
        );
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// Starts from the fuzzer's seeds, which are well-formed messages.
    #[test]
    fn mutated_messages_are_refused_or_consistent() {
        let decoders: [fn(&[u8]); 3] = [lease_messages, frames, texts];
        for (name, decode) in ["lease_messages", "frames", "texts"].into_iter().zip(decoders) {
            let seeds = format!("{}/../fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
            for file in std::fs::read_dir(seeds).unwrap() {
                let original = std::fs::read(file.unwrap().path()).unwrap();
                let mut rng = StdRng::seed_from_u64(1);
                for _ in 0..1500 {
                    let mut bytes = original.clone();
                    for _ in 0..rng.random_range(0..4) {
                        let at = rng.random_range(0..=bytes.len());
                        let removed = at..bytes.len().min(at + rng.random_range(0..3));
                        let byte = if rng.random() { 0xff } else { rng.random() };
                        bytes.splice(removed, vec![byte; rng.random_range(0..10)]);
                    }
                    decode(&bytes);
                }
            }
        }
    }
}
