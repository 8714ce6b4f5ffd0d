//! Knows whether Valkey is worth asking, and how much room it has. It connects, and notices Valkey's return.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreread_proto::text::printable;
use parking_lot::Mutex;
use redis::{ErrorKind, RedisError, RedisResult, cmd};
use tokio::sync::{Notify, watch};

use super::capacity::Capacity;
use super::connection::Connection;
use super::in_flight::InFlight;
use super::settings::Settings;

/// Between two looks at a Valkey that is in use, or down. An idle mount does not look at a healthy one.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A sample takes 32 commands, and a thousand nodes may each take one.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
/// A Valkey that takes longer than this for each of several trivial commands would only hold readers up.
const SLOW: Duration = Duration::from_millis(100);
const PROBES: usize = 5;
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(600);
/// An entry is abandoned once nobody has read it for two epochs, and for at least this long.
const MIN_IDLE_TIME: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub enum State {
    Connecting,
    Up(Connection, Capacity),
    /// With the cause and its remedy.
    Down(String),
}

pub struct Monitor {
    address: String,
    state: watch::Sender<State>,
    check_wanted: Notify,
    /// What may be offered until the next check.
    room: AtomicU64,
    epoch_seconds: AtomicU64,
    refusal_logged: Mutex<Option<Instant>>,
}

impl Monitor {
    pub fn new(address: String) -> Monitor {
        Monitor {
            address,
            state: watch::Sender::new(State::Connecting),
            check_wanted: Notify::new(),
            room: 0.into(),
            epoch_seconds: 0.into(),
            refusal_logged: Mutex::default(),
        }
    }

    pub fn state(&self) -> State {
        self.check_wanted.notify_one();
        self.state.borrow().clone()
    }

    /// `None` while Valkey is down. It waits only for the mount's first attempt.
    pub async fn connection(&self) -> Option<Connection> {
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, State::Connecting)).await;
        if let State::Up(connection, _) = self.state() { Some(connection) } else { None }
    }

    pub fn take_room(&self, bytes: u64) -> bool {
        self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(bytes)).is_ok()
    }

    pub fn set_epoch_time(&self, time: Duration) {
        self.epoch_seconds.store(time.as_secs(), Relaxed);
    }

    /// An error that Valkey itself gave may concern one key alone, so the next check decides about those.
    pub fn note_failure(&self, error: &RedisError) {
        match error.code() {
            None => self.enter(self.down(error)),
            Some(_) => self.log_refusal(error),
        }
        self.check_wanted.notify_one();
    }

    fn log_refusal(&self, error: &RedisError) {
        let mut logged = self.refusal_logged.lock();
        if logged.is_none_or(|at| at.elapsed() > REFUSAL_LOG_INTERVAL) {
            *logged = Some(Instant::now());
            let cause = printable(error.to_string().as_bytes());
            tracing::warn!(
                "the shared cache at {} refused a command: {cause}; check its ACL, and that it is a primary",
                self.address
            );
        }
    }

    fn down(&self, error: &RedisError) -> State {
        let is_login = error.kind() == ErrorKind::AuthenticationFailed
            || matches!(error.code(), Some("NOAUTH" | "NOPERM"));
        let remedy = if is_login {
            "check the user and password in --shared-cache"
        } else {
            "check that Valkey runs there"
        };
        // A server may quote a command that it does not know, and so the password.
        let cause = error.code().map_or_else(|| error.to_string(), |code| format!("it answers {code}"));
        self.down_for(&cause, remedy)
    }

    fn down_for(&self, cause: &str, remedy: &str) -> State {
        State::Down(format!(
            "the shared cache at {} is not in use, so reads go to the source: {cause}; {remedy}",
            self.address
        ))
    }

    fn enter(&self, state: State) {
        match (self.state.send_replace(state.clone()), state) {
            (State::Down(_), State::Up(..)) => tracing::info!("the shared cache at {} is back", self.address),
            (State::Connecting | State::Up(..), State::Down(problem)) => {
                tracing::warn!("{}", printable(problem.as_bytes()))
            }
            _ => {}
        }
    }

    /// Runs for ever.
    pub async fn run(&self, settings: &Settings, in_flight: &InFlight) {
        let (mut connection, mut sample) = (None::<Connection>, None);
        loop {
            let checked = async {
                // A cluster's connection mends itself, even where the server that led to it is gone for good.
                if let Some(connection) = &connection
                    && let Ok(state) = self.check(connection, in_flight, &mut sample).await
                {
                    return Ok(state);
                }
                let (client, certificates) = settings.client().map_err(io::Error::other)?;
                let opened = Connection::open(&client, certificates.as_ref()).await?;
                self.check(connection.insert(opened), in_flight, &mut sample).await
            };
            self.enter(checked.await.unwrap_or_else(|error| self.down(&error)));
            tokio::time::sleep(CHECK_INTERVAL).await;
            if matches!(*self.state.borrow(), State::Up(..)) {
                self.check_wanted.notified().await;
            }
        }
    }

    /// `sample` keeps the latest estimate of the abandoned bytes, with its time.
    async fn check(
        &self,
        connection: &Connection,
        in_flight: &InFlight,
        sample: &mut Option<(Instant, u64)>,
    ) -> RedisResult<State> {
        if is_slow(connection, in_flight).await? {
            let cause = format!("it takes over {} ms to answer", SLOW.as_millis());
            return Ok(self.down_for(&cause, "check its load, and the network to it"));
        }
        let capacity = Capacity::read(connection).await?;
        in_flight.fit_to(capacity.max_bytes);
        sample.take_if(|(taken, _)| taken.elapsed() > SAMPLE_INTERVAL);
        if sample.is_none() && capacity.evicts && capacity.is_nearly_full() {
            let idle_time =
                MIN_IDLE_TIME.max(Duration::from_secs(self.epoch_seconds.load(Relaxed).saturating_mul(2)));
            // An ACL, or a policy other than LRU, may keep idle times from us.
            *sample =
                Some((Instant::now(), capacity.abandoned_bytes(connection, idle_time).await.unwrap_or(0)));
        }
        self.room.store(capacity.free_bytes.saturating_add(sample.map_or(0, |(_, bytes)| bytes)), Relaxed);
        Ok(State::Up(connection.clone(), capacity))
    }
}

/// It asks for a key, which unlike PING fails while Valkey loads its data or its cluster is down.
async fn is_slow(connection: &Connection, in_flight: &InFlight) -> RedisResult<bool> {
    let mut pause = None;
    for _ in 0..PROBES {
        let start = Instant::now();
        connection.ask::<Vec<u8>>(cmd("GETRANGE").arg("foreread:probe").arg(0).arg(0)).await?;
        if start.elapsed() < SLOW {
            return Ok(false);
        }
        // On a busy node, the probe may only have waited behind our own traffic.
        if pause.is_none() {
            pause = Some(in_flight.pause().await);
        }
    }
    Ok(true)
}
