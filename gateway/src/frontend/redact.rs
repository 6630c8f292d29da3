//! Takes addresses and secrets out of a worker's page. SGLang's `/server_info` lists every launch flag.

use std::net::IpAddr;

use serde_json::Value;

/// A member is removed if its name has one of these words. `token` is not among them, since many
/// counts have it.
const PRIVATE_WORDS: [&str; 27] = [
    "key",
    "keys",
    "keyfile",
    "secret",
    "secrets",
    "password",
    "credential",
    "credentials",
    "auth",
    "authorization",
    "headers",
    "env",
    "argv",
    "command",
    "host",
    "hosts",
    "hostname",
    "ip",
    "ips",
    "port",
    "ports",
    "addr",
    "address",
    "url",
    "urls",
    "endpoint",
    "endpoints",
];

pub(super) fn redact(page: &mut Value) {
    match page {
        Value::Object(members) => {
            members.retain(|name, value| !is_private(name, value) && !is_address(value));
            members.values_mut().for_each(redact);
        }
        Value::Array(items) => {
            items.retain(|item| !is_address(item));
            items.iter_mut().for_each(redact);
        }
        _ => {}
    }
}

fn is_private(name: &str, value: &Value) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(['_', '-', '.']);
    // Free-form settings of a storage or a transport are JSON in a string, and may hold anything.
    let is_free_form = name.ends_with("config") && value.is_string();
    let is_token = name.ends_with("token") && value.is_string();
    is_free_form || is_token || words.any(|word| PRIVATE_WORDS.contains(&word))
}

fn is_address(value: &Value) -> bool {
    value.as_str().is_some_and(|text| {
        let has_port = text
            .rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok_and(|port| port >= 80));
        text.contains("://") || has_port || text.parse::<IpAddr>().is_ok()
    })
}
