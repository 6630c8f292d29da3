#![no_main]

use kvgate_fuzz as _;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| kvtransfer::fuzzing::frames(bytes));
