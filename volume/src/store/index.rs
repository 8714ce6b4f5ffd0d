//! `state.sqlite`: which copies the cache holds, and what the predictor has learned.
//!
//! One thread writes it, in batches. Nothing depends on a row being there or being true: a copy is checked
//! before use, and a file with no row is swept away. So a damaged database is simply begun again.

use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use foreread_predictor::Learned;
use rusqlite::{Connection, ErrorCode, params};
use serde::{Deserialize, Serialize};

use super::chunk_range;
use crate::counters::Counters;
use crate::version::Version;

/// Of this schema.
const FORMAT: i64 = 2;
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS copies (
        key INTEGER PRIMARY KEY, path BLOB NOT NULL, size INTEGER NOT NULL, mtime INTEGER NOT NULL,
        ctime INTEGER NOT NULL, ino INTEGER NOT NULL, pinned INTEGER NOT NULL, checksums BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS learned (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS source (identity BLOB NOT NULL);";
/// The log is kept short, since it counts towards the cache's size.
const SETTINGS: &str = "
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
    PRAGMA wal_autocheckpoint = 32; PRAGMA journal_size_limit = 131072;";
const MAX_QUEUED: usize = 1 << 15;
/// A crash forgets the copies of this long.
const BATCH_TIME: Duration = Duration::from_millis(200);
/// A cache disk that hangs must not hold up an unmount.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

pub struct Row {
    pub key: u64,
    pub path: Vec<u8>,
    pub version: Version,
    pub pinned: bool,
    pub checksums: Vec<Checksum>,
}

/// The XXH3 of a range. A row holds the postcard encoding of a list of them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Checksum {
    pub start: u64,
    pub end: u64,
    #[serde(with = "postcard::fixint::le")]
    pub sum: u64,
}

enum Change {
    Put(Box<Row>),
    Delete(u64),
    /// A directory's old and new path, each with a slash at its end, and whether the two were exchanged.
    Rename(Box<[Vec<u8>; 2]>, bool),
    Learn(Box<Learned>),
    /// Another source has been mounted, with this identity.
    Source(Box<[u8]>),
    Flush(SyncSender<()>),
}

#[derive(Debug, thiserror::Error)]
#[error("the cache directory has format {0}, from a newer foreread: upgrade, or choose another --cache-dir")]
pub struct TooNew(i64);

pub struct Index(SyncSender<Change>);

/// The database, before its writer starts.
pub struct Database {
    path: PathBuf,
    identity: Box<[u8]>,
    connection: Option<Connection>,
    changes: Receiver<Change>,
}

/// Opens the database of the source with this identity.
fn connect(path: &Path, identity: &[u8]) -> rusqlite::Result<Result<Connection, TooNew>> {
    // SQLite gives its log the same mode.
    let _ = std::fs::OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    let mut connection = Connection::open(path)?;
    connection.execute_batch(SETTINGS)?;
    let format: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if format > FORMAT {
        return Ok(Err(TooNew(format)));
    }
    let transaction = connection.transaction()?;
    if format == 1 {
        migrate_from_format_1(&transaction)?;
    }
    transaction.execute_batch(SCHEMA)?;
    transaction.pragma_update(None, "user_version", FORMAT)?;
    claim_for_source(&transaction, identity)?;
    transaction.commit()?;
    Ok(Ok(connection))
}

/// Format 1 had eight bytes for each whole chunk, zero for one that was absent, and the last user to read the copy.
fn migrate_from_format_1(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch(&format!("ALTER TABLE copies RENAME TO old_copies; {SCHEMA}"))?;
    let mut old = connection.prepare("SELECT key, size, sums FROM old_copies")?;
    let mut put = connection.prepare(
        "INSERT INTO copies SELECT key, path, size, mtime, ctime, ino, pinned, ? FROM old_copies WHERE key = ?",
    )?;
    let mut rows = old.query([])?;
    while let Some(row) = rows.next()? {
        let (key, size, sums): (i64, i64, Vec<u8>) = (row.get(0)?, row.get(1)?, row.get(2)?);
        let checksum = |(index, sum): (usize, &[u8; 8])| {
            let Range { start, end } = chunk_range(size.cast_unsigned(), index as u64);
            Checksum { start, end, sum: u64::from_le_bytes(*sum) }
        };
        let checksums = sums.as_chunks().0.iter().enumerate().map(checksum);
        put.execute(params![encode(&checksums.filter(|stored| stored.sum != 0).collect::<Vec<_>>()), key])?;
    }
    drop(rows);
    connection.execute_batch("DROP TABLE old_copies")
}

fn encode(checksums: &[Checksum]) -> Vec<u8> {
    postcard::to_stdvec(checksums).unwrap_or_default()
}

/// A copy belongs to one source, so those of any other are forgotten.
fn claim_for_source(connection: &Connection, identity: &[u8]) -> rusqlite::Result<()> {
    if connection.execute("DELETE FROM source WHERE identity != ?", [identity])? > 0 {
        connection.execute_batch("DELETE FROM copies")?;
    }
    connection
        .execute("INSERT INTO source SELECT ? WHERE NOT EXISTS (SELECT * FROM source)", [identity])
        .map(drop)
}

fn is_damage(error: &rusqlite::Error) -> bool {
    use ErrorCode::{DatabaseCorrupt, NotADatabase, Unknown};
    error.sqlite_error_code().is_none_or(|code| matches!(code, DatabaseCorrupt | NotADatabase | Unknown))
}

impl Index {
    pub fn open(dir: &Path, identity: &[u8]) -> Result<(Index, Database), TooNew> {
        let (sender, changes) = sync_channel(MAX_QUEUED);
        let mut database =
            Database { path: dir.join("state.sqlite"), identity: identity.into(), connection: None, changes };
        match connect(&database.path, identity) {
            Ok(connection) => database.connection = Some(connection?),
            Err(error) => database.recover(&error),
        }
        Ok((Index(sender), database))
    }

    /// With the queue full, the copy is only unknown to the next run.
    pub fn put(&self, row: Row) {
        let _ = self.0.try_send(Change::Put(Box::new(row)));
    }

    /// As `put`, but it waits for room.
    pub fn put_surely(&self, row: Row) {
        let _ = self.0.send(Change::Put(Box::new(row)));
    }

    pub fn delete(&self, key: u64) {
        let _ = self.0.try_send(Change::Delete(key));
    }

    pub fn rename_dir(&self, from: &[u8], to: &[u8], exchanges: bool) {
        let _ = self
            .0
            .try_send(Change::Rename(Box::new([from, to].map(|path| [path, b"/"].concat())), exchanges));
    }

    pub fn change_source(&self, identity: &[u8]) {
        let _ = self.0.send(Change::Source(identity.into()));
    }

    pub fn learn(&self, learned: Learned) {
        let _ = self.0.try_send(Change::Learn(Box::new(learned)));
    }

    pub fn flush(&self) {
        let (done, wait) = sync_channel(1);
        if self.0.try_send(Change::Flush(done)).is_ok() {
            let _ = wait.recv_timeout(FLUSH_PATIENCE);
        }
    }
}

impl Database {
    fn recover(&mut self, error: &rusqlite::Error) {
        tracing::warn!("cannot use the cache's index: {error}; this costs only cached files");
        if is_damage(error) {
            self.connection = None;
            for suffix in ["sqlite", "sqlite-wal", "sqlite-shm"] {
                let _ = std::fs::remove_file(self.path.with_extension(suffix));
            }
            self.connection = connect(&self.path, &self.identity).ok().and_then(Result::ok);
        }
    }

    /// Tells `found` each copy, the oldest first, and returns what was learned.
    pub fn load(&mut self, mut found: impl FnMut(Row)) -> Vec<Learned> {
        let Some(connection) = &self.connection else { return Vec::new() };
        let mut load = || -> rusqlite::Result<Vec<Learned>> {
            let mut copies = connection.prepare(
                "SELECT key, path, size, mtime, ctime, ino, pinned, checksums FROM copies ORDER BY key",
            )?;
            let mut rows = copies.query([])?;
            while let Some(row) = rows.next()? {
                let unsigned = |column| row.get::<_, i64>(column).map(i64::cast_unsigned);
                let version =
                    Version { size: unsigned(2)?, mtime: row.get(3)?, ctime: row.get(4)?, ino: unsigned(5)? };
                let checksums = postcard::from_bytes(row.get_ref(7)?.as_blob()?).unwrap_or_default();
                found(Row { key: unsigned(0)?, path: row.get(1)?, version, pinned: row.get(6)?, checksums });
            }
            let mut learned = connection.prepare("SELECT key, value FROM learned ORDER BY rowid")?;
            learned.query_map([], |row| Ok(Learned { key: row.get(0)?, value: row.get(1)? }))?.collect()
        };
        load().inspect_err(|error| self.recover(error)).unwrap_or_default()
    }

    /// Writes changes until the index is dropped. What was learned is kept up to `learned_bytes`.
    pub fn write_changes(mut self, learned_bytes: u64, counters: Arc<Counters>) {
        let mut was_failing = false;
        while let Ok(first) = self.changes.recv() {
            if !matches!(first, Change::Flush(_)) {
                std::thread::sleep(BATCH_TIME);
            }
            let batch: Vec<Change> =
                [first].into_iter().chain(self.changes.try_iter().take(MAX_QUEUED)).collect();
            if self.connection.is_none() || !self.path.exists() {
                self.connection = None;
                self.connection = connect(&self.path, &self.identity).ok().and_then(Result::ok);
            }
            let written =
                self.connection.as_mut().map_or(Ok(()), |db| write_batch(db, &batch, learned_bytes));
            if let Err(error) = &written {
                counters.cache_faults.add(1);
                if !was_failing || is_damage(error) {
                    self.recover(error);
                }
            }
            was_failing = written.is_err();
            for change in &batch {
                match (change, &self.connection) {
                    (Change::Flush(done), Some(connection)) => {
                        let _ = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
                        let _ = done.send(());
                    }
                    (Change::Source(identity), _) => self.identity = identity.clone(),
                    _ => {}
                }
            }
        }
    }
}

fn write_batch(connection: &mut Connection, batch: &[Change], learned_bytes: u64) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    let mut put = transaction.prepare("REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
    let mut delete = transaction.prepare("DELETE FROM copies WHERE key = ?")?;
    for change in batch {
        match change {
            Change::Put(row) => {
                let Row { key, path, version: Version { size, mtime, ctime, ino }, pinned, checksums } =
                    &**row;
                let [key, size, ino] = [*key, *size, *ino].map(u64::cast_signed);
                put.execute(params![key, path, size, mtime, ctime, ino, pinned, encode(checksums)])?;
            }
            Change::Delete(key) => _ = delete.execute([key.cast_signed()])?,
            Change::Rename(paths, exchanges) => {
                let rename = "UPDATE copies SET path = CAST(iif(substr(path, 1, length(?1)) = ?1,
                    ?2 || substr(path, length(?1) + 1), ?1 || substr(path, length(?2) + 1)) AS BLOB)
                    WHERE substr(path, 1, length(?1)) = ?1 OR (?3 AND substr(path, 1, length(?2)) = ?2)";
                transaction.execute(rename, params![paths[0], paths[1], exchanges])?;
            }
            Change::Learn(learned) if learned.value.len() as u64 <= learned_bytes => {
                transaction
                    .execute("REPLACE INTO learned VALUES (?, ?)", params![learned.key, learned.value])?;
                let oldest_beyond_room =
                    "DELETE FROM learned WHERE rowid IN (SELECT id FROM (SELECT rowid AS id,
                    sum(length(key) + length(value)) OVER (ORDER BY rowid DESC) AS total FROM learned)
                    WHERE total > ?)";
                transaction.execute(oldest_beyond_room, [learned_bytes.cast_signed()])?;
            }
            Change::Source(identity) => claim_for_source(&transaction, identity)?,
            Change::Learn(_) | Change::Flush(_) => {}
        }
    }
    drop((put, delete));
    transaction.commit()
}
