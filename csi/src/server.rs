//! Serves the three services on one Unix socket.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::DuplexStream;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;

use crate::api::identity_server::IdentityServer;
use crate::api::node_server::NodeServer;
use crate::api::registration_server::RegistrationServer;
use crate::authority;
use crate::busy::Busy;
use crate::identity::IdentityService;
use crate::node::NodeService;
use crate::sources::Sources;

/// The kubelet makes one for each call. Further ones wait in the socket's backlog.
const MAX_CONNECTIONS: usize = 512;
const RELAY_BYTES: usize = 16 << 10;
/// After a failed accept, as when descriptors run out, trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until `stop`. It then removes the socket, which tells the kubelet that the plugin has gone.
pub async fn serve(socket: &Path, node: String, sources: Sources, stop: impl Future) -> anyhow::Result<()> {
    let listener = listen(socket).await.with_context(|| format!("cannot listen on {socket:?}"))?;
    tracing::info!("listening on {socket:?}");
    let (sender, connections) = mpsc::channel(1);
    let server = tonic::transport::Server::builder()
        .add_service(RegistrationServer::new(IdentityService))
        .add_service(IdentityServer::new(IdentityService))
        .add_service(NodeServer::new(NodeService { name: node, sources, busy: Busy::default() }))
        .serve_with_incoming(ReceiverStream::new(connections));
    let ended = tokio::select! {
        ended = server => ended.context("the server failed"),
        () = accept(&listener, sender) => Ok(()),
        _ = stop => Ok(()),
    };
    let _ = fs::remove_file(socket);
    ended
}

async fn listen(socket: &Path) -> anyhow::Result<UnixListener> {
    if let Ok(found) = fs::symlink_metadata(socket) {
        ensure!(found.file_type().is_socket(), "something else has that name; choose another --socket");
        ensure!(UnixStream::connect(socket).await.is_err(), "another plugin answers there; stop it first");
        fs::remove_file(socket)?;
    }
    let listener = UnixListener::bind(socket)
        .context("give --socket a path of at most 107 bytes, in the kubelet's plugins_registry directory")?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn accept(listener: &UnixListener, server: mpsc::Sender<io::Result<DuplexStream>>) {
    let mut relays = JoinSet::new();
    loop {
        if relays.len() >= MAX_CONNECTIONS {
            relays.join_next().await;
        }
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (near, far) = tokio::io::duplex(RELAY_BYTES);
        if server.send(Ok(far)).await.is_err() {
            return;
        }
        relays.spawn(async move {
            if let Err(error) = authority::relay(client, near).await
                && error.kind() == ErrorKind::InvalidData
            {
                tracing::warn!("dropped a connection, as {error}; only gRPC is served here");
            }
        });
    }
}
