//! The gateway's JSON scanner finds no fault of syntax in an object that serde_json takes.
#![no_main]

use kvgate_fuzz as _;
use kvgate_protocol::json::{JsonError, Object};
use serde_json::{Map, Value};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(JsonError::Syntax { .. }) = Object::parse(bytes::Bytes::copy_from_slice(bytes)) {
        assert!(serde_json::from_slice::<Map<String, Value>>(bytes).is_err());
    }
});
