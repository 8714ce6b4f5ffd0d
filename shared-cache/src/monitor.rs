//! Knows whether Valkey is worth asking, and what is wrong with it. It connects, and notices Valkey's return.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreread_proto::text::printable;
use parking_lot::Mutex;
use redis::{ErrorKind, RedisError, RedisResult, cmd};
use tokio::sync::{Notify, watch};

use super::capacity::Capacity;
use super::connection::Connection;
use super::in_flight::InFlight;
use super::settings::{KEY_REMEDY, Settings};

/// Between two looks at a Valkey that is in use, or down. An idle mount does not look at a healthy one.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A Valkey that takes longer than this for each of several trivial commands would only hold readers up.
const SLOW: Duration = Duration::from_millis(100);
const PROBES: usize = 5;
/// How long a refused write counts as a problem, unless a later one succeeds.
const REFUSAL_MEMORY: Duration = Duration::from_secs(600);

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
    reconnect_wanted: AtomicBool,
    /// Since when Valkey has refused writes, and the problem to report.
    refusal: Mutex<Option<(Instant, String)>>,
}

impl Monitor {
    pub fn new(address: String) -> Monitor {
        Monitor {
            address,
            state: watch::Sender::new(State::Connecting),
            check_wanted: Notify::new(),
            reconnect_wanted: AtomicBool::new(false),
            refusal: Mutex::default(),
        }
    }

    pub fn address(&self) -> &str {
        &self.address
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

    /// The gravest one, with its remedy.
    pub fn problem(&self) -> Option<String> {
        let state = self.state();
        let refusal = if matches!(state, State::Up(..)) { self.recent_refusal() } else { None };
        refusal.or_else(|| self.problem_of(&state))
    }

    fn problem_of(&self, state: &State) -> Option<String> {
        match state {
            State::Connecting => None,
            State::Up(_, capacity) => {
                Some(format!("the shared cache at {} {}", self.address, capacity.problem()?))
            }
            State::Down(problem) => Some(problem.clone()),
        }
    }

    fn recent_refusal(&self) -> Option<String> {
        let (since, problem) = self.refusal.lock().clone()?;
        (since.elapsed() < REFUSAL_MEMORY).then_some(problem)
    }

    /// An error that Valkey itself gave may concern one key alone, so the next check decides about those.
    pub fn note_failure(&self, error: &RedisError) {
        if error.code().is_none() {
            self.enter(self.down(error));
        }
        self.check_wanted.notify_one();
    }

    pub fn note_write_accepted(&self) {
        *self.refusal.lock() = None;
    }

    /// It heeds only the codes that concern writes alone. Whether Valkey is down is for the next check to find.
    pub fn note_write_refused(&self, code: &str) {
        let remedy = match code {
            "READONLY" => "give --shared-cache an address that leads to the primary",
            "NOPERM" => "let its user run SET on foreread:*",
            "MISCONF" | "NOREPLICAS" | "ERR" => "see its log",
            _ => return,
        };
        // After a failover, the old primary keeps its connections as a replica, while its name leads to the new one.
        self.reconnect_wanted.store(true, Relaxed);
        if self.recent_refusal().is_some() {
            return;
        }
        let problem = format!(
            "the shared cache at {} is read, but stores nothing: it answers {code}; {remedy}",
            self.address
        );
        tracing::warn!("{problem}");
        *self.refusal.lock() = Some((Instant::now(), problem));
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
        let before = self.state.send_replace(state.clone());
        match (&before, &state) {
            // The cause may be worded differently at each attempt.
            (State::Down(_), State::Down(_)) => return,
            (State::Down(_), State::Up(..)) => tracing::info!("the shared cache at {} is back", self.address),
            _ => {}
        }
        if let Some(problem) = self.problem_of(&state)
            && self.problem_of(&before).as_ref() != Some(&problem)
        {
            tracing::warn!("{}", printable(problem.as_bytes()));
        }
    }

    /// Without a secret it returns at once. Otherwise it runs for ever.
    pub async fn run(&self, settings: &Settings, in_flight: &InFlight) {
        if settings.secret.is_none() {
            return self.enter(self.down_for("it has no key", KEY_REMEDY));
        }
        let mut connection = None;
        loop {
            if self.reconnect_wanted.swap(false, Relaxed)
                && let Ok(opened) = connect(settings).await
            {
                connection = Some(opened);
            }
            let checked = self.check_or_connect(&mut connection, settings, in_flight).await;
            self.enter(checked.unwrap_or_else(|error| self.down(&error)));
            tokio::time::sleep(CHECK_INTERVAL).await;
            if matches!(*self.state.borrow(), State::Up(..)) {
                self.check_wanted.notified().await;
            }
        }
    }

    async fn check_or_connect(
        &self,
        connection: &mut Option<Connection>,
        settings: &Settings,
        in_flight: &InFlight,
    ) -> RedisResult<State> {
        // A cluster's connection mends itself, even where the server that led to it is gone for good.
        if let Some(connection) = connection
            && let Ok(state) = self.check(connection, in_flight).await
        {
            return Ok(state);
        }
        let opened = connect(settings).await?;
        self.check(connection.insert(opened), in_flight).await
    }

    async fn check(&self, connection: &Connection, in_flight: &InFlight) -> RedisResult<State> {
        if is_slow(connection, in_flight).await? {
            let cause = format!("it takes over {} ms to answer", SLOW.as_millis());
            return Ok(self.down_for(&cause, "check its load, and the network to it"));
        }
        let capacity = Capacity::read(connection).await?;
        in_flight.fit_to(&capacity);
        Ok(State::Up(connection.clone(), capacity))
    }
}

async fn connect(settings: &Settings) -> RedisResult<Connection> {
    let (client, certificates) = settings.client().map_err(io::Error::other)?;
    Connection::open(&client, certificates.as_ref()).await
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
