//! Generates Envoy's gRPC messages and services, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["ext_proc.proto", "health.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(descriptors)?)
}
