//! Records inside large files, end to end. The tests count requests and bytes, never time.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use foreread_tests::{Behaviour, KIB, Mount, Random, Site, bytes, eventually, foreread, succeed};

const RECORD: usize = 40 * KIB;
const RECORDS: usize = 800;

fn site() -> (Site, Vec<u8>) {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(5), ..Behaviour::default() });
    let content = bytes(1, RECORDS * RECORD);
    site.put("train.bin", &content);
    site.rest();
    (site, content)
}

fn shuffled(seed: u64) -> Vec<usize> {
    let mut order: Vec<_> = (0..RECORDS).collect();
    Random(seed).shuffle(&mut order);
    order
}

fn read(file: &File, content: &[u8], record: usize) {
    let mut got = vec![0; RECORD];
    file.read_exact_at(&mut got, (record * RECORD) as u64).unwrap();
    assert!(got == content[record * RECORD..][..RECORD], "record {record}");
}

fn await_plan(mount: &Mount) {
    eventually("the plan rests", || mount.status()["plan"]["fetches_in_flight"] == 0);
}

fn hinted_epoch(site: &Site, mount: &Mount, content: &[u8], seed: u64) {
    let order = shuffled(seed);
    let list: String =
        order.iter().map(|record| format!("train.bin,{},{RECORD}\n", record * RECORD)).collect();
    fs::write(site.scratch("ranges.csv"), list).unwrap();
    succeed(foreread().arg("hint").arg(&site.mountpoint).arg("--ranges").arg(site.scratch("ranges.csv")));
    let file = File::open(mount.path("train.bin")).unwrap();
    for batch in order.chunks(100) {
        await_plan(mount);
        batch.iter().for_each(|&record| read(&file, content, record));
    }
    await_plan(mount);
}

#[test]
fn hinted_ranges_are_fetched_ahead_and_a_part_of_their_file_stays_on_disk() {
    let (site, content) = site();
    let mount = site.mount(&["--cache-size", "22MiB", "--memory", "16MiB"]);
    hinted_epoch(&site, &mount, &content, 1);
    let status = mount.status();
    let [records, hits] = ["records", "record_hits"].map(|name| status["plan"][name].as_u64().unwrap());
    assert!(records > 700 && hits * 10 >= records * 9, "{status}");
    assert_eq!(status["streams"][0]["reads_records"], true);

    let before = site.nas().counters().bytes_read;
    hinted_epoch(&site, &mount, &content, 2);
    let fetched = site.nas().counters().bytes_read - before;
    assert!(fetched as usize <= content.len() / 2, "{fetched}");
}

#[test]
fn the_source_reads_nothing_ahead_of_a_hinted_range_at_the_start_of_a_file() {
    const FILES: usize = 8;
    let site = Site::slow(Behaviour::default());
    let names: Vec<_> = (0..FILES).map(|number| format!("{number}.mp4")).collect();
    names.iter().for_each(|name| site.put(name, &bytes(1, 200 * RECORD)));
    site.rest();
    let mount = site.mount(&["--cache-size", "1MiB", "--memory", "16MiB"]);
    let list: String = names.iter().map(|name| format!("{name},0,{RECORD}\n")).collect();
    fs::write(site.scratch("ranges.csv"), list).unwrap();
    succeed(foreread().arg("hint").arg(&site.mountpoint).arg("--ranges").arg(site.scratch("ranges.csv")));
    eventually("the ranges arrive", || mount.total("source_bytes_read") as usize == FILES * RECORD);
    assert_eq!(site.nas().counters().bytes_read as usize, FILES * RECORD);
}

#[test]
fn a_file_that_is_opened_for_each_record_is_fetched_whole_if_it_fits() {
    let (site, content) = site();
    let mount = site.mount(&["--cache-size", "64MiB"]);
    let order = shuffled(1);
    let read_all = |records: &[usize]| {
        for &record in records {
            read(&File::open(mount.path("train.bin")).unwrap(), &content, record);
        }
    };
    read_all(&order[..100]);
    await_plan(&mount);
    let before = site.nas().counters().bytes_read;
    read_all(&order[100..300]);
    assert_eq!(site.nas().counters().bytes_read, before);
}
