//! `foreread csi`.

use std::path::PathBuf;
use std::thread;

use anyhow::Context;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use foreread_csi::Sources;
use libc::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

#[derive(Args)]
pub struct CsiArgs {
    /// A TOML file with a [[source]] for each path that pods may use: its `path`, its `mount` and, if not all,
    /// its `namespaces`
    #[arg(long, value_name = "FILE")]
    sources: PathBuf,
    /// This node's name in Kubernetes
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node: String,
    /// Where the kubelet finds the plugin
    #[arg(long, value_name = "PATH", default_value = "/var/lib/kubelet/plugins_registry/foreread.sock")]
    socket: PathBuf,
}

impl CsiArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let sources = Sources::read(&self.sources)?;
        let (mut signals, (stop, stopped)) = (Signals::new([SIGINT, SIGTERM])?, oneshot::channel());
        thread::Builder::new().name("signals".into()).spawn(move || stop.send(signals.forever().next()))?;
        let runtime = Builder::new_current_thread().enable_all().build().context("cannot start a runtime")?;
        let ended = runtime.block_on(foreread_csi::serve(&self.socket, self.node, sources, stopped));
        // A call may be waiting for a hung NAS. The kubelet repeats it to the next plugin.
        runtime.shutdown_background();
        ended
    }
}
