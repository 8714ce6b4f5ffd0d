//! Generates the services with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=api");
    let descriptors = protox::compile(["csi.proto", "registration.proto"], ["api"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
