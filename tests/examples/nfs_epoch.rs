//! Times one cold, shuffled epoch on the export's own disk, on NFS and through foreread. `bench/nfs` runs it.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use foreread_predictor::order::Order;
use foreread_tests::{KIB, Site, assert_same, bytes, names};

const FILES: usize = 2000;
const SIZE: usize = 16 * KIB;
const BATCH: usize = 8;
const WORKERS: usize = 2;
/// An emulated processor is slow, so the job asks for only 100 files a second.
const STEP: Duration = Duration::from_millis(80);
const A_TENTH: [&str; 4] = ["--cache-size", "3200KiB", "--memory", "2MiB"];

fn epoch(root: &Path, files: &[PathBuf]) -> f64 {
    assert_eq!(names(root.join("train")).len(), FILES);
    let (order, accelerator) = (&Order::torch(0, 0).indices(FILES as u32), &Mutex::new(()));
    let start = Instant::now();
    let work = move |worker| {
        for batch in order.chunks(BATCH).skip(worker).step_by(WORKERS) {
            for &i in batch {
                let path = root.join(&files[i as usize]);
                assert_same(&fs::read(&path).unwrap(), &bytes(i.into(), SIZE), &path);
            }
            let _busy = accelerator.lock();
            thread::sleep(STEP);
        }
    };
    thread::scope(|scope| (0..WORKERS).for_each(|worker| drop(scope.spawn(move || work(worker)))));
    start.elapsed().as_secs_f64()
}

fn main() {
    // A dataset each, so that the client's page cache is cold for both.
    let [bare, cached] = [(); 2].map(|()| Site::remote());
    let [files, _] = [&bare, &cached].map(|site| site.dataset("train", FILES, SIZE));
    println!("local disk {:6.1} s", epoch(&bare.backing, &files));
    println!("bare NFS   {:6.1} s", epoch(&bare.source, &files));
    let mount = cached.mount(&A_TENTH);
    println!("foreread   {:6.1} s", epoch(&cached.mountpoint, &files));
    println!("{}", mount.status()["streams"][0]["sentence"]);
}
