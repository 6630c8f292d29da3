//! The counted region under `loom`: the ledger's own source, built a second time.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use loom::thread;

use self::ledger::{Holder, Ledger};
use crate::{
    TransportError, TransportKind,
    memory::Memory,
    transport::{Registrar, Registration},
};

#[allow(
    clippy::duplicate_mod,
    dead_code,
    unused_imports,
    unreachable_pub,
    reason = "a second build"
)]
#[path = "../ledger/mod.rs"]
mod ledger;

/// loom's `Arc` has no `Weak`, so the ledger keeps the standard `Arc`, which loom cannot see. Each
/// use of it follows a lock or an atomic operation. Here all of those touch one shared counter, so
/// loom tries them in every order.
mod sync {
    use std::sync::atomic::{self, Ordering};

    loom::lazy_static! {
        static ref STEPS: loom::sync::atomic::AtomicU64 = Default::default();
    }

    fn step() {
        STEPS.fetch_add(1, Ordering::Relaxed);
    }

    #[derive(Default)]
    pub(super) struct AtomicU64(atomic::AtomicU64);

    impl AtomicU64 {
        pub(super) fn new(value: u64) -> Self {
            Self(value.into())
        }

        pub(super) fn load(&self, order: Ordering) -> u64 {
            self.0.load(order)
        }

        pub(super) fn fetch_add(&self, value: u64, order: Ordering) {
            step();
            self.0.fetch_add(value, order);
        }

        pub(super) fn fetch_sub(&self, value: u64, order: Ordering) {
            self.fetch_add(value.wrapping_neg(), order);
        }
    }

    #[derive(Default)]
    pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(super) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            step();
            self.0.lock().unwrap()
        }
    }
}

/// Counts deregistrations.
#[derive(Clone, Default)]
struct Device(Arc<AtomicU32>);

impl Registrar for Device {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn register(&self, _: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        Ok(Box::new(self.clone()))
    }
}

impl Registration for Device {
    fn deregister(&mut self) -> Result<(), TransportError> {
        self.0.fetch_add(1, SeqCst);
        Ok(())
    }
}

#[test]
fn a_peers_read_that_races_the_last_holders_gets_live_memory_or_none() {
    static FOUND: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
    loom::model(|| {
        let ledger = Ledger::new(64);
        let device = Device::default();
        let pool = ledger.register(&device, 64, "test").unwrap();
        let lease = pool.hold(Holder::Lease);
        let secret = pool.key().secret;
        let for_peer = ledger.clone();
        let seen_by_peer = device.clone();
        let peer = thread::spawn(move || {
            let found = for_peer.find(secret);
            FOUND[usize::from(found.is_some())].fetch_add(1, SeqCst);
            if let Some(_operation) = found {
                assert_eq!(for_peer.snapshot().registered_bytes, 64);
                assert_eq!(seen_by_peer.0.load(SeqCst), 0);
            }
        });
        let expiry = thread::spawn(move || drop(lease));
        drop(pool);
        [peer, expiry].into_iter().for_each(|thread| thread.join().unwrap());
        let end = ledger.snapshot();
        assert_eq!((device.0.load(SeqCst), end.regions.len()), (1, 0));
        assert_eq!(end.deregistered_bytes_total, 64);
    });
    assert!(FOUND.iter().all(|count| count.load(SeqCst) > 0), "one side always won the race");
}

#[test]
fn racing_registrations_never_pass_the_budget() {
    loom::model(|| {
        let ledger = Ledger::new(100);
        let register =
            |ledger: Ledger| move || ledger.register(&Device::default(), 64, "test").ok();
        let rival = thread::spawn(register(ledger.clone()));
        let regions = [register(ledger.clone())(), rival.join().unwrap()];
        assert_eq!((regions.iter().flatten().count(), ledger.snapshot().registered_bytes), (1, 64));
    });
}
