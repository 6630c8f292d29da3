//! Command lines of vllm-router and SMG, and their protections, which kvgate must not ignore.

use crate::support::{failure_of, kvgate, output_of};

const CHECK: &str = "--check --worker-urls http://127.0.0.1:1";

#[tokio::test]
async fn a_variable_that_asks_for_a_protection_is_refused_by_name() {
    for name in [
        "API_KEY_VALIDATION_URLS",
        "CONTROL_PLANE_API_KEYS",
        "JWT_ISSUER",
        "JWT_AUDIENCE",
        "JWT_JWKS_URI",
        "KVGATE_API_KEY_VALIDATION_URLS",
        "KVGATE_TENANT_API_KEY",
        "KVGATE_TLS_CERT_PATH",
    ] {
        for service in ["serve", "picker"] {
            let mut command = kvgate(&format!("{service} {CHECK}"));
            command.env(name, "secret");
            let stderr = failure_of(command).await;
            assert!(stderr.contains(&format!("{name} is a setting of")), "{stderr}");
            assert!(!stderr.contains("secret"), "{stderr}");
        }
    }
    let mut command = kvgate(&format!("serve {CHECK}"));
    command.env("JWT_ISSUER", "").env("KVGATE_RATE_LIMIT_SERVICE_HOST", "192.0.2.1");
    output_of(command).await;
}

#[tokio::test]
async fn vllm_routers_env_file_is_read_as_it_would_read_it() {
    let folder = tempfile::tempdir().unwrap();
    let inner = folder.path().join("inner");
    std::fs::create_dir(&inner).unwrap();
    let command_with = |line: &str| {
        std::fs::write(folder.path().join(".env"), format!("OTHER=1\r\n{line}\r\n")).unwrap();
        let mut command = kvgate(&format!("serve {CHECK}"));
        command.current_dir(&inner);
        command
    };
    for line in ["API_KEY_VALIDATION_URLS=http://a", "export API_KEY_VALIDATION_URLS = 'http://a'"]
    {
        assert!(failure_of(command_with(line)).await.contains(".env is a setting of vllm-router"));
        let mut overridden = command_with(line);
        overridden.env("API_KEY_VALIDATION_URLS", "");
        output_of(overridden).await;
    }
    for line in ["# API_KEY_VALIDATION_URLS=http://a", "API_KEY_VALIDATION_URLS=\"\" # none"] {
        output_of(command_with(line)).await;
    }
}

#[tokio::test]
async fn smgs_api_key_does_not_leave_clients_unchecked() {
    for flags in ["--host 0.0.0.0", "--pd-disaggregation"] {
        let serve = format!("serve {CHECK} --api-key secret {flags}");
        assert!(failure_of(kvgate(&serve)).await.contains("give --client-key"));
        for cure in ["--client-key secret", "--allow-anonymous-clients"] {
            output_of(kvgate(&format!("{serve} {cure}"))).await;
        }
    }
    let stderr = failure_of(kvgate(&format!("serve {CHECK} --tenant-api-key a:b"))).await;
    assert!(stderr.contains("--tenant-api-key is a flag of SMG"), "{stderr}");
}

#[tokio::test]
async fn every_flag_that_is_lacking_is_named_and_the_line_without_them_works() {
    let flags = "--cache-threshold 0.5 --policy=sticky_least_loaded --mini-lb --api-key secret \
        --wholly-new a b --client-key=secret2 --client-key secret3 5/s secret4 --model-alias a=it's";
    let stderr = failure_of(kvgate(&format!("serve {CHECK} {flags}"))).await;
    let errors = stderr.lines().filter_map(|line| line.strip_prefix("error: ")?.split(' ').next());
    let named = ["--cache-threshold", "sticky_least_loaded", "--mini-lb", "--wholly-new"];
    assert_eq!(Vec::from_iter(errors), named);
    let line = stderr.trim_end().lines().last().unwrap().trim();
    assert_eq!(
        line,
        r#"kvgate serve --worker-urls http://127.0.0.1:1 --policy=consistent_hash --api-key "$API_KEY" --client-key="$CLIENT_KEY" --client-key "$CLIENT_KEY_2" 5/s "$CLIENT_KEY_3" --model-alias "a=it's""#
    );
    let mut shell = tokio::process::Command::new("sh");
    let line = line.replacen("kvgate", env!("CARGO_BIN_EXE_kvgate"), 1);
    shell.args([
        "-c",
        &format!("API_KEY=a CLIENT_KEY=b CLIENT_KEY_2=c CLIENT_KEY_3=d; {line} --check"),
    ]);
    assert_eq!(output_of(shell).await, "The settings are good.\n");
}

#[tokio::test]
async fn flags_that_require_each_other_are_not_blamed_for_another_flags_mistake() {
    let certificates = "--cluster-cert a --cluster-key b --cluster-ca c";
    let stderr = failure_of(kvgate(&format!("doctor {certificates} --wholly-new"))).await;
    assert_eq!(stderr.trim_end(), "error: --wholly-new is not a flag of kvgate doctor");
    let stderr = failure_of(kvgate("doctor --cluster-key b")).await;
    assert!(stderr.contains("required") && stderr.contains("--cluster-cert"), "{stderr}");
}

#[tokio::test]
async fn no_line_is_offered_that_would_fail_or_drop_a_protection() {
    for (flags, words) in [
        ("--api-key-validation-urls http://localhost", "it keeps callers out"),
        ("--client-kye secret", "did you mean --client-key?"),
        ("--kv-connector moriio", "invalid value 'moriio'"),
        ("--api-key secret --host 0.0.0.0", "give --client-key"),
    ] {
        let stderr = failure_of(kvgate(&format!("serve {CHECK} {flags} --log-dir logs"))).await;
        assert!(stderr.contains(words) && stderr.contains("--log-dir is a flag"), "{stderr}");
        assert!(!stderr.contains("would work") && !stderr.contains("secret"), "{stderr}");
    }
}
