//! Measures the engine's memory and time on a dataset of a given size, with a cache a tenth of it.
//!
//! `cargo run --release -p foreread-predictor --example scale -- 1281167`

use std::time::{Duration, Instant};

use foreread_predictor::order::Order;
use foreread_predictor::*;

const SIZE: u64 = 110_000;
const CLASS: u32 = 1000;
const WORKERS: u32 = 8;
const BATCH: u32 = 32;

fn status_kib(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    value.and_then(|kib| kib.parse().ok()).unwrap_or(0)
}

/// Returns the id of the first file. The rest follow in `ImageFolder` order.
fn list_dataset(engine: &mut Engine, files: u32) -> u32 {
    let classes = files.div_ceil(CLASS);
    let entry = |id, name: String, kind| ListedEntry { id: FileId(id), name: name.into_bytes().into(), kind };
    let mut list = |dir, entries| {
        let (dir, reader) = (FileId(dir), Reader { thread: 1, user: UserId(0) });
        engine.observe(Time::ZERO, &Event::Listing { dir, entries });
        engine.observe(Time::ZERO, &Event::Listed { dir, reader });
    };
    list(0, (0..classes).map(|class| entry(1 + class, format!("n{class:08}"), Kind::Dir)).collect());
    for class in 0..classes {
        let file = |i: u32| entry(1 + classes + i, format!("n{class:08}_{:05}.JPEG", i % CLASS), Kind::File);
        list(1 + class, (class * CLASS..files.min((class + 1) * CLASS)).map(file).collect());
    }
    1 + classes
}

fn carry_out(engine: &mut Engine, now: Time) {
    while let Some(action) = engine.next_action(now) {
        if let Action::Fetch { file, .. } = action {
            engine.observe(now, &Event::Size { file, bytes: SIZE });
            engine.place(now, file, SIZE);
        }
        engine.finished(now, action, Outcome::Done { bytes: SIZE, took: Duration::from_millis(15) });
    }
}

fn main() {
    let files: u32 = std::env::args().nth(1).and_then(|count| count.parse().ok()).unwrap_or(1_281_167);
    let (disk_bytes, memory_bytes) = (u64::from(files / 10) * disk_cost(SIZE), 256 << 20);
    let metadata_ttl = Some(Duration::from_secs(60));
    let mut engine =
        Engine::new(Settings { disk_bytes, memory_bytes, metadata_ttl, tuning: Tuning::default() });
    let before = status_kib("VmRSS:");
    let first = list_dataset(&mut engine, files);
    let (mut now, mut spent, mut longest) = (Time::ZERO, Duration::ZERO, Duration::ZERO);
    for epoch in 0..2 {
        for (position, index) in (0..).zip(Order::torch(epoch.into(), 0).indices(files)) {
            now += Duration::from_micros(200);
            let reader = Reader { thread: 2 + epoch * WORKERS + position / BATCH % WORKERS, user: UserId(0) };
            let (file, waited, start) = (FileId(first + index), Duration::ZERO, Instant::now());
            engine.observe(now, &Event::Open { file, reader, served: Served::Hit, waited });
            engine.observe(now, &Event::Close { file, reader, waited, bytes_read: None });
            carry_out(&mut engine, now);
            (spent, longest) = (spent + start.elapsed(), longest.max(start.elapsed()));
            if let Some(task) = engine.next_task(now) {
                engine.answer(now, task.run());
            }
        }
    }
    let for_each_file = |field| status_kib(field).saturating_sub(before) * 1024 / u64::from(files.max(1));
    engine.report(now).streams.iter().for_each(|stream| println!("{}", stream.sentence));
    println!("{} bytes a file, {} at the peak", for_each_file("VmRSS:"), for_each_file("VmHWM:"));
    println!("{:.1?} for an open and its fetch, {longest:.0?} at most", spent / (2 * files).max(1));
}
