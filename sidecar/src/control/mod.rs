//! Seeing and steering a running mount: gRPC on a Unix socket, and Prometheus metrics on request.
//!
//! Both run on one thread of their own, and take a snapshot only when asked. So the data path does
//! nothing for them, and an idle mount has no timer.

pub mod client;
mod metrics;
pub mod observer;
pub mod report;
mod service;
mod socket;
pub mod status;

use std::sync::Arc;
use std::thread;

use anyhow::Context;
use foreread_host::paths::shown;
use foreread_proto::control::control_server::ControlServer;
use foreread_proto::control::reports_server::ReportsServer;
use foreread_proto::control::{DESCRIPTORS, MAX_MESSAGE_BYTES};
use foreread_volume::steer::Steer;
use tokio::runtime::{Builder, Runtime};

use self::observer::Observer;
use self::service::Service;
use crate::settings::Launch;
use crate::settings::reload::Complaint;

/// Returns once the socket accepts connections. It serves until the process ends.
pub fn start(launch: &Launch, steer: Arc<dyn Steer>, complaint: Complaint) -> anyhow::Result<()> {
    let observer = Arc::new(Observer {
        config: launch.config.clone(),
        steer: steer.clone(),
        complaint,
        bypass: Default::default(),
    });
    let runtime = runtime()?;
    let cache_dir = &launch.config.cache_dir;
    runtime.block_on(async {
        let connections = socket::listen(cache_dir)
            .with_context(|| format!("cannot open the control socket in {}", shown(cache_dir)))?;
        let (health_reporter, health) = tonic_health::server::health_reporter();
        health_reporter.set_serving::<ControlServer<Service>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let service = Service::new(observer.clone(), steer);
        let control = ControlServer::new(service.clone());
        let server = tonic::transport::Server::builder()
            .add_service(control.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(ReportsServer::new(service))
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        tokio::spawn(server.serve_with_incoming(connections));
        if let Some(address) = launch.metrics_addr {
            // The port was free before the mount. Losing it since is no reason to fail the job's reads.
            match tokio::net::TcpListener::bind(address).await {
                Ok(listener) => drop(tokio::spawn(metrics::serve(listener, observer))),
                Err(error) => {
                    tracing::warn!("cannot serve metrics on {address}: {error}; free it, and remount")
                }
            }
        }
        anyhow::Ok(())
    })?;
    thread::Builder::new()
        .name("control".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(())
}

fn runtime() -> anyhow::Result<Runtime> {
    Builder::new_current_thread()
        .enable_all()
        .thread_name("control")
        .build()
        .context("cannot start a runtime")
}
