//! A process that exits while its nodes are at work.
#![allow(unsafe_code, reason = "it registers an exit handler")]

use std::{env, fs, process, thread, time::Instant};

use super::*;

const NAME: &str = "tests::exit::no_thread_is_in_ucx_when_its_destructors_run";
const IS_CHILD: &str = "KVTRANSFER_TEST_EXITS";
const EXIT_CODE: i32 = 7;

/// Exit handlers run last first, so this one runs after kvtransfer's, just before UCX's destructors.
extern "C" fn abort_unless_ucx_has_stopped() {
    let is_running = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut names = threads.flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
        names.any(|name| name.trim() == "kvtransfer-ucx")
    };
    let deadline = Instant::now() + Duration::from_secs(10);
    while is_running() {
        if Instant::now() > deadline {
            process::abort();
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs UCX"]
async fn no_thread_is_in_ucx_when_its_destructors_run() {
    if env::var_os(IS_CHILD).is_none() {
        let mut child = process::Command::new(env::current_exe().unwrap());
        let output =
            child.args(["--ignored", "--exact", NAME]).env(IS_CHILD, "1").output().unwrap();
        return assert_eq!(output.status.code(), Some(EXIT_CODE), "{output:?}");
    }
    // SAFETY: the handler is a plain function.
    unsafe { libc::atexit(abort_unless_ucx_has_stopped) };
    let lender = TestNode::new(TransportKind::Ucx);
    let reader = TestNode::new(TransportKind::Ucx);
    for round in 0_u64.. {
        if round == 3 {
            thread::spawn(|| process::exit(EXIT_CODE));
        }
        if reader.fetch(&lender.lend(64, 1).await, 1).await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}
