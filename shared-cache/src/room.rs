//! Decides whether Valkey has room for an entry, and makes room from entries that nobody reads any longer.
//!
//! Valkey is never left to evict. It would pick other programs' keys too, and of a shuffled dataset just the files
//! that are needed soonest. So nodes stop short of `maxmemory`, and what came first stays.
//!
//! Nodes do not know of each other's writes. Each therefore stores only its share of the headroom before it looks
//! at Valkey's memory again, so that all of them together cannot cross the limit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use redis::{RedisResult, cmd};
use tokio::task::JoinSet;

use super::capacity::{Capacity, Limit};
use super::connection::{Connection, is_unavailable};
use super::entry::{FAMILY, PREFIX};

/// How long a look at Valkey's memory holds, whether it found room or none.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After a sample that changed nothing. A thousand nodes may each take one.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
const SAMPLED_KEYS: usize = 32;
/// The rest of a node's share of the headroom is for its bytes in flight.
const SHARE_PER_GRANT: u64 = 4;
/// An entry is abandoned once nobody has read it for two epochs, and for at least this long.
const MIN_IDLE_TIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Room {
    /// Held across questions to Valkey, so that one offer asks for all that wait.
    grant: tokio::sync::Mutex<Grant>,
    full: parking_lot::Mutex<Deadline>,
    epoch_seconds: AtomicU64,
}

#[derive(Default)]
struct Grant {
    bytes: u64,
    expiry: Deadline,
    next_sample: Deadline,
}

/// The default has passed.
#[derive(Default)]
struct Deadline(Option<Instant>);

impl Deadline {
    fn after(time: Duration) -> Deadline {
        Deadline(Some(Instant::now() + time))
    }

    fn has_passed(&self) -> bool {
        self.0.is_none_or(|deadline| deadline <= Instant::now())
    }
}

impl Room {
    pub fn set_epoch_time(&self, time: Duration) {
        self.epoch_seconds.store(time.as_secs(), Relaxed);
    }

    /// Whether an offer has just found no room, so that another is not worth preparing.
    pub fn was_just_full(&self) -> bool {
        !self.full.lock().has_passed()
    }

    /// Whether `cost` bytes may be stored now.
    pub async fn take(&self, connection: &Connection, cost: u64) -> RedisResult<bool> {
        let mut grant = self.grant.lock().await;
        if grant.bytes < cost || grant.expiry.has_passed() {
            if self.was_just_full() {
                return Ok(false);
            }
            grant.bytes = self.find(connection, cost, &mut grant.next_sample).await?;
            grant.expiry = Deadline::after(LOOK_INTERVAL);
        }
        if grant.bytes < cost {
            *self.full.lock() = Deadline::after(LOOK_INTERVAL);
            return Ok(false);
        }
        grant.bytes -= cost;
        Ok(true)
    }

    /// The bytes that may be stored before the next look: at least `cost`, or none.
    async fn find(&self, connection: &Connection, cost: u64, next_sample: &mut Deadline) -> RedisResult<u64> {
        loop {
            let capacity = Capacity::read(connection).await?;
            if capacity.free_bytes >= cost {
                return Ok((capacity.headroom_share / SHARE_PER_GRANT).clamp(cost, capacity.free_bytes));
            }
            if !next_sample.has_passed() {
                return Ok(0);
            }
            let keys = sample_keys(connection).await?;
            if capacity.limit == Limit::Unknown {
                // With no figures to go by, Valkey may have to evict, which harms nobody if all keys are ours.
                if keys.iter().all(|key| key.starts_with(FAMILY.as_bytes())) {
                    return Ok(u64::MAX);
                }
            } else if self.remove_abandoned(connection, keys).await? {
                continue;
            }
            *next_sample = Deadline::after(SAMPLE_INTERVAL);
            return Ok(0);
        }
    }

    /// Whether it removed any.
    async fn remove_abandoned(&self, connection: &Connection, keys: Vec<Vec<u8>>) -> RedisResult<bool> {
        let idle_seconds = self.epoch_seconds.load(Relaxed).saturating_mul(2).max(MIN_IDLE_TIME.as_secs());
        let own = keys.into_iter().filter(|key| key.starts_with(PREFIX.as_bytes()));
        let removals = own.map(|key| remove_if_idle(connection.clone(), key, idle_seconds));
        Ok(side_by_side(removals).await?.contains(&true))
    }
}

async fn sample_keys(connection: &Connection) -> RedisResult<Vec<Vec<u8>>> {
    let random_key = |_| {
        let connection = connection.clone();
        async move { connection.ask::<Option<Vec<u8>>>(&cmd("RANDOMKEY")).await }
    };
    let keys = side_by_side((0..SAMPLED_KEYS).map(random_key)).await?;
    Ok(keys.into_iter().flatten().collect())
}

async fn remove_if_idle(connection: Connection, key: Vec<u8>, seconds: u64) -> RedisResult<bool> {
    let idle: Option<u64> = connection.ask(cmd("OBJECT").arg("IDLETIME").arg(&key)).await?;
    if idle.is_some_and(|idle| idle > seconds) {
        connection.ask(cmd("UNLINK").arg(&key)).await
    } else {
        Ok(false)
    }
}

/// The answers, in any order. A command that an ACL or an LFU policy keeps from us has none.
async fn side_by_side<T: Send + 'static>(
    questions: impl Iterator<Item = impl Future<Output = RedisResult<T>> + Send + 'static>,
) -> RedisResult<Vec<T>> {
    let answers = questions.collect::<JoinSet<_>>().join_all().await;
    answers.into_iter().filter(|answer| !answer.as_ref().is_err_and(is_unavailable)).collect()
}
