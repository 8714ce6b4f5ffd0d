//! Finds or builds the `foreread` binary, and runs commands with a time limit.

use std::env;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{LazyLock, Once};

use crate::wait::{PATIENCE, within};

/// `$FOREREAD`, or else the workspace's binary, brought up to date in this test's profile.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("FOREREAD") {
        Some(path) => Path::new(&path).canonicalize().expect("$FOREREAD names no file"),
        None => build(),
    });
    &BINARY
}

fn build() -> PathBuf {
    let test = env::current_exe().unwrap();
    let directory = test.parent().unwrap();
    let profile = if directory.ends_with("deps") { directory.parent().unwrap() } else { directory };
    let mut cargo = Command::new(env!("CARGO"));
    // With `--workspace`, dependencies keep the features that `cargo test --workspace` built them with.
    cargo.args(["build", "--quiet", "--workspace", "--bin", "foreread"]);
    cargo.args(profile.ends_with("release").then_some("--release"));
    cargo.arg("--target-dir").arg(profile.parent().unwrap()).current_dir(env!("CARGO_MANIFEST_DIR"));
    assert!(cargo.status().unwrap().success(), "cannot build foreread; set $FOREREAD to use another binary");
    profile.join("foreread")
}

/// `nohup` and a shell's `&` start the tests with signals ignored, and every child would inherit that.
/// A handler that does nothing has the same effect here, and ends at `exec`.
fn let_children_hear_signals() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
            // SAFETY: a handler that does nothing is safe at any moment.
            let before = unsafe { libc::signal(signal, do_nothing as *const () as libc::sighandler_t) };
            if before != libc::SIG_IGN {
                // SAFETY: this puts back what was there.
                unsafe { libc::signal(signal, before) };
            }
        }
    });
}

/// A command for the binary, with no input and none of the developer's own settings.
pub fn foreread() -> Command {
    let_children_hear_signals();
    let mut command = Command::new(binary());
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FOREREAD_")) {
        command.env_remove(name);
    }
    if env::var_os("TEST_OLD_KERNEL").is_some() {
        crate::fail_newer_calls(&mut command, libc::ENOSYS);
    }
    command.stdin(Stdio::null());
    command
}

/// Like [`Command::output`], but it kills a command that takes too long, and does not wait for a daemon
/// that inherited the output.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    if !within(2 * PATIENCE, || child.try_wait().unwrap().is_some()) {
        let _ = child.kill();
        panic!("{command:?} did not end: {}", String::from_utf8_lossy(&contents(&stderr)));
    }
    Output { status: child.wait().unwrap(), stdout: contents(&stdout), stderr: contents(&stderr) }
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = run(command);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} ended with {}: {complaint}", output.status);
    String::from_utf8(output.stdout).expect("the output is not UTF-8")
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}
