//! Checks what the kubelet asks for.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use tonic::Status;

use crate::api::NodePublishVolumeRequest;
use crate::api::volume_capability::AccessType;
use crate::api::volume_capability::access_mode::Mode;
use crate::sources::{Place, Sources, is_plain};

const PATH: &str = "path";
/// The kubelet sets these attributes itself, over any that the pod gives.
const FROM_KUBELET: &str = "csi.storage.k8s.io/";
const NAMESPACE: &str = "csi.storage.k8s.io/pod.namespace";

pub struct Volume {
    /// As the pod wrote it.
    pub path: PathBuf,
    pub place: Place,
    pub target: PathBuf,
    pub read_only: bool,
}

impl Volume {
    pub fn check(request: NodePublishVolumeRequest, sources: &Sources) -> Result<Volume, Status> {
        let target = check_target(&request.volume_id, request.target_path)?;
        let capability = request.volume_capability.unwrap_or_default();
        if !matches!(&capability.access_type, Some(AccessType::Mount(mount)) if mount.mount_flags.is_empty())
        {
            return Err(Status::invalid_argument("ask for a file system, with no mount options"));
        }
        let mode = capability.access_mode.unwrap_or_default().mode();
        let read_only =
            request.readonly || matches!(mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly);

        let attributes = request.volume_context;
        if let Some(name) = attributes.keys().find(|name| *name != PATH && !name.starts_with(FROM_KUBELET)) {
            return Err(Status::invalid_argument(format!("unknown attribute {name:?}; give only `{PATH}`")));
        }
        let no_path = || Status::invalid_argument(format!("name a directory in volumeAttributes.{PATH}"));
        let path = PathBuf::from(attributes.get(PATH).ok_or_else(no_path)?);
        let place = sources.locate(&path, attributes.get(NAMESPACE).map(String::as_str))?;
        Ok(Volume { path, place, target, read_only })
    }
}

pub fn check_target(volume_id: &str, target: Vec<u8>) -> Result<PathBuf, Status> {
    let target = PathBuf::from(OsString::from_vec(target));
    if volume_id.is_empty() || !is_plain(&target) {
        return Err(Status::invalid_argument("give a volume_id, and an absolute target_path without `..`"));
    }
    Ok(target)
}
