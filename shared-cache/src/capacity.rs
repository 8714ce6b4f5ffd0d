//! How much more may be offered to Valkey.
//!
//! A shuffled epoch reads each file once, so what LRU evicts is what is needed soonest. Offers therefore stop just
//! short of `maxmemory`, and what came first stays. Entries that nobody reads any longer count as room, and Valkey's
//! own LRU then evicts those.

use std::time::Duration;

use redis::{InfoDict, RedisResult, cmd};

use super::connection::Connection;

/// The rest is for Valkey's buffers, which would otherwise push entries out.
const USABLE_SHARE: f64 = 0.97;
const SAMPLED_KEYS: u32 = 16;

#[derive(Clone, Copy, Default)]
pub struct Capacity {
    pub used_bytes: u64,
    /// `None` if there is no limit, or if Valkey does not tell.
    pub max_bytes: Option<u64>,
    pub free_bytes: u64,
    pub evicts: bool,
}

impl Capacity {
    pub async fn read(connection: &Connection) -> RedisResult<Capacity> {
        let servers: Vec<InfoDict> = match connection.ask_each(cmd("INFO").arg("memory")).await {
            Err(error) if error.code() == Some("NOPERM") => Vec::new(),
            servers => servers?,
        };
        let used = |server: &InfoDict| server.get::<u64>("used_memory").unwrap_or(0);
        let max = |server: &InfoDict| server.get::<u64>("maxmemory").filter(|&max| max > 0);
        let free = |server| Some(((max(server)? as f64 * USABLE_SHARE) as u64).saturating_sub(used(server)));
        let evicts = |server: &InfoDict| {
            server.get::<String>("maxmemory_policy").is_some_and(|name| name != "noeviction")
        };
        Ok(Capacity {
            used_bytes: servers.iter().map(used).fold(0, u64::saturating_add),
            max_bytes: servers.iter().filter_map(max).reduce(u64::saturating_add),
            // Keys spread evenly, so the fullest server decides.
            free_bytes: servers
                .iter()
                .filter_map(free)
                .min()
                .map_or(u64::MAX, |least| least.saturating_mul(servers.len() as u64)),
            evicts: servers.iter().all(evicts),
        })
    }

    pub fn is_nearly_full(&self) -> bool {
        self.free_bytes < self.used_bytes / u64::from(SAMPLED_KEYS)
    }

    /// An estimate, from a sample, of the bytes that nobody has read for `idle_time`.
    pub async fn abandoned_bytes(&self, connection: &Connection, idle_time: Duration) -> RedisResult<u64> {
        let mut abandoned = 0;
        for _ in 0..SAMPLED_KEYS {
            let Some(key) = connection.ask::<Option<Vec<u8>>>(&cmd("RANDOMKEY")).await? else { break };
            let idle: Option<u64> = connection.ask(cmd("OBJECT").arg("IDLETIME").arg(key)).await?;
            abandoned += u64::from(idle.is_some_and(|seconds| seconds > idle_time.as_secs()));
        }
        Ok(self.used_bytes / u64::from(SAMPLED_KEYS) * abandoned)
    }
}
