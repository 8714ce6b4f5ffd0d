//! A CSI node plugin for inline volumes.
//!
//! It serves no file and keeps no state. Each allowed source has a foreread mount in another pod, and a volume
//! is a bind mount of a directory in that. So the plugin may be killed or replaced under running pods.

mod authority;
mod bind;
mod busy;
mod identity;
mod node;
mod server;
mod sources;
mod volume;

pub use server::serve;
pub use sources::Sources;

/// What a pod's volume names as its `driver`.
pub const DRIVER: &str = "foreread";

/// Generated from the files in `api/`.
pub mod api {
    tonic::include_proto!("csi.v1");
    tonic::include_proto!("pluginregistration");
}
