//! Starts `foreread csi`, and calls it as a kubelet does.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use foreread_csi::api::node_client::NodeClient;
use foreread_csi::api::volume_capability::{AccessMode, AccessType, MountVolume, access_mode};
use foreread_csi::api::{NodePublishVolumeRequest, NodeUnpublishVolumeRequest, VolumeCapability};
use foreread_tests::{PATIENCE, Site, eventually, foreread};
use rustix::process::{Pid, Signal, kill_process};
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

pub struct Plugin {
    process: Child,
    pub socket: PathBuf,
}

/// It allows the site's mount as /nas/data, to the namespace `vision`.
pub fn command(site: &Site) -> Command {
    let sources = site.scratch("sources.toml");
    let text =
        format!("[[source]]\npath = '/nas/data'\nmount = {:?}\nnamespaces = ['vision']", site.mountpoint);
    fs::write(&sources, text).unwrap();
    for name in ["pods", "tmp"] {
        fs::create_dir_all(site.scratch(name)).unwrap();
    }
    let mut command = foreread();
    command
        .args(["csi", "--node", "node-1", "--sources"])
        .arg(sources)
        .arg("--socket")
        .arg(site.scratch("socket"));
    command.env("TMPDIR", site.scratch("tmp")).env("FOREREAD_LOG", "error");
    command
}

pub fn target(site: &Site, pod: &str) -> PathBuf {
    site.scratch("pods").join(pod)
}

pub fn volume(path: &str, target: &Path) -> NodePublishVolumeRequest {
    let attributes = [("path", path), ("csi.storage.k8s.io/pod.namespace", "vision")];
    NodePublishVolumeRequest {
        volume_id: "volume".into(),
        target_path: target.as_os_str().as_encoded_bytes().into(),
        volume_capability: Some(VolumeCapability {
            access_type: Some(AccessType::Mount(MountVolume::default())),
            access_mode: Some(AccessMode { mode: access_mode::Mode::SingleNodeWriter.into() }),
        }),
        readonly: false,
        volume_context: attributes.map(|(name, value)| (name.into(), value.into())).into(),
    }
}

impl Plugin {
    pub fn start(site: &Site) -> Plugin {
        Plugin::start_with(site, command(site))
    }

    pub fn start_with(site: &Site, mut command: Command) -> Plugin {
        let plugin = Plugin { process: command.spawn().unwrap(), socket: site.scratch("socket") };
        eventually("the plugin listens", || UnixStream::connect(&plugin.socket).is_ok());
        plugin
    }

    pub fn call<T>(
        &self,
        call: impl AsyncFnOnce(Channel) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.socket.display())).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let answer =
            runtime.block_on(async { call(endpoint.timeout(PATIENCE).connect().await.unwrap()).await });
        answer.map(Response::into_inner)
    }

    pub fn publish(&self, request: NodePublishVolumeRequest) -> Result<(), Status> {
        self.call(async |channel| NodeClient::new(channel).node_publish_volume(request).await).map(drop)
    }

    pub fn unpublish(&self, target: &Path) -> Result<(), Status> {
        let target_path = target.as_os_str().as_encoded_bytes().into();
        let request = NodeUnpublishVolumeRequest { volume_id: "volume".into(), target_path };
        self.call(async |channel| NodeClient::new(channel).node_unpublish_volume(request).await).map(drop)
    }

    pub fn terminate(mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        eventually("the plugin ends", || self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap()
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
