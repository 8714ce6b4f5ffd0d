//! Compiles the scout's library, which the binary carries. Stable Cargo cannot depend on a `cdylib`.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

const SOURCES: &str = "../scout/src";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCES}");
    let library = PathBuf::from(env::var_os("OUT_DIR").ok_or("Cargo sets OUT_DIR")?).join("libscout.so");
    let mut rustc = Command::new(env::var_os("RUSTC").ok_or("Cargo sets RUSTC")?);
    rustc.args(["--crate-name=foreread_scout", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args([
        "-Copt-level=2",
        "-Clto",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "-Ctarget-feature=-crt-static",
    ]);
    // A symbol that is bound at its first use would be bound inside a signal handler.
    rustc.arg("-Crelro-level=full");
    rustc.arg("--target").arg(env::var("TARGET")?);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.arg(format!("{SOURCES}/lib.rs")).arg("-o").arg(library).status()?;
    if !status.success() {
        return Err(format!("rustc could not compile the scout's library: {status}").into());
    }
    Ok(())
}
