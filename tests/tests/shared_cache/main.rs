//! Mounts that share what they fetch through a real Valkey.

mod faults;
mod room;
mod secrets;
mod sharing;
mod sources;

use std::path::PathBuf;
use std::time::Duration;

use foreread_tests::{Behaviour, KIB, Mount, Site, Valkey, eventually};

/// For the tests that are not about keys. A key that a test gives wins over it.
const NO_KEY: &str = "--shared-cache-no-key";
const FILES: usize = 40;
const SIZE: usize = 20 * KIB;

fn site_with_dataset() -> (Site, Vec<PathBuf>) {
    let site = Site::slow(Behaviour::default());
    let files = site.dataset("train", FILES, SIZE);
    site.outwait(Duration::ZERO);
    (site, files)
}

fn await_state(mount: &Mount, state: &str) {
    eventually(&format!("the shared cache is {state}"), || mount.status()["shared_cache"]["state"] == state);
}

/// Waits for the connection, which a busy machine may be slow to make.
fn join<'a>(site: &'a Site, url: &str, flags: &[&str]) -> Mount<'a> {
    let mount = site.mount(&[&[NO_KEY, "--shared-cache", url], flags].concat());
    eventually("the shared cache is in use", || {
        matches!(mount.status()["shared_cache"]["state"].as_str(), Some("up" | "full"))
    });
    mount
}

fn count(mount: &Mount, name: &str) -> u64 {
    mount.status()["shared_cache"][name].as_u64().unwrap()
}

/// Runs `work` on a new node with a cold cache, and returns the bytes that it read from the NAS.
fn on_new_node(site: &Site, url: &str, flags: &[&str], work: impl FnOnce(&Mount)) -> usize {
    let (node, before) = (site.neighbour(), site.nas().counters().bytes_read);
    let mount = join(&node, url, flags);
    work(&mount);
    let asked = mount.total("source_bytes_read");
    mount.unmount();
    let served = site.nas().counters().bytes_read - before;
    // slowfs drops a file's pages at each open, so the kernel repeats a read that a prefetch's open overlaps.
    let has_repeats = served > asked && served <= asked + asked / 10;
    (if has_repeats { asked } else { served }) as usize
}

/// A Valkey that holds the dataset of [`site_with_dataset`].
fn filled(site: &Site, files: &[PathBuf], flags: &[&str]) -> Valkey {
    let valkey = Valkey::start(&[]);
    on_new_node(site, &valkey.url(), flags, |mount| mount.check_dataset(files, SIZE));
    valkey.await_keys(FILES);
    valkey
}
