//! Generates the shim's gRPC messages and service, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["shim.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(descriptors)?)
}
