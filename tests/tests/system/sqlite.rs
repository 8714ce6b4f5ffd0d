//! Several processes share an SQLite database, which needs locks, sizes and contents all to be right.

use std::path::PathBuf;
use std::process::Command;

use foreread_tests::{Site, both_ways, succeed};
use rusqlite::Connection;

const ROWS_EACH: usize = 15;

/// One process for each path adds rows that hold the number of rows before them, so a lost update shows. A
/// read-only connection, opened before them all, must see every row at the end.
const JOB: &str = r#"
import multiprocessing, sqlite3, sys

def write(path, rows):
    database = sqlite3.connect(path, timeout=50, isolation_level=None)
    for _ in range(rows):
        database.execute("BEGIN IMMEDIATE")
        database.execute("INSERT INTO trials SELECT count(*), randomblob(3000) FROM trials")
        database.execute("COMMIT")
    database.close()

def watch(path, barrier):
    database = sqlite3.connect(f"file:{path}?mode=ro", uri=True, timeout=50)
    for _ in range(2):
        try:
            print(database.execute("SELECT count(*) FROM trials").fetchall()[0][0], flush=True)
        finally:
            barrier.wait(100)
        barrier.wait(100)

rows, paths = int(sys.argv[1]), sys.argv[2:]
processes = multiprocessing.get_context("fork")
barrier = processes.Barrier(2)
watcher = processes.Process(target=watch, args=(paths[0], barrier), daemon=True)
watcher.start()
barrier.wait(50)
writers = [processes.Process(target=write, args=(path, rows)) for path in paths]
for writer in writers:
    writer.start()
for writer in writers:
    writer.join()
for _ in range(3):
    barrier.wait(20)
sys.exit(any(writer.exitcode for writer in writers))
"#;

fn create(site: &Site, journal_mode: &str) {
    let schema = format!("PRAGMA journal_mode = {journal_mode}; CREATE TABLE trials (number, result)");
    Connection::open(site.behind("study.db")).unwrap().execute_batch(&schema).unwrap();
}

fn write_through(site: &Site, paths: &[PathBuf]) {
    let rows = paths.len() * ROWS_EACH;
    let watched = succeed(Command::new("python3").args(["-c", JOB, &ROWS_EACH.to_string()]).args(paths));
    assert_eq!(watched, format!("0\n{rows}\n"), "the rows that the reader saw, before and after");
    let database = Connection::open(site.behind("study.db")).unwrap();
    let answer = |query| database.query_row(query, [], |row| row.get::<_, String>(0)).unwrap();
    assert_eq!(answer("PRAGMA integrity_check"), "ok");
    assert_eq!(answer("SELECT count(DISTINCT number) || '' FROM trials"), rows.to_string());
}

#[test]
fn processes_on_one_mount_share_a_database() {
    for journal_mode in ["DELETE", "WAL"] {
        for site in both_ways(Site::local) {
            create(&site, journal_mode);
            let mount = site.mount_warm(&[]);
            write_through(&site, &vec![mount.path("study.db"); 4]);
        }
    }
}

#[test]
fn two_mounts_and_the_bare_source_share_a_database() {
    for site in both_ways(Site::remote) {
        create(&site, "DELETE");
        let neighbour = site.neighbour();
        let (here, there) = (site.mount_warm(&[]), neighbour.mount(&[]));
        write_through(&site, &[here.path("study.db"), there.path("study.db"), site.source.join("study.db")]);
    }
}
