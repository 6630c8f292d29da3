//! The gateway's JSON scanner finds no fault of syntax in an object that serde_json takes, and a reply
//! that is read without checks has the same members.
#![no_main]

use kvgate_fuzz as _;
use kvgate_protocol::{
    json::{JsonError, Object},
    reply::Reply,
};
use serde_json::{Map, Value};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let reply = Reply::read(bytes::Bytes::copy_from_slice(bytes));
    if serde_json::from_slice::<Map<String, Value>>(bytes).is_ok() {
        match Object::parse(reply.bytes) {
            Ok(object) => assert!(object.members().eq(reply.object.unwrap().members())),
            Err(error) => assert!(!matches!(error, JsonError::Syntax { .. })),
        }
    }
});
