//! `foreread demo` runs, and leaves nothing behind.

use std::process::Stdio;

use foreread_tests::{eventually, foreread, is_mounted, names, succeed};
use rustix::process::{Pid, Signal, kill_process};

#[test]
fn the_demo_times_each_source_and_names_the_shuffle() {
    let scratch = tempfile::tempdir().unwrap();
    let printed = succeed(foreread().arg("demo").env("TMPDIR", scratch.path()));
    for expected in ["\nlocal disk ", "epoch 1 (cold)", "epoch 3", "times as fast"] {
        assert!(printed.contains(expected), "{expected:?} is missing from:\n{printed}");
    }
    assert!(printed.split_once("made of the opens").unwrap().1.contains("torch"), "{printed}");
    assert!(names(scratch.path()).is_empty());
}

#[test]
fn an_interrupted_demo_cleans_up() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().canonicalize().unwrap();
    let mut demo = foreread()
        .arg("demo")
        .env("TMPDIR", &root)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("the demo's NAS is mounted", || {
        names(&root).iter().any(|name| is_mounted(&root.join(name).join("nas")))
    });
    kill_process(Pid::from_child(&demo), Signal::INT).unwrap();
    eventually("the demo ends", || demo.try_wait().unwrap().is_some());
    assert!(!demo.wait().unwrap().success());
    assert!(names(&root).is_empty());
}
