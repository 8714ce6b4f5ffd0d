//! Reads and writes the entries of one chunk, and counts what goes wrong.

use std::sync::Arc;
use std::time::Duration;

use foreread_proto::valkey_sizing;
use redis::{Cmd, FromRedisValue, RedisError, cmd};
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use super::connection::{Connection, PATIENCE};
use super::counters::SharedCounters;
use super::entry::{Entry, OVERHEAD, Parts, Sealed};
use super::in_flight::{Direction, InFlight};
use super::monitor::Monitor;
use super::room::Room;

/// It lets a `volatile-` policy evict entries, and clears a Valkey that no mount uses any longer.
const EXPIRY: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct Store {
    pub monitor: Monitor,
    pub room: Room,
    pub in_flight: InFlight,
    pub counters: Arc<SharedCounters>,
}

impl Store {
    pub fn new(address: String, counters: Arc<SharedCounters>) -> Store {
        Store {
            monitor: Monitor::new(address),
            room: Room::default(),
            in_flight: InFlight::default(),
            counters,
        }
    }

    pub async fn read(&self, (first, rest): &Parts<Entry>) -> Option<Vec<u8>> {
        let Some(rest) = rest else { return self.read_entry(first).await };
        let (bytes, rest) = tokio::join!(self.read_entry(first), self.read_entry(rest));
        let (mut bytes, rest) = (bytes?, rest?);
        bytes.reserve_exact(rest.len());
        bytes.extend(rest);
        Some(bytes)
    }

    async fn read_entry(&self, entry: &Entry) -> Option<Vec<u8>> {
        let len = entry.len + OVERHEAD;
        // Unlike GET, this bounds the answer. A value that is too long shows by one byte more.
        let value: Vec<u8> =
            self.ask(Direction::Read, len, cmd("GETRANGE").arg(&entry.name).arg(0).arg(len)).await?;
        if value.is_empty() {
            return None;
        }
        let bytes = entry.open(value);
        if bytes.is_none() {
            self.counters.rejected.add(1);
            // A full Valkey would get no offer to replace it.
            self.ask::<()>(Direction::Write, 0, cmd("UNLINK").arg(&entry.name)).await;
        }
        bytes
    }

    /// Stores a chunk of `len` bytes, if Valkey has room.
    pub async fn write(&self, values: Parts<Sealed>, len: u64) {
        // Room is taken last, as other nodes cannot see it until the chunk has arrived.
        let Some((connection, _in_flight)) = self.admit(Direction::Write, len as usize).await else {
            return self.counters.dropped.add(1);
        };
        let written = match self.room.take(&connection, valkey_sizing::cost(len)).await {
            Ok(false) => return,
            Ok(true) => set_all(&connection, values).await,
            Err(error) => Err(error),
        };
        match written {
            Ok(()) => {
                self.counters.bytes_written.add(len);
                self.monitor.note_write_accepted();
            }
            // A Valkey that does not tell how full it is shows it this way.
            Err(error) if error.code() == Some("OOM") => self.counters.dropped.add(1),
            Err(error) => {
                self.counters.dropped.add(1);
                if let Some(code) = error.code() {
                    self.monitor.note_write_refused(code);
                }
                self.note_failure(&error);
            }
        }
    }

    /// `None` if Valkey is down, or is too far behind.
    async fn admit(&self, direction: Direction, bytes: usize) -> Option<(Connection, SemaphorePermit<'_>)> {
        let in_flight = timeout(PATIENCE, self.in_flight.admit(direction, bytes)).await.ok()??;
        Some((self.monitor.connection().await?, in_flight))
    }

    async fn ask<T: FromRedisValue>(&self, direction: Direction, bytes: usize, command: &Cmd) -> Option<T> {
        let (connection, _in_flight) = self.admit(direction, bytes).await?;
        connection.ask(command).await.inspect_err(|error| self.note_failure(error)).ok()
    }

    fn note_failure(&self, error: &RedisError) {
        self.counters.errors.add(1);
        self.monitor.note_failure(error);
    }
}

async fn set_all(connection: &Connection, (first, rest): Parts<Sealed>) -> Result<(), RedisError> {
    let set = async |Sealed { name, value }| {
        let mut command = cmd("SET");
        command.arg(name).arg(value).arg("EX").arg(EXPIRY.as_secs());
        connection.ask::<()>(&command).await
    };
    match rest {
        None => set(first).await,
        Some(rest) => tokio::try_join!(set(first), set(rest)).map(drop),
    }
}
