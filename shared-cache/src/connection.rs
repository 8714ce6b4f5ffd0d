//! A connection to one Valkey or to a cluster. The commands of all threads are pipelined over it, so a round of
//! prefetches goes out as one batch to each server.

use std::io;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError, RedisResult, TlsCertificates, Value, cmd,
};

/// After this long without an answer, Valkey counts as down.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// Enough to follow a slot that is moving. The source can answer for a server that has gone.
const CLUSTER_RETRIES: u32 = 2;
const CLUSTER_RETRY_MILLISECONDS: u64 = 10;

#[derive(Clone)]
pub enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

async fn in_time<T>(request: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    tokio::time::timeout(PATIENCE, request).await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
}

/// Whether the server's settings or its ACL keep the command from us, so that asking again would not help.
pub fn is_unavailable(error: &RedisError) -> bool {
    matches!(error.code(), Some("ERR" | "NOPERM"))
}

impl Connection {
    /// Any one server of a cluster leads to all of it.
    pub async fn open(client: &Client, certificates: Option<&TlsCertificates>) -> RedisResult<Connection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let server =
            Connection::Server(in_time(client.get_multiplexed_async_connection_with_config(&config)).await?);
        match server.ask::<Value>(cmd("CLUSTER").arg("SLOTS")).await {
            Err(error) if is_unavailable(&error) => return Ok(server),
            // A server that is busy or loading has not said which kind it is.
            answer => answer?,
        };
        let mut cluster = ClusterClient::builder([client.get_connection_info().clone()])
            .connection_timeout(PATIENCE)
            .response_timeout(PATIENCE)
            .retries(CLUSTER_RETRIES)
            .min_retry_wait(0)
            .max_retry_wait(CLUSTER_RETRY_MILLISECONDS);
        if let Some(certificates) = certificates {
            cluster = cluster.certs(certificates.clone());
        }
        in_time(cluster.build()?.get_async_connection()).await.map(Connection::Cluster)
    }

    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Connection::Server(mut server) => in_time(command.query_async(&mut server)).await,
            Connection::Cluster(mut cluster) => in_time(command.query_async(&mut cluster)).await,
        }
    }

    /// For a command that a cluster sends to each of its primaries.
    pub async fn ask_each<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<Vec<T>> {
        match self {
            Connection::Server(_) => Ok(vec![self.ask(command).await?]),
            Connection::Cluster(_) => {
                let by_address: Vec<(String, T)> = self.ask(command).await?;
                Ok(by_address.into_iter().map(|(_, answer)| answer).collect())
            }
        }
    }
}
