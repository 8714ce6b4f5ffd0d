//! The totals of a whole run, from readers whose waits are known exactly.

use std::time::Duration;

use foreread_predictor::{Event, Extent, FileId, Meter, Reader, Served, Usage, UserId};

use crate::mount::{Mount, SIZE};

const FETCH: Duration = Duration::from_millis(10);

/// Each crew of threads reads 100 new files side by side, after the crew before it. A file takes `FETCH` to
/// arrive if `served` is a miss, and then `work` to use.
fn usage_of(crews: &[&[u32]], served: impl Fn(u32) -> Served, work: Duration) -> Usage {
    let mut mount = Mount::new(10, 10).without_searches();
    for (crew, threads) in crews.iter().enumerate() {
        for step in 0..100 {
            let served = served(step);
            let waited = if served == Served::Miss { FETCH } else { Duration::ZERO };
            let mut closes = Vec::new();
            for &thread in *threads {
                let file = mount.create(&format!("{crew}-{thread}-{step}.jpg"));
                let reader = Reader { thread, user: UserId(0) };
                mount.look_up(file);
                mount.engine.observe(mount.now, &Event::Size { file, bytes: SIZE });
                mount
                    .engine
                    .observe(mount.now, &Event::Open { file, reader, served, waited: Duration::ZERO });
                closes.push(Event::Close { file, reader, waited, bytes_read: None });
            }
            mount.now += waited;
            closes.iter().for_each(|close| mount.engine.observe(mount.now, close));
            mount.now += work;
        }
    }
    mount.engine.usage()
}

#[track_caller]
fn assert_about(time: Duration, seconds: f64) {
    assert!((time.as_secs_f64() - seconds).abs() < 0.02, "{time:?} is not {seconds} s");
}

#[test]
fn waits_side_by_side_count_once_and_one_after_another_add_up() {
    assert_about(usage_of(&[&[1, 2, 3, 4]], |_| Served::Miss, FETCH).read_delay, 1.0);
    assert_about(usage_of(&[&[1, 2], &[3, 4]], |_| Served::Miss, FETCH).read_delay, 2.0);
}

#[test]
fn a_run_longer_than_one_period_loses_no_waits() {
    assert_about(usage_of(&[&[1, 2]], |_| Served::Miss, Duration::from_secs(2)).read_delay, 1.0);
}

#[test]
fn each_file_counts_once_and_those_that_cost_most_are_kept() {
    let usage = usage_of(&[&[1, 2, 3, 4, 5, 6, 7, 8]], |_| Served::Miss, FETCH);
    assert_eq!((usage.distinct_files, usage.distinct_bytes), (800, 800 * SIZE));
    assert_eq!((usage.bytes_read, usage.bytes_passed_through), (0, 800 * SIZE));

    let (mut meter, reader) = (Meter::default(), Reader { thread: 1, user: UserId(0) });
    for step in 0..3000 {
        let (file, waited) =
            if step % 1000 == 1 { (FileId(1), 50 * FETCH) } else { (FileId(step + 2), FETCH) };
        meter.observe(
            step * FETCH,
            &Event::Close { file, reader, waited, bytes_read: Some(7) },
            Some(10),
            None,
        );
    }
    let usage = meter.usage(Vec::new());
    assert_eq!(
        (usage.slowest[0], usage.bytes_read, usage.distinct_bytes),
        ((FileId(1), 150 * FETCH), 21_000, 29_980)
    );
}

#[test]
fn waits_in_a_file_that_stays_open_count_at_once_and_only_once() {
    let (mut meter, file, reader) = (Meter::default(), FileId(1), Reader { thread: 1, user: UserId(0) });
    // Four workers wait side by side, through their parent's handle.
    for miss in 0..400 {
        let extent = Extent { file, offset: miss << 20, len: 4096 };
        let now = (1 + miss as u32 / 4) * 2 * FETCH;
        meter.observe(now, &Event::Missed { extent, reader, waited: FETCH }, None, None);
    }
    let while_open = meter.usage(Vec::new());
    assert_about(while_open.read_delay, 1.0);
    assert_eq!(while_open.slowest, [(file, 400 * FETCH)]);

    let close = Event::Close { file, reader, waited: 401 * FETCH, bytes_read: Some(400 * 4096) };
    meter.observe(200 * FETCH, &close, Some(400 << 20), None);
    assert_eq!(meter.usage(Vec::new()).stalled, 401 * FETCH);
}
