//! A deliberate leak, for `engine --leak` and the demo.

use std::{hint::black_box, time::Duration};

const STEPS_PER_SECOND: u32 = 20;
const BYTES_MAX: usize = 1 << 30;

pub(crate) async fn leak_steadily(bytes_per_second: usize) {
    tracing::warn!("this engine leaks on purpose");
    let bytes = (bytes_per_second / STEPS_PER_SECOND as usize).clamp(1, BYTES_MAX);
    let mut steps = tokio::time::interval(Duration::from_secs(1) / STEPS_PER_SECOND);
    for _ in 0..BYTES_MAX / bytes {
        steps.tick().await;
        forget_a_buffer(bytes);
    }
}

/// Touches the pages in its own loop, so that an audit names this function and not the standard
/// library.
#[inline(never)]
fn forget_a_buffer(bytes: usize) {
    let buffer = vec![0_u8; bytes].leak();
    let mut at = 0;
    while at < bytes {
        buffer[at] = 1;
        at += 4096;
    }
    black_box(buffer);
}
