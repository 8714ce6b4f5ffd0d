//! What Valkey says of its memory.

use foreread_proto::valkey_sizing::headroom;
use redis::{InfoDict, RedisResult, cmd};

use super::connection::{Connection, is_unavailable};

/// `status` calls Valkey full once less than one part in this many is free.
const NEARLY_FULL: u64 = 16;

/// Where one server sets no limit of its own, the whole has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    Set,
    /// There is no `maxmemory`. Half of the machine's memory stands in for it.
    Assumed,
    /// Valkey does not answer `INFO`, or leaves its memory out.
    #[default]
    Unknown,
}

#[derive(Clone, Copy, Default)]
pub struct Capacity {
    pub limit: Limit,
    pub used_bytes: u64,
    /// `maxmemory`, if it is set.
    pub max_bytes: Option<u64>,
    /// On the fullest server. Keys spread evenly, so that one decides.
    pub free_bytes: u64,
    /// The headroom, divided among all who are connected, as each may be a node.
    pub headroom_share: u64,
    servers: u64,
}

impl Capacity {
    pub async fn read(connection: &Connection) -> RedisResult<Capacity> {
        let servers: Vec<InfoDict> = match connection.ask_each(&cmd("INFO")).await {
            Err(error) if is_unavailable(&error) => Vec::new(),
            servers => servers?,
        };
        let each: Option<Vec<_>> = servers.iter().map(Capacity::of_server).collect();
        Ok(each.and_then(|each| each.into_iter().reduce(Capacity::combined)).unwrap_or_default())
    }

    fn of_server(info: &InfoDict) -> Option<Capacity> {
        let positive = |name| info.get::<u64>(name).filter(|&value| value > 0);
        let used_bytes = positive("used_memory")?;
        let max_bytes = positive("maxmemory");
        let (limit, limit_bytes) = match max_bytes {
            Some(max_bytes) => (Limit::Set, max_bytes),
            None => (Limit::Assumed, positive("total_system_memory")? / 2),
        };
        let clients = positive("connected_clients").unwrap_or(1);
        let headroom = headroom(limit_bytes, clients);
        let free_bytes = (limit_bytes - headroom).saturating_sub(used_bytes);
        Some(Capacity {
            limit,
            used_bytes,
            max_bytes,
            free_bytes,
            headroom_share: headroom / clients,
            servers: 1,
        })
    }

    fn combined(self, other: Capacity) -> Capacity {
        Capacity {
            limit: self.limit.max(other.limit),
            used_bytes: self.used_bytes.saturating_add(other.used_bytes),
            max_bytes: self.max_bytes.zip(other.max_bytes).map(|(a, b)| a.saturating_add(b)),
            free_bytes: self.free_bytes.min(other.free_bytes),
            headroom_share: self.headroom_share.min(other.headroom_share),
            servers: self.servers + other.servers,
        }
    }

    pub fn is_nearly_full(&self) -> bool {
        self.free_bytes.saturating_mul(self.servers) < self.used_bytes / NEARLY_FULL
    }

    /// What its operator should mend, to follow the server's name.
    pub fn problem(&self) -> Option<&'static str> {
        match self.limit {
            Limit::Set => None,
            Limit::Assumed => Some(
                "has no maxmemory, so it is filled up to half of its machine's memory, whatever its container \
                 allows; set maxmemory",
            ),
            Limit::Unknown => Some(
                "does not say how full it is, so nothing is stored while it shows keys of other programs; allow \
                 INFO, and set maxmemory",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_with_no_limit_is_full_at_half_of_its_machine() {
        let at = |used: u64| {
            let info =
                format!("used_memory:{}\nmaxmemory:0\ntotal_system_memory:{}", used << 30, 64u64 << 30);
            Capacity::of_server(&InfoDict::new(&info)).unwrap()
        };
        assert_eq!((at(1).limit, at(1).free_bytes >> 30), (Limit::Assumed, 30));
        assert!(at(32).free_bytes == 0 && at(32).is_nearly_full());
    }
}
